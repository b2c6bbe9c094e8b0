//! Apache Kafka, through librdkafka. `docs/kafka.md` describes the topics and records.

mod chain;
mod client;
mod dead_letters;
mod failure;
mod floor;
mod inspect;
mod log;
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

use std::collections::HashMap;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::TryFutureExt;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

pub use self::client::forbidden_property;
use self::dead_letters::Census;
use self::producer::{Client, Producer};
pub(super) use self::requirements::requirements;
use self::session::{ATTEMPT, Session};
use self::state::State;
use self::topics::Role;
use super::{
    Broker, BrokerError, Browser, Check, Destination, Lease, Log, Message, Messages, Pending,
    Receipt, RegisterLease, Result, Subscription,
};
use crate::config::BrokerConfig;
use crate::problem::Problem;

const CONNECT: Duration = Duration::from_millis(4500);
const CLOSE: Duration = Duration::from_millis(800);

struct Kafka {
    session: Arc<Session>,
    /// The connection that `connect` proved. The producer replaces it: its batch size has to wait
    /// for the topics' limits.
    scout: Mutex<Option<Client>>,
    producer: OnceCell<Arc<Producer>>,
    supervisor: TaskTracker,
    state: OnceCell<State>,
    dead_letters: tokio::sync::Mutex<Census>,
}

pub(super) async fn connect(config: &BrokerConfig) -> Result<Arc<dyn Broker>> {
    let kafka = Kafka {
        session: Session::new(config),
        scout: Mutex::default(),
        producer: OnceCell::new(),
        supervisor: TaskTracker::new(),
        state: OnceCell::new(),
        dead_letters: Default::default(),
    };
    let scout: Client = client::open(&kafka.session, &[], &[]).await?;
    *kafka.scout.lock() = Some(scout.clone());
    // Any answer will do; asking about one topic keeps it short.
    let topic = config.names.state.clone();
    let greet = move || {
        let client = rdkafka::producer::Producer::client(&**scout);
        client.fetch_metadata(Some(&topic), ATTEMPT).map(drop)
    };
    kafka.session.ask("connect", CONNECT, greet).await?;
    Ok(Arc::new(kafka))
}

impl Kafka {
    fn producer(&self) -> Result<&Arc<Producer>> {
        let producer = self.producer.get();
        producer.ok_or_else(|| BrokerError::unavailable("the session is not prepared"))
    }

    async fn start_producer(&self) -> Result<Arc<Producer>> {
        let scout = self.scout.lock().take();
        let scout = match scout {
            Some(scout) => scout,
            None => client::open(&self.session, &[], &[]).await?,
        };
        let topics = provision::provide(&self.session, &scout).await?;
        let producer = Producer::open(&self.session, topics).await?;
        self.supervisor.spawn(producer.clone().supervise());
        Ok(producer)
    }

    async fn state(&self) -> Result<&State> {
        let producer = self.producer()?;
        self.state.get_or_try_init(|| State::follow(producer)).await
    }

    fn start_publish(&self, role: Role, message: &Message) -> Result<Pending> {
        let producer = self.producer()?;
        let key = self.session.config.kafka.key;
        let record = record::encode(message, &producer.topics[role], producer.limit(role), key)?;
        Ok(Box::pin(
            producer.send(role, record).map_ok(|_| Receipt::confirmed()),
        ))
    }
}

#[async_trait]
impl Broker for Kafka {
    async fn prepare(&self) -> Result<Vec<Problem>> {
        self.session.ending.check()?;
        let producer = self
            .producer
            .get_or_try_init(|| self.start_producer())
            .await?;
        let topics = producer.topics.0.iter();
        Ok(topics
            .flat_map(|topic| topic.problems(&self.session.config))
            .collect())
    }

    async fn inspect(&self) -> Result<Vec<Check>> {
        inspect::inspect(&self.session).await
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
        let pending = self.start_publish(destination.into(), &message);
        pending.unwrap_or_else(|error| Box::pin(ready(Err(error))))
    }

    async fn consume(&self, destination: Destination, _window: usize) -> Result<Subscription> {
        subscription::consume(self.producer()?, self.state().await?, destination.into()).await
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
        census.refresh(self.producer()?).await?;
        Ok(census.count())
    }

    async fn lease(&self, holder: &str) -> Result<Box<dyn Lease>> {
        let state = self.state().await?;
        state.catch_up().await?;
        Ok(Box::new(RegisterLease::new(state.clone(), holder)))
    }

    async fn load_state(&self) -> Result<HashMap<String, Bytes>> {
        let mut values = self.state().await?.values().await?;
        values.retain(|key, _| !key.starts_with(state::OWN));
        Ok(values)
    }

    async fn save_state(&self, key: &str, value: Bytes) -> Result<()> {
        state::save(self.producer()?, key, &value).await
    }

    async fn broken(&self) -> BrokerError {
        self.session.ending.ended().await
    }

    async fn close(&self) {
        self.session.ending.close();
        self.scout.lock().take();
        self.supervisor.close();
        timeout(CLOSE, self.supervisor.wait()).await.ok();
    }
}

impl Drop for Kafka {
    fn drop(&mut self) {
        self.session.ending.close();
    }
}
