//! Publishes many messages at once, and keeps those with one [`Message::order_key`] in order.

use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::fast::FixedState;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::Instant;

use super::error::Result;
use super::receipt::Receipt;
use super::session::Session;
use crate::model::destination::Destination;
use crate::model::message::Message;
use crate::util::keyed_queue::KeyedQueue;

/// The limits behind [`OrderedPublisher::has_room`]. A message is open while queued or in flight.
const MAX_IN_FLIGHT: usize = 2048;
/// A write's deadline includes its wait behind the others, so these must cross a slow link in time.
const MAX_IN_FLIGHT_BYTES: usize = 1024 * 1024;
const MAX_OPEN: usize = 32_768;
const MAX_OPEN_BYTES: usize = 16 * 1024 * 1024;

/// `T` tells the caller which message an outcome is for.
pub struct OrderedPublisher<T> {
    session: Session,
    /// Only used where the broker could reorder writes that are in flight together.
    queued: KeyedQueue<u64, (Destination, Message, T)>,
    in_flight: FuturesUnordered<BoxFuture<'static, Finished<T>>>,
    in_flight_bytes: usize,
    open: usize,
    open_bytes: usize,
}

pub struct Published<T> {
    pub label: T,
    pub outcome: Result<Receipt>,
    /// How long the broker took, without the wait behind the same key's earlier messages.
    pub took: Duration,
}

struct Finished<T> {
    published: Published<T>,
    key: Option<u64>,
    bytes: usize,
}

impl<T: Send + 'static> OrderedPublisher<T> {
    pub fn new(session: &Session) -> Self {
        Self {
            session: session.clone(),
            queued: KeyedQueue::default(),
            in_flight: FuturesUnordered::new(),
            in_flight_bytes: 0,
            open: 0,
            open_bytes: 0,
        }
    }

    /// For a caller that has no limit of its own on what it pushes.
    pub fn has_room(&self) -> bool {
        self.in_flight.len() < MAX_IN_FLIGHT
            && self.in_flight_bytes < MAX_IN_FLIGHT_BYTES
            && self.open < MAX_OPEN
            && self.open_bytes < MAX_OPEN_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.open == 0
    }

    pub fn push(&mut self, destination: &Destination, message: Message, label: T) {
        self.open += 1;
        self.open_bytes += message.body.len();
        let Some(key) = self.queue_key(destination, &message) else {
            return self.start(destination, message, label, None);
        };
        let entry = (destination.clone(), message, label);
        if let Some((destination, message, label)) = self.queued.enter(key, entry) {
            self.start(&destination, message, label, Some(key));
        }
    }

    /// The next publish to end, or `None` while none is open. Cancel-safe.
    pub async fn next(&mut self) -> Option<Published<T>> {
        let finished = self.in_flight.next().await?;
        self.in_flight_bytes -= finished.bytes;
        self.open -= 1;
        self.open_bytes -= finished.bytes;
        let next = finished.key.and_then(|key| self.queued.leave(&key));
        if let Some((destination, message, label)) = next {
            self.start(&destination, message, label, finished.key);
        }
        Some(finished.published)
    }

    /// Two agents in one conversation need not wait for each other. Keys whose hashes collide do,
    /// which is harmless.
    fn queue_key(&self, destination: &Destination, message: &Message) -> Option<u64> {
        let may_reorder = !self.session.publisher().pipelines_in_order();
        let key = message.order_key.as_ref().filter(|_| may_reorder)?;
        let agent = message.attributes.as_ref().map(|event| &event.source);
        Some(FixedState::default().hash_one((destination, agent, key)))
    }

    fn start(&mut self, destination: &Destination, message: Message, label: T, key: Option<u64>) {
        let (bytes, started) = (message.body.len(), Instant::now());
        self.in_flight_bytes += bytes;
        let finished = move |outcome| Finished {
            published: Published { label, outcome, took: started.elapsed() },
            key,
            bytes,
        };
        let pending = self.session.publish(destination, message);
        self.in_flight.push(pending.map(finished).boxed());
    }
}
