//! The broker seam: one contract, four adapters.
//!
//! A [`Broker`] is one *session*. An adapter neither retries nor reconnects: after any error
//! other than [`BrokerError::Refused`] the caller closes the session and opens a new one, which
//! also repairs the destinations. Recovery is thereby written once, in `bridge`.

mod ending;
mod error;
pub mod kafka;
mod lease;
mod log;
mod message;
mod nats;
mod rabbitmq;
mod removals;
mod session;
mod sqlite;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;

pub use self::error::{BrokerError, Result};
pub use self::lease::{LEASE_TERM, LONGEST_WRITE, Lease, Register, RegisterLease, Revision};
pub use self::log::{Bookmark, Detail, Log, Mark, Moment, Position};
pub use self::message::{Attributes, Destination, Message, Receipt, ReplyTo, Stored};
pub use self::removals::Removals;
pub use self::session::{Commits, Deliveries, Session, lease_ran_out};
use crate::config::{BrokerConfig, BrokerKind};
use crate::problem::Problem;

/// A publish that is waiting for the broker's confirmation.
pub type Pending = BoxFuture<'static, Result<Receipt>>;

pub type Messages = BoxStream<'static, Result<Stored>>;

/// Opens a session, or fails within about five seconds. Creates and changes nothing.
pub async fn connect(config: &BrokerConfig) -> Result<Arc<dyn Broker>> {
    match config.kind {
        BrokerKind::Kafka => kafka::connect(config).await,

        BrokerKind::Nats => nats::connect(config).await,

        BrokerKind::RabbitMq => rabbitmq::connect(config).await,

        BrokerKind::Sqlite => sqlite::connect(config).await,
    }
}

/// The destinations, settings and permissions to provision for `broker.create = false`.
pub fn requirements(config: &BrokerConfig) -> String {
    match config.kind {
        BrokerKind::Kafka => kafka::requirements(config),

        BrokerKind::Nats => nats::requirements(config),

        BrokerKind::RabbitMq => rabbitmq::requirements(config),

        BrokerKind::Sqlite => sqlite::requirements(config),
    }
}

#[async_trait]
pub trait Broker: Send + Sync {
    /// Creates the missing destinations (with `broker.create = false`, fails on them), overrules no
    /// setting of those that exist, and learns the size limits. Returns those that break a promise.
    /// Safe to run from several processes at once. Every method below but `inspect` needs it first.
    async fn prepare(&self) -> Result<Vec<Problem>>;

    /// Looks at destinations, settings and permissions, and changes and consumes nothing.
    async fn inspect(&self) -> Result<Vec<Check>>;

    /// Whether messages with one [`Message::order_key`] are stored in the order of the `publish`
    /// calls, and none after one that failed in doubt. If not, callers keep one in flight per key.
    fn pipelines_in_order(&self) -> bool;

    /// The largest message, headers included, that `destination` takes.
    fn size_limit(&self, destination: Destination) -> usize;

    /// Starts a durable write. Callers bound how many are open and how long they wait.
    ///
    /// `Ok` means stored where a consumer will find it. `Refused` means not stored, now or later,
    /// and the session goes on. Any other error leaves the write in doubt.
    fn publish(&self, destination: Destination, message: Message) -> Pending;

    /// Whether a configured queue takes this event type; the others count as excluded.
    fn routes(&self, _event_type: &str) -> bool {
        true
    }

    /// Gives a waiting sender a copy of its result, at best effort.
    async fn reply(&self, _to: &ReplyTo, _message: Message) {}

    /// Consumes `Commands` or `Inbox` from the oldest unacknowledged message, in the broker's
    /// order. Only the leader calls it. It may hold `window` messages unacknowledged for as long
    /// as it likes, and gets none twice in one session. Where the log has lost its end, it skips
    /// no new message, and may get acknowledged ones again.
    async fn consume(&self, destination: Destination, window: usize) -> Result<Subscription>;

    /// How many commands wait for a consumer. Only a broker without a [`Log`] is asked, because
    /// its messages do not say how old they are.
    async fn count_commands(&self) -> Result<u64> {
        Ok(0)
    }

    /// Copies of what is published to `Events` or `Results` after this call returns.
    async fn watch(&self, destination: Destination) -> Result<Messages>;

    /// Reading by position, on brokers that keep what was consumed.
    fn log(&self) -> Option<&dyn Log>;

    /// Walks the dead letters that exist now, oldest first.
    async fn browse_dead_letters(&self) -> Result<Box<dyn Browser>>;

    /// How many dead letter messages there are. Cheap enough to ask every few seconds.
    async fn count_dead_letters(&self) -> Result<u64>;

    /// The prefix's lease, as seen by the process called `holder`.
    async fn lease(&self, holder: &str) -> Result<Box<dyn Lease>>;

    /// Every value saved so far. For the lease holder it is never stale or partial; for anyone
    /// else it may be either.
    async fn load_state(&self) -> Result<HashMap<String, Bytes>>;

    /// Durably replaces a value of up to 256 KiB. Only the lease holder calls it, after
    /// `load_state`, and never twice at once for one key. Keys match `[a-z0-9.-]{1,100}`.
    async fn save_state(&self, key: &str, value: Bytes) -> Result<()>;

    /// Resolves when the adapter learns that the session is over, even while idle.
    async fn broken(&self) -> BrokerError;

    /// Ends the session within a second, whatever state the broker is in. Writes that have not
    /// left the process never will, and every open call fails.
    async fn close(&self);
}

pub struct Subscription {
    /// Prefetches a few megabytes at most while it is not polled. Polling is cancel-safe.
    pub deliveries: BoxStream<'static, Result<Delivery>>,
    pub acks: Arc<dyn Acknowledger>,
}

pub struct Delivery {
    pub stored: Stored,
    pub tag: DeliveryTag,
    /// Whether an earlier session may have seen it. Only read where there is no position.
    pub redelivered: bool,
}

/// Names a delivery to the [`Acknowledger`] of its subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeliveryTag(pub u64);

#[async_trait]
pub trait Acknowledger: Send + Sync {
    /// Marks one delivery as finished, in any order. The receipt is that of whatever replaces it.
    fn ack(&self, tag: DeliveryTag, receipt: Receipt);

    /// Makes the broker confirm the `ack` calls so far. Returns the floor: nothing below it will
    /// be delivered again, to anyone, unless the log goes back. Empty on a broker without a
    /// [`Log`]. Never runs twice at once.
    async fn commit(&self) -> Result<Mark>;
}

/// Looking removes nothing and keeps the order, also when the browser is dropped half way.
#[async_trait]
pub trait Browser: Send {
    async fn next(&mut self) -> Result<Option<(DeliveryTag, Stored)>>;

    /// Durably removes messages that `next` has returned.
    async fn remove(&mut self, tags: &[DeliveryTag]) -> Result<()>;
}

/// One line of `check`: what was looked at, and what was found.
#[derive(Debug)]
pub struct Check {
    pub subject: String,
    pub outcome: std::result::Result<String, Problem>,
}
