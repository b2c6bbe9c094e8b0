//! The broker contract, for one session with the in-memory broker.

use std::sync::Arc;

use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::{self, BoxFuture, FutureExt};
use futures_util::stream::{self, BoxStream};
use parking_lot::Mutex;

use super::blobs::MemoryBlobs;
use super::flavor::Flavor;
use super::link::WriteKind;
use super::session::{LinkSession, WriteSequence};
use super::state::StateHandle;
use super::topic::{MemoryTopic, SIZE_LIMIT};
use crate::broker::blobs::{BlobStorage, BlobStore};
use crate::broker::connection::Lifecycle;
use crate::broker::consume::{Acknowledger, Consumer, DeliveryTag, Subscription};
use crate::broker::dead_letters::{Browser, DeadLetterStore};
use crate::broker::destination_map::DestinationMap;
use crate::broker::error::{BrokerError, Result};
use crate::broker::lease::{Election, Lease};
use crate::broker::log::{Detail, Log, Observer, SeekPosition};
use crate::broker::offsets::{Offsets, Position};
use crate::broker::publish::{Pending, Publisher};
use crate::broker::receipt::Receipt;
use crate::broker::register_lease::{Register, RegisterLease, Revision};
use crate::broker::session::with_deadline;
use crate::broker::state::{SavedState, StateStore};
use crate::broker::stored_message::{Messages, Stored};
use crate::model::destination::Destination;
use crate::model::message::Message;

pub struct MemoryAdapter {
    pub flavor: Flavor,
    pub session: Arc<LinkSession>,
    pub state: StateHandle,
    pub topics: DestinationMap<Arc<MemoryTopic>>,
}

impl MemoryAdapter {
    async fn query<T>(
        &self,
        destination: &Destination,
        query: impl FnOnce(&MemoryTopic) -> T,
    ) -> Result<T> {
        let topic = self.topics.get(destination)?;
        self.session.read(|| Ok(query(topic))).await
    }

    /// Yields what `fetch` finds, and fetches again whenever the topic has changed.
    fn follow<T: Send + 'static>(
        &self,
        topic: Arc<MemoryTopic>,
        mut fetch: impl FnMut(&MemoryTopic) -> Result<Vec<T>> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let session = self.session.clone();
        self.session.latch.guard_stream(try_stream! {
            loop {
                let changed = topic.changed();
                for item in session.read(|| fetch(&topic)).await? {
                    yield item;
                }
                changed.await;
            }
        })
    }
}

impl Drop for MemoryAdapter {
    fn drop(&mut self) {
        self.session.latch.close();
    }
}

#[async_trait]
impl Lifecycle for MemoryAdapter {
    async fn failed(&self) -> BrokerError {
        self.session.latch.failed().await
    }

    async fn close(&self) {
        self.session.latch.close();
    }
}

impl Publisher for MemoryAdapter {
    fn publish(&self, destination: &Destination, message: Message) -> Pending {
        let topic = match self.topics.get(destination) {
            Ok(topic) => topic.clone(),
            Err(unknown) => return future::err(unknown).boxed(),
        };
        if let Err(refusal) = MemoryTopic::check_size(&message) {
            return future::err(refusal).boxed();
        }
        let partition =
            || WriteSequence::Partition(destination.clone(), topic.partition_of(&message));
        let sequence = self.pipelines_in_order().then(partition);
        let kind = WriteKind::Publish(destination.kind());
        self.session.write(kind, sequence, move || {
            topic.append(message);
            Ok(Receipt::confirmed())
        })
    }

    fn pipelines_in_order(&self) -> bool {
        self.flavor == Flavor::PartitionedLog
    }

    fn size_limit(&self, destination: &Destination) -> Result<usize> {
        self.topics.get(destination).map(|_| SIZE_LIMIT)
    }
}

#[async_trait]
impl BlobStorage for MemoryAdapter {
    async fn open_blobs(&self, destination: &Destination) -> Result<Arc<dyn BlobStore>> {
        let topic = self.topics.get(destination)?.clone();
        Ok(Arc::new(MemoryBlobs { session: self.session.clone(), topic }))
    }
}

