//! The broker contract, implemented on Kafka.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::batcher::Batcher;
use super::blobs::{self, KafkaBlobs};
use super::connection_state::KafkaContext;
use super::dead_letters::DeadLetterIndex;
use super::lease::FencedLease;
use super::metadata::MetadataClient;
use super::producer::KafkaProducer;
use super::provision::provision;
use super::state_topic::{ADAPTER_KEY_PREFIX, StateTopic};
use super::topic::{Topic, TopicKind, Topics};
use super::{fence_upgrade, inspect, monitor, subscription, topic_warnings};
use crate::broker::destination_map::DestinationMap;
use crate::broker::register_lease::RegisterLease;
use crate::broker::{
    BlobStorage, BlobStore, BrokerError, Browser, Check, Connection, Consumer, DeadLetterStore,
    Election, Lease, Lifecycle, Pending, Prepared, Publisher, Receipt, Removals, Result,
    SavedState, StateStore, Subscription,
};
use crate::config::BrokerConfig;
use crate::model::destination::Destination;
use crate::model::message::Message;

const CONNECT_TIMEOUT: Duration = Duration::from_millis(4500);
const COUNT_TIMEOUT: Duration = Duration::from_secs(4);
const CLOSE_TIMEOUT: Duration = Duration::from_millis(800);

pub async fn connect(config: &BrokerConfig) -> Result<Box<dyn Connection>> {
    let connection = KafkaConnection(MetadataClient::open(&KafkaContext::new(config)).await?);
    connection.0.ping(CONNECT_TIMEOUT).await?;
    Ok(Box::new(connection))
}

/// Dropping it ends the connection's tasks and open calls.
struct KafkaConnection(MetadataClient);

impl Drop for KafkaConnection {
    fn drop(&mut self) {
        self.0.context().latch.close();
    }
}

#[async_trait]
impl Connection for KafkaConnection {
    async fn inspect(&self, destinations: &[Destination]) -> Result<Vec<Check>> {
        inspect::inspect(&self.0, destinations).await
    }

    async fn prepare(self: Box<Self>, destinations: &[Destination]) -> Result<Prepared> {
        let (metadata, context) = (&self.0, self.0.context());
        let mut topics = provision(metadata, destinations).await?;
        fence_upgrade::begin(metadata, &mut topics).await;
        let warnings = topics
            .iter()
            .flat_map(|topic| topic_warnings::warnings(topic, &context.config))
            .collect();

        let topics = Arc::new(topics);
        let producer = KafkaProducer::open(context, &topics).await?;
        let monitor = TaskTracker::new();
        monitor.spawn(monitor::run(metadata.clone(), producer.clone(), topics.clone()));
        monitor.close();
        // The bridge can do without a backlog, if it learns of a missing permission now.
        for backlog in topics.iter().filter(|topic| topic.kind == TopicKind::Backlog) {
            blobs::check_permissions(metadata, &producer, backlog).await?;
        }
        let prepared =
            topics.destinations.iter().cloned().map(Arc::new).map(|topic| PreparedTopic {
                batcher: Batcher::start(&producer, &topic),
                topic,
                dead_letters: Mutex::default(),
            });
        let broker = Arc::new(KafkaBroker {
            metadata: metadata.clone(),
            destinations: destinations.iter().cloned().zip(prepared).collect(),
            topics,
            producer,
            state: OnceCell::new(),
            removals: Removals::default(),
            monitor,
            _close_on_drop: self,
        });
        Ok(Prepared { broker, warnings })
    }
}

pub struct KafkaBroker {
    pub metadata: MetadataClient,
    /// The same topics as in `destinations`, and the state topic.
    topics: Arc<Topics>,
    destinations: DestinationMap<PreparedTopic>,
    producer: Arc<KafkaProducer>,
    /// Opened on first use, because most command-line tools never read it.
    state: OnceCell<Arc<StateTopic>>,
    removals: Removals,
    monitor: TaskTracker,
    _close_on_drop: Box<KafkaConnection>,
}

struct PreparedTopic {
    topic: Arc<Topic>,
    batcher: Batcher,
    /// Stays empty unless the topic's dead letters are counted or browsed.
    dead_letters: Mutex<DeadLetterIndex>,
}

impl KafkaBroker {
    pub fn topic(&self, destination: &Destination) -> Result<&Arc<Topic>> {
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
impl BlobStorage for KafkaBroker {
    async fn open_blobs(&self, destination: &Destination) -> Result<Arc<dyn BlobStore>> {
        let PreparedTopic { topic, batcher, .. } = self.destinations.get(destination)?;
        Ok(Arc::new(KafkaBlobs::start(&self.metadata, &self.producer, topic, batcher.size_limit)))
    }
}

#[async_trait]
impl Election for KafkaBroker {
    async fn lease(&self, holder: &str) -> Result<Box<dyn Lease>> {
        let state = self.state().await?;
        state.catch_up().await?;
        Ok(Box::new(FencedLease {
            lease: RegisterLease::new(state.clone(), holder),
            state: state.clone(),
            metadata: self.metadata.clone(),
            topics: self.topics.clone(),
        }))
    }
}

#[async_trait]
impl StateStore for KafkaBroker {
    async fn load_state(&self) -> Result<SavedState> {
        let mut values = self.state().await?.values().await?;
        values.retain(|key, _| !key.starts_with(ADAPTER_KEY_PREFIX));
        Ok(SavedState { values, receipt: Receipt::confirmed() })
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
