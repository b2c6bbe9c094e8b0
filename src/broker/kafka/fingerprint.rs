//! Fingerprints of finished records, which show whether a partition still holds those records.
//!
//! A partition only ever loses its end, so a matching fingerprint proves earlier records intact.

use std::collections::BTreeMap;

use rdkafka::message::{BorrowedMessage, Message as _};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::connection_state::KafkaContext;
use super::offset_lists::OffsetRanges;
use super::range_scan::RangeScan;
use super::topic::Topic;
use super::wire::position;
use crate::broker::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordFingerprint {
    pub offset: u64,
    #[serde(rename = "fingerprint")]
    pub hash: u64,
}

impl RecordFingerprint {
    pub fn of(record: &BorrowedMessage<'_>) -> Self {
        let time = record.timestamp().to_millis().unwrap_or(0).cast_unsigned();
        Self {
            offset: position(record).offset,
            hash: xxh3_64_with_seed(record.payload().unwrap_or_default(), time),
        }
    }
}

/// Appends `newest` to a list that is oldest first, and thins the list to `max_len`. It keeps the
/// oldest and the newest half. Between those, the gaps grow with the distance from the newest.
pub fn push(list: &mut Vec<RecordFingerprint>, newest: RecordFingerprint, max_len: usize) {
    list.retain(|older| older.offset < newest.offset);
    list.push(newest);
    while list.len() > max_len {
        let gap_if_removed = |&index: &usize| {
            let (before, after) = (list[index - 1].offset, list[index + 1].offset);
            after.saturating_sub(before) as f64 / (newest.offset - after + 1) as f64
        };
        let removable = 1..list.len() - (max_len / 2).max(1);
        match removable.min_by(|a, b| gap_if_removed(a).total_cmp(&gap_if_removed(b))) {
            Some(index) => list.remove(index),
            None => return,
        };
    }
}

/// Removes from the end of each partition's list the fingerprints of records that are lost.
pub async fn drop_lost(
    context: &KafkaContext,
    topic: &Topic,
    ranges: &OffsetRanges,
    mut lists: BTreeMap<u32, &mut Vec<RecordFingerprint>>,
) -> Result<()> {
    let is_compacted = topic.is_compacted();
    while !lists.is_empty() {
        let mut newest = OffsetRanges::new();
        for (partition, list) in &mut lists {
            let kept = ranges.get(partition).cloned().unwrap_or_default();
            list.retain(|record| record.offset < kept.end);
            // A record before the start is not checked: only an old partition has deleted any.
            if let Some(record) = list.last().filter(|record| record.offset >= kept.start) {
                newest.insert(*partition, record.offset..record.offset + 1);
            }
        }
        lists.retain(|partition, _| newest.contains_key(partition));
        let mut scan = RangeScan::open(context, topic, newest).await?;
        let mut found = BTreeMap::new();
        while let Some(record) = scan.next().await? {
            found.insert(position(&record).partition, RecordFingerprint::of(&record));
        }
        lists.retain(|partition, list| {
            let is_lost = |expected: &mut RecordFingerprint| match found.get(partition) {
                Some(record) => record != expected,
                // Compaction may have removed it. Otherwise a transaction marker now has its offset.
                None => !is_compacted,
            };
            list.pop_if(is_lost).is_some()
        });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_loss_is_overshot_in_proportion_to_its_size(
            steps in prop::collection::vec(1..20_u64, 20..2000),
        ) {
            let (mut list, mut offsets) = (Vec::new(), vec![0]);
            for step in steps {
                offsets.push(offsets.last().unwrap() + step);
            }
            for &offset in &offsets {
                push(&mut list, RecordFingerprint { offset, hash: 0 }, 16);
            }
            let kept: Vec<_> = list.iter().map(|record| record.offset).collect();
            prop_assert_eq!((kept.len(), kept[0]), (16, 0));
            prop_assert_eq!(&kept[8..], &offsets[offsets.len() - 8..]);
            for pair in kept[..9].windows(2) {
                prop_assert!(pair[1] - pair[0] <= 20 * (kept[15] - pair[1]), "{kept:?}");
            }
        }
    }
}