#[async_trait]
impl Consumer for MemoryAdapter {
    async fn consume(&self, destination: &Destination, window: usize) -> Result<Subscription> {
        let topic = self.topics.get(destination)?;
        let rewind = || self.state.as_leader().map(|_| topic.rewind());
        self.session.read(rewind).await?;
        let state = self.state.clone();
        let deliver = move |topic: &MemoryTopic| state.as_leader().map(|_| topic.deliver(window));
        Ok(Subscription {
            deliveries: self.follow(topic.clone(), deliver),
            acks: Arc::new(MemoryAcknowledger {
                batch: (!self.flavor.has_log()).then(Arc::default),
                session: self.session.clone(),
                state: self.state.clone(),
                destination: destination.clone(),
                topic: topic.clone(),
            }),
        })
    }

    async fn count_waiting(&self, destination: &Destination) -> Result<u64> {
        let count = |topic: &MemoryTopic| topic.unacknowledged().len() as u64;
        self.query(destination, count).await
    }
}

#[derive(Clone)]
struct MemoryAcknowledger {
    /// Without a log: the acks that will go in one write.
    batch: Option<Arc<Mutex<Vec<DeliveryTag>>>>,
    session: Arc<LinkSession>,
    state: StateHandle,
    destination: Destination,
    topic: Arc<MemoryTopic>,
}

impl MemoryAcknowledger {
    fn send_batch(&self) {
        let tags = self.batch.as_ref().map(|batch| std::mem::take(&mut *batch.lock()));
        tags.into_iter().filter(|tags| !tags.is_empty()).for_each(|tags| self.send(tags));
    }

    /// If the write is lost, the next commit gets no answer.
    fn send(&self, tags: Vec<DeliveryTag>) {
        drop(self.write(move |topic| tags.into_iter().for_each(|tag| topic.acknowledge(tag))));
    }

    fn write<T: Send + 'static>(
        &self,
        apply: impl FnOnce(&MemoryTopic) -> T + Send + 'static,
    ) -> BoxFuture<'static, Result<T>> {
        let (state, topic) = (self.state.clone(), self.topic.clone());
        let sequence = WriteSequence::Acknowledgements(self.destination.clone());
        let apply = move || state.as_leader().map(|_| apply(&topic));
        self.session.write(WriteKind::Acknowledge, Some(sequence), apply)
    }
}

#[async_trait]
impl Acknowledger for MemoryAcknowledger {
    fn ack(&self, tag: DeliveryTag) {
        let Some(batch) = &self.batch else {
            return self.send(vec![tag]);
        };
        batch.lock().push(tag);
        let this = self.clone();
        tokio::spawn(async move { this.send_batch() });
    }

    async fn commit(&self) -> Result<Offsets> {
        self.send_batch();
        self.write(MemoryTopic::commit).await
    }

    async fn ack_with_marker(&self, tags: &[DeliveryTag], marker: u64) -> Result<()> {
        self.send_batch();
        let (tags, marker) = (tags.to_vec(), self.batch.as_ref().and(Some(marker)));
        let apply = move |topic: &MemoryTopic| {
            tags.into_iter().for_each(|tag| topic.acknowledge(tag));
            *topic.marker.lock() = marker;
        };
        self.write(apply).await
    }

    async fn last_marker(&self) -> Result<Option<u64>> {
        self.session.read(|| Ok(*self.topic.marker.lock())).await
    }
}

#[async_trait]
impl Observer for MemoryAdapter {
    async fn watch(&self, destination: &Destination) -> Result<Messages> {
        let mut seen = self.query(destination, MemoryTopic::appended).await?;
        Ok(self.follow(self.topics.get(destination)?.clone(), move |topic| {
            let new = topic.messages(seen);
            seen += new.len();
            Ok(new)
        }))
    }

    fn log(&self) -> Option<&dyn Log> {
        self.flavor.has_log().then_some(self as &dyn Log)
    }
}

