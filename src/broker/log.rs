//! Reading a destination by position, which is how a new leader learns what its predecessor stored.

use std::collections::BTreeMap;

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Destination, Messages, Result};

#[async_trait]
pub trait Log: Send + Sync {
    /// Where `moment` lies in every partition of `destination`.
    async fn mark(&self, destination: Destination, moment: Moment) -> Result<Mark>;

    /// The messages of `Events` or `Results` from `from` up to but not including `until`, each
    /// partition in order. Parts of the range that have expired or never existed are skipped.
    /// Consumes nothing, and holds only a few megabytes at a time.
    async fn read(
        &self,
        destination: Destination,
        from: &Mark,
        until: &Mark,
        detail: Detail,
    ) -> Result<Messages>;
}

#[derive(Clone, Copy, Debug)]
pub enum Moment {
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

/// Brokers without partitions use partition 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    pub partition: u32,
    pub offset: u64,
}

/// A cut through a destination: for each partition, the first offset after the cut.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark(pub BTreeMap<u32, u64>);

impl Mark {
    /// The mark of a destination that has one partition.
    pub fn single(offset: u64) -> Self {
        Self(BTreeMap::from([(0, offset)]))
    }

    /// A partition that the mark does not know lies wholly after it.
    pub fn offset(&self, partition: u32) -> u64 {
        self.0.get(&partition).copied().unwrap_or(0)
    }
}
