//! Counting, browsing and removing dead letters.

use async_trait::async_trait;

use super::consume::DeliveryTag;
use super::error::Result;
use super::stored_message::Stored;
use crate::model::destination::Destination;

#[async_trait]
pub trait DeadLetterStore: Send + Sync {
    /// Walks the messages that exist now, oldest first.
    async fn browse_dead_letters(&self, destination: &Destination) -> Result<Box<dyn Browser>>;

    /// How many messages there are. Cheap enough to ask every few seconds.
    async fn count_dead_letters(&self, destination: &Destination) -> Result<u64>;
}

/// Browsing removes nothing and keeps the order, also when the browser is dropped half way.
#[async_trait]
pub trait Browser: Send {
    async fn next(&mut self) -> Result<Option<(DeliveryTag, Stored)>>;

    /// Durably removes messages that `next` has returned.
    async fn remove(&mut self, tags: &[DeliveryTag]) -> Result<()>;
}
