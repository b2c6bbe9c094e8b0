//! The broker contract on a Kafka whose topics exist.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::batcher::Batcher;
use super::context::CloseOnDrop;
use super::dead_letters::DeadLetterIndex;
use super::lease::FencedLease;
use super::metadata::MetadataClient;
use super::producer::KafkaProducer;
use super::state_topic::{ADAPTER_KEY_PREFIX, StateTopic};
use super::topic::{Topic, Topics};
use super::{log, monitor, subscription};
use crate::broker::destination_map::DestinationMap;
use crate::broker::{
    BrokerError, Browser, Consumer, DeadLetterStore, Detail, Election, Lease, Lifecycle, Log,
    Messages, Observer, Offsets, Pending, Publisher, Receipt, Removals, Result, SavedState,
    SeekPosition, StateStore, Subscription,
};
use crate::model::destination::Destination;
use crate::model::message::Message;

const COUNT_TIMEOUT: Duration = Duration::from_secs(4);
const CLOSE_TIMEOUT: Duration = Duration::from_millis(800);

pub struct KafkaBroker {
    metadata: MetadataClient,
    /// The same topics as in `destinations`, and the state topic.
    topics: Arc<Topics>,
    destinations: DestinationMap<PreparedTopic>,
    producer: Arc<KafkaProducer>,
    /// Opened on first use, because most command-line tools never read it.
    state: OnceCell<Arc<StateTopic>>,
    removals: Removals,
    monitor: TaskTracker,
    _close_on_drop: CloseOnDrop,
}

struct PreparedTopic {
    topic: Arc<Topic>,
    batcher: Batcher,
    /// Stays empty unless the topic's dead letters are counted or browsed.
    dead_letters: Mutex<DeadLetterIndex>,
}

impl KafkaBroker {
    pub async fn start(
        metadata: MetadataClient,
        destinations: &[Destination],
        topics: Topics,
        close_on_drop: CloseOnDrop,
    ) -> Result<Arc<Self>> {
        let topics = Arc::new(topics);
        let producer = KafkaProducer::open(metadata.context(), &topics).await?;
        let monitor = TaskTracker::new();
        monitor.spawn(monitor::run(metadata.clone(), producer.clone(), topics.clone()));
        monitor.close();
        let prepared = topics.destinations.iter().map(|topic| {
            let topic = Arc::new(topic.clone());
            PreparedTopic {
                batcher: Batcher::start(&producer, &topic),
                topic,
                dead_letters: Mutex::default(),
            }
        });
        let destinations = destinations.iter().cloned().zip(prepared).collect();
        Ok(Arc::new(Self {
            metadata,
            topics,
            destinations,
            producer,
            state: OnceCell::new(),
            removals: Removals::default(),
            monitor,
            _close_on_drop: close_on_drop,
        }))
    }

    fn topic(&self, destination: &Destination) -> Result<&Arc<Topic>> {
        Ok(&self.destinations.get(destination)?.topic)
    }

    async fn state(&self) -> Result<&Arc<StateTopic>> {
        let follow = || StateTopic::follow(&self.metadata, &self.producer, &self.topics.state);
        self.state.get_or_try_init(follow).await
    }
}

impl Publisher for KafkaBroker {
    fn publish(&self, destination: &Destination, message: Message) -> Pending {
        self.destinations
            .get(destination)
            .and_then(|prepared| prepared.batcher.publish(&message))
            .unwrap_or_else(|error| Box::pin(ready(Err(error))))
    }

    fn pipelines_in_order(&self) -> bool {
        true
    }

    fn size_limit(&self, destination: &Destination) -> Result<usize> {
        Ok(self.destinations.get(destination)?.batcher.size_limit)
    }
}

#[async_trait]
impl Consumer for KafkaBroker {
    async fn consume(&self, destination: &Destination, _window: usize) -> Result<Subscription> {
        let (topic, state) = (self.topic(destination)?, self.state().await?);
        let report_removed = |count| self.removals.report(destination, count);
        subscription::consume(&self.metadata, state, topic, report_removed).await
    }

    fn removals(&self) -> Option<&Removals> {
        Some(&self.removals)
    }
}

#[async_trait]
impl Observer for KafkaBroker {
    async fn watch(&self, destination: &Destination) -> Result<Messages> {
        log::watch(&self.metadata, self.topic(destination)?).await
    }

    fn log(&self) -> Option<&dyn Log> {
        Some(self)
    }
}

#[async_trait]
impl Log for KafkaBroker {
    async fn offsets(&self, destination: &Destination, position: SeekPosition) -> Result<Offsets> {
        log::offsets(&self.metadata, self.topic(destination)?, position).await
    }

    async fn read(
        &self,
        destination: &Destination,
        from: &Offsets,
        until: &Offsets,
        detail: Detail,
    ) -> Result<Messages> {
        let topic = self.topic(destination)?;
        log::read(&self.metadata, topic, from, until, detail).await
    }
}

#[async_trait]
impl DeadLetterStore for KafkaBroker {
    async fn browse_dead_letters(&self, destination: &Destination) -> Result<Box<dyn Browser>> {
        let prepared = self.destinations.get(destination)?;
        let mut index = prepared.dead_letters.lock().await;
        index.refresh(&self.metadata, &prepared.topic).await?;
        index.browse(&self.producer, &prepared.topic).await
    }

    async fn count_dead_letters(&self, destination: &Destination) -> Result<u64> {
        let prepared = self.destinations.get(destination)?;
        let mut index = prepared.dead_letters.lock().await;
        // A large topic is counted over several calls, so that none outlasts its caller's deadline.
        let refresh = index.refresh(&self.metadata, &prepared.topic);
        timeout(COUNT_TIMEOUT, refresh).await.unwrap_or(Ok(()))?;
        Ok(index.count())
    }
}

#[async_trait]
impl Election for KafkaBroker {
    async fn lease(&self, holder: &str) -> Result<Box<dyn Lease>> {
        let state = self.state().await?;
        state.catch_up().await?;
        let lease = FencedLease::new(&self.metadata, &self.topics, state, holder);
        Ok(Box::new(lease))
    }
}

#[async_trait]
impl StateStore for KafkaBroker {
    async fn load_state(&self) -> Result<SavedState> {
        let mut values = self.state().await?.values().await?;
        values.retain(|key, _| !key.starts_with(ADAPTER_KEY_PREFIX));
        let receipt = Receipt::confirmed();
        Ok(SavedState { values, receipt })
    }

    async fn save_state(&self, key: &str, value: Bytes) -> Result<()> {
        self.state().await?.save(key, value).await
    }
}

#[async_trait]
impl Lifecycle for KafkaBroker {
    async fn failed(&self) -> BrokerError {
        self.metadata.context().latch.failed().await
    }

    async fn close(&self) {
        self.metadata.context().latch.close();
        // The monitor purges the producer's queues as it ends.
        timeout(CLOSE_TIMEOUT, self.monitor.wait()).await.ok();
    }
}
