//! Consuming commands and the inbox, with acknowledgements.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::BoxStream;

use super::error::Result;
use super::offsets::Offsets;
use super::removals::Removals;
use super::stored_message::Stored;
use crate::model::destination::Destination;

#[async_trait]
pub trait Consumer: Send + Sync {
    /// Consumes from the oldest unacknowledged message, in the broker's order. Only the leader
    /// calls it. It may hold `window` messages unacknowledged for as long as it likes, and gets
    /// none twice in one session. If the log has lost its end, no new message is skipped, and
    /// acknowledged ones may come again.
    async fn consume(&self, destination: &Destination, window: usize) -> Result<Subscription>;

    /// How many messages wait for a consumer. Only a broker without a log is asked, because its
    /// messages do not say how old they are.
    async fn count_waiting(&self, _destination: &Destination) -> Result<u64> {
        Ok(0)
    }

    /// On a broker that can remove waiting messages, and can tell that it has.
    fn removals(&self) -> Option<&Removals> {
        None
    }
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
    /// Marks one delivery as finished, in any order. On a broker without a log, calls with no
    /// `await` between them take effect all together or not at all.
    fn ack(&self, tag: DeliveryTag);

    /// Makes the broker confirm the `ack` calls so far, and returns the committed offsets. Nothing
    /// below them is delivered again, to anyone, unless the log loses its end. They are empty on a
    /// broker without a log. Never runs twice at once.
    async fn commit(&self) -> Result<Offsets>;

    /// Like `ack` for all of `tags` at once, on a broker without a log. It also leaves `marker`, in
    /// the same step: no crash of this process can come between the two. Never runs twice at once.
    async fn ack_with_marker(&self, tags: &[DeliveryTag], _marker: u64) -> Result<()> {
        tags.iter().for_each(|&tag| self.ack(tag));
        Ok(())
    }

    /// The marker of the last leader that left one, if the acknowledgements that went with it are
    /// known to have taken effect. A failure of the broker may lose a marker, but does not by itself
    /// keep one without its acknowledgements. Call it after the first delivery, and before leaving a marker.
    async fn last_marker(&self) -> Result<Option<u64>> {
        Ok(None)
    }
}
