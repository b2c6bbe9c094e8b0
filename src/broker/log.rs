//! Reading a destination without consuming it.

use async_trait::async_trait;
use jiff::Timestamp;

use super::error::Result;
use super::offsets::Offsets;
use super::stored_message::Messages;
use crate::model::destination::Destination;

#[async_trait]
pub trait Observer: Send + Sync {
    /// Copies of the events or results that are published after this call returns.
    async fn watch(&self, destination: &Destination) -> Result<Messages>;

    /// `None` on a broker that deletes what has been consumed.
    fn log(&self) -> Option<&dyn Log>;
}

/// Reading by offset, which is how a new leader learns what its predecessor stored.
#[async_trait]
pub trait Log: Send + Sync {
    /// The offset of `position` in every partition of `destination`.
    async fn offsets(&self, destination: &Destination, position: SeekPosition) -> Result<Offsets>;

    /// The events or results from `from` up to but not including `until`, each partition in order.
    /// Skips what has expired or never existed, and holds only a few megabytes at a time.
    async fn read(
        &self,
        destination: &Destination,
        from: &Offsets,
        until: &Offsets,
        detail: Detail,
    ) -> Result<Messages>;
}

#[derive(Clone, Copy, Debug)]
pub enum SeekPosition {
    /// The oldest message that is still kept.
    Start,
    /// The first message stored at or after this time, else the end.
    At(Timestamp),
    /// Just past the newest confirmed message.
    End,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    Whole,
    /// Bodies may be left out.
    Headers,
}
