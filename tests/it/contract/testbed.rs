//! Sessions, messages and reading with a deadline, for tests that call an adapter directly.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{Stream, StreamExt};
use relay_bridge::internals::broker::memory::{Flavor, MemoryBroker};
use relay_bridge::internals::broker::{
    self, Broker, BrokerError, Connection, Connector, Delivery, Lease, Stored, Subscription,
};
use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::internals::model::{Attributes, Destination, DestinationKind, Message};
use relay_bridge::internals::util::Problem;

use crate::support::{Kind, TEST_TIMEOUT, TestBroker};

pub type Session = Arc<dyn Broker>;

/// The adapter that a test runs on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Adapter {
    Real(Kind),
    Memory(Flavor),
}

impl Adapter {
    pub fn has_log(self) -> bool {
        !matches!(self, Self::Real(Kind::RabbitMq) | Self::Memory(Flavor::Queue))
    }
}

impl From<Kind> for Adapter {
    fn from(kind: Kind) -> Self {
        Self::Real(kind)
    }
}

impl From<Flavor> for Adapter {
    fn from(flavor: Flavor) -> Self {
        Self::Memory(flavor)
    }
}

/// A prefix of its own on a shared broker.
pub struct ContractTestbed {
    pub config: BrokerConfig,
    /// Prepared along with `config.destinations`.
    pub extra_destinations: Vec<Destination>,
    /// Takes the place of the broker that `config` names.
    pub memory: Option<MemoryBroker>,
    _broker: TestBroker,
}

impl ContractTestbed {
    pub async fn new(adapter: impl Into<Adapter>) -> Self {
        match adapter.into() {
            Adapter::Real(kind) => Self::on(TestBroker::shared(kind).await),
            // No configuration names the in-memory broker. This one only gives the destinations.
            Adapter::Memory(flavor) => Self {
                memory: Some(MemoryBroker::new(flavor)),
                ..Self::on(TestBroker::at(Kind::Sqlite, "sqlite:unused"))
            },
        }
    }

    pub fn on(broker: TestBroker) -> Self {
        Self {
            config: BrokerConfig::from_url(&broker.url, &broker.prefix).unwrap(),
            extra_destinations: Vec::new(),
            memory: None,
            _broker: broker,
        }
    }

    /// The configured destination of this kind.
    pub fn destination(&self, kind: DestinationKind) -> Destination {
        let mut all = self.config.destinations.all().into_iter();
        all.find(|destination| destination.kind() == kind).unwrap()
    }

    /// Every destination that a session prepares.
    pub fn all_destinations(&self) -> Vec<Destination> {
        [self.config.destinations.all(), self.extra_destinations.clone()].concat()
    }

    pub async fn connect(&self) -> broker::Result<Box<dyn Connection>> {
        let Some(memory) = &self.memory else {
            return broker::connect(&self.config).await;
        };
        let mut client = memory.client();
        client.state_name.clone_from(&self.config.state_name);
        client.may_create = self.config.create;
        client.connect().await
    }

    pub async fn try_session(&self) -> broker::Result<Session> {
        let connection = self.connect().await?;
        Ok(soon(connection.prepare(&self.all_destinations())).await?.broker)
    }

    pub async fn session(&self) -> Session {
        self.try_session().await.unwrap()
    }

    /// A session that holds the lease, as one must that consumes or saves state.
    pub async fn leader(&self) -> (Session, Box<dyn Lease>) {
        let session = self.session().await;
        let holder = uuid::Uuid::new_v4().to_string();
        let mut lease = session.lease(&holder).await.unwrap();
        soon(lease.acquire()).await.unwrap();
        (session, lease)
    }
}

pub async fn open(config: &BrokerConfig) -> broker::Result<Session> {
    let connection = broker::connect(config).await?;
    let prepared = soon(connection.prepare(&config.destinations.all())).await?;
    Ok(prepared.broker)
}

pub async fn step_down((session, mut lease): (Session, Box<dyn Lease>)) {
    lease.release().await.unwrap();
    session.close().await;
}

pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(TEST_TIMEOUT, work).await;
    outcome.expect("the broker kept the test waiting")
}

/// Whether `work` is still waiting after a second: the only way to see that something is withheld.
pub async fn waits<T>(work: impl Future<Output = T>) -> bool {
    let outcome = tokio::time::timeout(Duration::from_secs(1), work).await;
    outcome.is_err()
}

#[track_caller]
pub fn setup_problem<T>(outcome: broker::Result<T>) -> Problem {
    match outcome {
        Err(BrokerError::Setup(problem)) => problem,
        Err(other) => panic!("not a setup error: {other:?}"),
        Ok(_) => panic!("no error"),
    }
}

/// A message whose body is its id.
pub fn message(id: impl ToString) -> Message {
    Message {
        id: Some(id.to_string()),
        order_key: Some("one-conversation".into()),
        body: id.to_string().into(),
        ..Message::default()
    }
}

pub fn event(id: impl ToString) -> Message {
    typed_event(&id.to_string(), "message.received")
}

pub fn typed_event(id: &str, event_type: &str) -> Message {
    let attributes = Attributes {
        id: id.into(),
        event_type: event_type.into(),
        source: "/relay/agents/agent-1".into(),
        agent: "support".into(),
        ..Attributes::default()
    };
    Message { attributes: Some(Box::new(attributes)), ..message(id) }
}

/// Publishes a message for each number, one after the other.
pub async fn fill(session: &Session, to: &Destination, numbers: impl IntoIterator<Item = u32>) {
    for number in numbers {
        let message = match to.kind() {
            DestinationKind::Events => event(number),
            _ => message(number),
        };
        soon(session.publish(to, message)).await.unwrap();
    }
}

pub async fn take<T>(
    stream: &mut (impl Stream<Item = broker::Result<T>> + Unpin),
    count: usize,
) -> Vec<T> {
    let items: Vec<_> = soon(stream.take(count).map(Result::unwrap).collect()).await;
    assert_eq!(items.len(), count, "the stream ended early");
    items
}

pub async fn next<T>(stream: &mut (impl Stream<Item = broker::Result<T>> + Unpin)) -> T {
    take(stream, 1).await.remove(0)
}

pub fn number(stored: &Stored) -> u32 {
    let text = std::str::from_utf8(&stored.message.body).unwrap();
    text.parse().unwrap()
}

pub fn numbers<'a>(stored: impl IntoIterator<Item = &'a Stored>) -> Vec<u32> {
    stored.into_iter().map(number).collect()
}

/// The numbers of the next `count` deliveries.
pub async fn delivered(subscription: &mut Subscription, count: usize) -> Vec<u32> {
    let deliveries = take(&mut subscription.deliveries, count).await;
    numbers(deliveries.iter().map(|delivery| &delivery.stored))
}

pub fn ack(subscription: &Subscription, delivery: &Delivery) {
    subscription.acks.ack(delivery.tag);
}
