//! Publishing with the broker's confirmation.

use async_trait::async_trait;
use futures_util::future::BoxFuture;

use super::error::Result;
use super::receipt::Receipt;
use super::stored_message::ReplyTo;
use crate::model::destination::Destination;
use crate::model::message::Message;

/// A publish that is waiting for the broker's confirmation.
pub type Pending = BoxFuture<'static, Result<Receipt>>;

#[async_trait]
pub trait Publisher: Send + Sync {
    /// Starts a durable write. Callers bound how many are open and how long they wait.
    ///
    /// `Ok` means stored where a consumer will find it. `Refused` means not stored, now or later,
    /// and the session goes on. Any other error leaves the write in doubt.
    fn publish(&self, destination: &Destination, message: Message) -> Pending;

    /// Whether messages with one [`Message::order_key`] are stored in the order of the `publish`
    /// calls, and none after one that failed in doubt. If not, callers keep one in flight per key.
    fn pipelines_in_order(&self) -> bool;

    /// The largest message, headers included, that `destination` takes.
    fn size_limit(&self, destination: &Destination) -> Result<usize>;

    /// Whether any queue of `destination` takes this event type. If none does, it is excluded.
    fn routes(&self, _destination: &Destination, _event_type: &str) -> bool {
        true
    }

    /// Gives a waiting sender a copy of its result, at best effort.
    async fn reply(&self, _to: &ReplyTo, _message: Message) {}
}
