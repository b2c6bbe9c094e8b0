//! The broker contract, as small traits, and one adapter per broker.
//!
//! An adapter only translates. It never repeats a write or reconnects: after any error but
//! [`BrokerError::Refused`], the caller closes the [`Session`] and opens a new one.

mod adapters;
mod blobs;
mod connection;
mod consume;
mod dead_letters;
mod destination_map;
mod error;
mod failure_latch;
#[cfg(feature = "kafka")]
mod kafka;
mod lease;
mod log;
pub mod memory;
#[cfg(feature = "nats")]
mod nats;
mod offsets;
mod ordered_publisher;
mod publish;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
mod receipt;
mod register_lease;
mod removals;
mod session;
mod session_subscription;
#[cfg(feature = "sqlite")]
mod sqlite;
mod state;
mod stored_message;

pub use self::adapters::{ConfiguredConnector, connect, requirements};
pub use self::blobs::{BlobAddress, BlobStorage, BlobStore};
pub use self::connection::{Broker, Check, Connection, Connector, Lifecycle, Prepared};
pub use self::consume::{Acknowledger, Consumer, Delivery, DeliveryTag, Subscription};
pub use self::dead_letters::{Browser, DeadLetterStore};
pub use self::error::{BrokerError, Result};
pub use self::lease::{Election, LEASE_DURATION, LONGEST_WRITE, Lease};
pub use self::log::{Detail, Log, Observer, SeekPosition};
pub use self::offsets::{Offsets, Position};
pub use self::ordered_publisher::{OrderedPublisher, Published};
pub use self::publish::{Pending, Publisher};
pub use self::receipt::{Receipt, Settlement};
pub use self::removals::Removals;
pub use self::session::{Session, lease_ran_out, with_deadline};
pub use self::session_subscription::{Commits, Deliveries, subscribe};
pub use self::state::{SavedState, StateStore};
pub use self::stored_message::{Messages, ReplyTo, Stored};
