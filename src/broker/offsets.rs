//! Positions in a log.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Brokers without partitions use partition 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    pub partition: u32,
    pub offset: u64,
}

/// A place in a log: for each partition, the next offset to read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offsets(pub BTreeMap<u32, u64>);

impl Offsets {
    /// For a destination that has one partition.
    pub fn single(offset: u64) -> Self {
        Self(BTreeMap::from([(0, offset)]))
    }

    /// A partition that is not listed is read from its start.
    pub fn offset(&self, partition: u32) -> u64 {
        self.0.get(&partition).copied().unwrap_or(0)
    }

    /// Whether `self` is at or past `other` in every partition.
    pub fn reaches(&self, other: &Self) -> bool {
        other.0.iter().all(|(&partition, &offset)| self.offset(partition) >= offset)
    }

    /// Advances to just past `position`. Never moves back.
    pub fn advance_past(&mut self, position: Position) {
        let offset = self.0.entry(position.partition).or_default();
        *offset = position.offset.saturating_add(1).max(*offset);
    }

    /// Fits saved offsets to a log that now ends at `end`. A partition that ends before its saved
    /// offset has been recreated, and is read from its start.
    #[must_use]
    pub fn within(&self, end: &Self) -> Self {
        end.map(|partition, end| Some(self.offset(partition)).filter(|&at| at <= end).unwrap_or(0))
    }

    /// Advances until about `most` messages are left before `end`. Each partition keeps its share.
    #[must_use]
    pub fn at_most(&self, most: u64, end: &Self) -> Self {
        let span = |partition, end: u64| u128::from(end.saturating_sub(self.offset(partition)));
        let total: u128 = end.0.iter().map(|(&partition, &end)| span(partition, end)).sum();
        let kept = total.min(most.into());
        end.map(|partition, end| end - (span(partition, end) * kept / total.max(1)) as u64)
    }

    /// The lower of the two in each partition.
    #[must_use]
    pub fn earliest(&self, other: &Self) -> Self {
        self.map(|partition, offset| offset.min(other.offset(partition)))
    }

    fn map(&self, offset: impl Fn(u32, u64) -> u64) -> Self {
        Self(self.0.iter().map(|(&partition, &at)| (partition, offset(partition, at))).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at<const N: usize>(offsets: [u64; N]) -> Offsets {
        Offsets((0..).zip(offsets).collect())
    }

    #[test]
    fn a_cap_takes_from_each_partition_by_its_share() {
        assert_eq!(at([0, 0]).at_most(40, &at([300, 100])), at([270, 90]));
        assert_eq!(at([5, 7]).at_most(40, &at([9, 7])), at([5, 7]));
    }

    #[test]
    fn a_recreated_or_added_partition_is_read_from_its_start() {
        assert_eq!(at([50, 3]).within(&at([4, 9, 2])), at([0, 3, 0]));
    }
}