#[async_trait]
impl Log for MemoryAdapter {
    async fn offsets(&self, destination: &Destination, position: SeekPosition) -> Result<Offsets> {
        self.query(destination, |topic| topic.offsets(position)).await
    }

    /// Gives the least that the contract allows: no common order of partitions, and no body
    /// unless it is asked for.
    async fn read(
        &self,
        destination: &Destination,
        from: &Offsets,
        until: &Offsets,
        detail: Detail,
    ) -> Result<Messages> {
        let in_range = |Position { partition, offset }| {
            (from.offset(partition)..until.offset(partition)).contains(&offset)
        };
        let mut found = self.query(destination, |topic| topic.messages(0)).await?;
        found.retain(|stored| stored.position.is_some_and(in_range));
        found.sort_by_key(|stored| stored.position);
        if detail == Detail::Headers {
            found.iter_mut().for_each(|stored| stored.message.body.clear());
        }
        let found = stream::iter(found.into_iter().map(Ok));
        Ok(self.session.latch.guard_stream(found))
    }
}

#[async_trait]
impl DeadLetterStore for MemoryAdapter {
    async fn browse_dead_letters(&self, destination: &Destination) -> Result<Box<dyn Browser>> {
        let letters = self.query(destination, MemoryTopic::unacknowledged).await?;
        Ok(Box::new(MemoryBrowser {
            session: self.session.clone(),
            topic: self.topics.get(destination)?.clone(),
            letters: letters.into_iter(),
        }))
    }

    async fn count_dead_letters(&self, destination: &Destination) -> Result<u64> {
        self.count_waiting(destination).await
    }
}

struct MemoryBrowser {
    session: Arc<LinkSession>,
    topic: Arc<MemoryTopic>,
    letters: std::vec::IntoIter<(DeliveryTag, Stored)>,
}

#[async_trait]
impl Browser for MemoryBrowser {
    async fn next(&mut self) -> Result<Option<(DeliveryTag, Stored)>> {
        self.session.latch.check().map(|()| self.letters.next())
    }

    async fn remove(&mut self, tags: &[DeliveryTag]) -> Result<()> {
        let (topic, tags) = (self.topic.clone(), tags.to_vec());
        let remove = move || {
            tags.into_iter().for_each(|tag| topic.acknowledge(tag));
            Ok(())
        };
        self.session.write(WriteKind::Acknowledge, None, remove).await
    }
}

#[async_trait]
impl Election for MemoryAdapter {
    async fn lease(&self, holder: &str) -> Result<Box<dyn Lease>> {
        let register = MemoryRegister { session: self.session.clone(), state: self.state.clone() };
        Ok(Box::new(RegisterLease::new(register, holder)))
    }
}

struct MemoryRegister {
    session: Arc<LinkSession>,
    state: StateHandle,
}

/// Each call has a deadline of its own, because a standby waits for the lease without one.
#[async_trait]
impl Register for MemoryRegister {
    async fn read(&mut self) -> Result<Option<(Revision, Vec<u8>)>> {
        with_deadline(self.session.read(|| Ok(self.state.lease()))).await
    }

    async fn replace(&mut self, expected: Revision, value: Vec<u8>) -> Result<Option<Revision>> {
        let state = self.state.clone();
        let replace = move || Ok(state.replace_lease(expected, value));
        with_deadline(self.session.write(WriteKind::Lease, None, replace)).await
    }
}

#[async_trait]
impl StateStore for MemoryAdapter {
    async fn load_state(&self) -> Result<SavedState> {
        Ok(SavedState {
            values: self.session.read(|| Ok(self.state.values())).await?,
            receipt: Receipt::confirmed(),
        })
    }

    async fn save_state(&self, key: &str, value: Bytes) -> Result<()> {
        let (state, key) = (self.state.clone(), key.to_owned());
        let save = move || {
            state.as_leader()?.values.insert(key, value);
            Ok(())
        };
        self.session.write(WriteKind::SaveState, None, save).await
    }
}
