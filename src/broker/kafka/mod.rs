//! Apache Kafka, through librdkafka. `docs/kafka.md` describes the topics and records.

mod batcher;
mod chain;
mod client;
mod dead_letters;
mod failure;
mod fence;
mod floor;
mod inspect;
mod lease;
mod log;
mod native;
mod partitioner;
mod producer;
mod provision;
mod reader;
mod record;
mod requirements;
mod scan;
mod session;
mod state;
mod subscription;
mod topics;
mod upgrade;
mod values;

use std::collections::HashMap;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use rdkafka::producer::Producer as _;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use self::batcher::Batcher;
pub use self::client::forbidden_property;
use self::dead_letters::Census;
use self::lease::FencedLease;
use self::producer::{Client, Producer};
pub(super) use self::requirements::requirements;
use self::session::{ATTEMPT, Session};
use self::state::State;
use super::{
    Broker, BrokerError, Browser, Check, Destination, Lease, Log, Message, Messages, Pending,
    Result, Subscription,
};
use crate::config::BrokerConfig;
use crate::problem::Problem;

const CONNECT: Duration = Duration::from_millis(4500);
const COUNT_FOR: Duration = Duration::from_secs(4);
const CLOSE: Duration = Duration::from_millis(800);

struct Kafka {
    session: Arc<Session>,
    scout: Client,
    /// Waits for `prepare`, because its batch size depends on the topics' limits.
    writer: OnceCell<Writer>,
    supervisor: TaskTracker,
    state: OnceCell<State>,
    dead_letters: Mutex<Census>,
}

struct Writer {
    producer: Arc<Producer>,
    batchers: HashMap<Destination, Batcher>,
}

pub(super) async fn connect(config: &BrokerConfig) -> Result<Arc<dyn Broker>> {
    let session = Session::new(config);
    let kafka = Kafka {
        scout: producer::scout(&session).await?,
        session,
        writer: OnceCell::new(),
        supervisor: TaskTracker::new(),
        state: OnceCell::new(),
        dead_letters: Mutex::default(),
    };
    // Any answer will do; asking about one topic keeps it short.
    let (scout, topic) = (kafka.scout.clone(), config.names.state.clone());
    let greet = move || {
        scout
            .client()
            .fetch_metadata(Some(&topic), ATTEMPT)
            .map(drop)
    };
    kafka.session.ask("connect", CONNECT, greet).await?;
    Ok(Arc::new(kafka))
}

impl Kafka {
    fn writer(&self) -> Result<&Writer> {
        let writer = self.writer.get();
        writer.ok_or_else(|| BrokerError::unavailable("the session is not prepared"))
    }

    fn producer(&self) -> Result<&Arc<Producer>> {
        Ok(&self.writer()?.producer)
    }

    async fn start_writer(&self) -> Result<Writer> {
        let mut topics = provision::provide(&self.session, &self.scout).await?;
        upgrade::begin(&self.session, &self.scout, &mut topics).await;
        let producer = Producer::open(&self.session, self.scout.clone(), topics).await?;
        self.supervisor.spawn(producer.clone().supervise());
        let batchers = Destination::ALL.map(|to| (to, Batcher::start(&producer, to.into())));
        Ok(Writer {
            producer,
            batchers: batchers.into(),
        })
    }

    async fn state(&self) -> Result<&State> {
        let producer = self.producer()?;
        self.state.get_or_try_init(|| State::follow(producer)).await
    }

    fn start_publish(&self, destination: Destination, message: &Message) -> Result<Pending> {
        let Writer { producer, batchers } = self.writer()?;
        let (role, key) = (destination.into(), self.session.config.kafka.key);
        let record = record::encode(message, &producer.topics[role], producer.limit(role), key)?;
        Ok(batchers[&destination].publish(record))
    }
}

#[async_trait]
impl Broker for Kafka {
    async fn prepare(&self) -> Result<Vec<Problem>> {
        self.session.ending.check()?;
        let writer = self.writer.get_or_try_init(|| self.start_writer()).await?;
        let topics = writer.producer.topics.0.iter();
        Ok(topics
            .flat_map(|topic| topic.problems(&self.session.config))
            .collect())
    }

    async fn inspect(&self) -> Result<Vec<Check>> {
        inspect::inspect(&self.session, &self.scout).await
    }

    fn pipelines_in_order(&self) -> bool {
        true
    }

    fn size_limit(&self, destination: Destination) -> usize {
        let limit = self
            .producer()
            .map(|producer| producer.limit(destination.into()));
        limit.map_or(0, record::size_limit)
    }

    fn publish(&self, destination: Destination, message: Message) -> Pending {
        let pending = self.start_publish(destination, &message);
        pending.unwrap_or_else(|error| Box::pin(ready(Err(error))))
    }

    async fn consume(&self, destination: Destination, _window: usize) -> Result<Subscription> {
        subscription::consume(self.producer()?, self.state().await?, destination).await
    }

    async fn watch(&self, destination: Destination) -> Result<Messages> {
        log::watch(self.producer()?, destination.into()).await
    }

    fn log(&self) -> Option<&dyn Log> {
        Some(self)
    }

    async fn browse_dead_letters(&self) -> Result<Box<dyn Browser>> {
        self.dead_letters
            .lock()
            .await
            .browse(self.producer()?)
            .await
    }

    async fn count_dead_letters(&self) -> Result<u64> {
        let mut census = self.dead_letters.lock().await;
        // A large topic is counted over several calls, rather than outlast the caller's deadline.
        let counted = timeout(COUNT_FOR, census.refresh(self.producer()?)).await;
        counted.unwrap_or(Ok(()))?;
        Ok(census.count())
    }

    async fn lease(&self, holder: &str) -> Result<Box<dyn Lease>> {
        let state = self.state().await?;
        state.catch_up().await?;
        Ok(Box::new(FencedLease::new(self.producer()?, state, holder)))
    }

    async fn load_state(&self) -> Result<HashMap<String, Bytes>> {
        let mut values = self.state().await?.values().await?;
        values.retain(|key, _| !key.starts_with(state::OWN));
        Ok(values)
    }

    async fn save_state(&self, key: &str, value: Bytes) -> Result<()> {
        state::save(self.producer()?, key, value).await
    }

    async fn broken(&self) -> BrokerError {
        self.session.ending.ended().await
    }

    async fn close(&self) {
        self.session.ending.close();
        self.supervisor.close();
        timeout(CLOSE, self.supervisor.wait()).await.ok();
    }
}

impl Drop for Kafka {
    fn drop(&mut self) {
        self.session.ending.close();
    }
}
