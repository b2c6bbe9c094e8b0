//! Reading a destination by position, which is how a new leader learns what its predecessor stored.

use std::collections::BTreeMap;

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Destination, Messages, Removals, Result, Session};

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

    /// On a broker that can remove waiting messages, and can tell that it has.
    fn removals(&self) -> Option<&Removals> {
        None
    }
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

    /// Whether nothing lies between `self` and `other`.
    pub fn reaches(&self, other: &Self) -> bool {
        (other.0.iter()).all(|(&partition, &offset)| self.offset(partition) >= offset)
    }

    /// Moves the cut to just past `position`, if it lies before it.
    pub fn pass(&mut self, position: Position) {
        let offset = self.0.entry(position.partition).or_default();
        *offset = position.offset.saturating_add(1).max(*offset);
    }

    /// A saved mark, fitted to a log that now ends at `end`. A partition that ends before the mark
    /// was made anew, so all of it counts as later.
    #[must_use]
    pub fn within(&self, end: &Self) -> Self {
        end.map(|partition, end| {
            Some(self.offset(partition))
                .filter(|&at| at <= end)
                .unwrap_or(0)
        })
    }

    /// The cut between `self` and `end` that leaves about `most` messages after it, each partition
    /// keeping its share.
    #[must_use]
    pub fn at_most(&self, most: u64, end: &Self) -> Self {
        let span = |partition, end: u64| u128::from(end.saturating_sub(self.offset(partition)));
        let total: u128 = end
            .0
            .iter()
            .map(|(&partition, &end)| span(partition, end))
            .sum();
        let kept = total.min(most.into());
        end.map(|partition, end| end - (span(partition, end) * kept / total.max(1)) as u64)
    }

    fn map(&self, offset: impl Fn(u32, u64) -> u64) -> Self {
        Self(
            self.0
                .iter()
                .map(|(&partition, &at)| (partition, offset(partition, at)))
                .collect(),
        )
    }
}

/// The end of a log at some time, to be saved and read on from.
///
/// A restore or a power cut can take a log back before a [`Mark`], and new messages can then fill
/// it up again. Those are told by their time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    pub mark: Mark,
    pub time: Timestamp,
}

impl Bookmark {
    pub async fn at_end(session: &Session, destination: Destination) -> Result<Self> {
        let mark = session.mark(destination, Moment::End).await?;
        let time = Timestamp::now();
        Ok(Self { mark, time })
    }

    /// A mark before all that has been stored since, in a log that now ends at `end`.
    pub async fn locate(
        &self,
        session: &Session,
        destination: Destination,
        end: &Mark,
    ) -> Result<Mark> {
        let by_time = session.mark(destination, Moment::At(self.time)).await?;
        let by_offset = self.mark.within(end);
        Ok(by_offset.map(|partition, offset| offset.min(by_time.offset(partition))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mark<const N: usize>(offsets: [u64; N]) -> Mark {
        Mark((0..).zip(offsets).collect())
    }

    #[test]
    fn a_cap_takes_from_each_partition_by_its_share() {
        assert_eq!(mark([0, 0]).at_most(40, &mark([300, 100])), mark([270, 90]));
        assert_eq!(mark([5, 7]).at_most(40, &mark([9, 7])), mark([5, 7]));
    }

    #[test]
    fn a_recreated_or_added_partition_is_read_from_its_start() {
        assert_eq!(mark([50, 3]).within(&mark([4, 9, 2])), mark([0, 3, 0]));
    }
}
