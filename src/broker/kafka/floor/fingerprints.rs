//! Fingerprints of finished records, which show whether a partition still holds those records.
//!
//! A partition only ever loses its end, so where one fingerprint matches, all before it is intact.

use std::collections::BTreeMap;

use rdkafka::message::{BorrowedMessage, Message as _};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::broker::Result;
use crate::broker::kafka::producer::{Extent, Producer};
use crate::broker::kafka::record::position;
use crate::broker::kafka::scan::Scan;
use crate::broker::kafka::topics::Role;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub offset: u64,
    #[serde(rename = "fingerprint")]
    pub hash: u64,
}

impl Fingerprint {
    pub fn of(record: &BorrowedMessage<'_>) -> Self {
        let time = record.timestamp().to_millis().unwrap_or(0).cast_unsigned();
        Self {
            offset: position(record).offset,
            hash: xxh3_64_with_seed(record.payload().unwrap_or_default(), time),
        }
    }
}

/// Adds `newest` to a list that is oldest first, and keeps `most` of them: the oldest, the newest
/// half, and between those a choice whose spacing grows with the distance from the newest.
pub fn push(list: &mut Vec<Fingerprint>, newest: Fingerprint, most: usize) {
    list.retain(|older| older.offset < newest.offset);
    list.push(newest);
    while list.len() > most {
        let hole = |&index: &usize| {
            let (before, after) = (list[index - 1].offset, list[index + 1].offset);
            after.saturating_sub(before) as f64 / (newest.offset - after + 1) as f64
        };
        let removable = 1..list.len() - (most / 2).max(1);
        match removable.min_by(|a, b| hole(a).total_cmp(&hole(b))) {
            Some(index) => list.remove(index),
            None => return,
        };
    }
}

/// Takes from the end of each partition's list the fingerprints of records that it has lost.
pub async fn drop_lost(
    producer: &Producer,
    role: Role,
    extent: &Extent,
    mut lists: BTreeMap<u32, &mut Vec<Fingerprint>>,
) -> Result<()> {
    let policy = producer.topics[role].settings.get("cleanup.policy");
    let is_compacted = policy.is_some_and(|policy| policy.contains("compact"));
    while !lists.is_empty() {
        let mut newest = Extent::new();
        for (partition, list) in &mut lists {
            let kept = extent.get(partition).cloned().unwrap_or_default();
            list.retain(|record| record.offset < kept.end);
            // Only an old partition has had its first records deleted.
            if let Some(record) = list.last().filter(|record| record.offset >= kept.start) {
                newest.insert(*partition, record.offset..record.offset + 1);
            }
        }
        lists.retain(|partition, _| newest.contains_key(partition));
        let (mut scan, mut found) = (Scan::open(producer, role, newest).await?, BTreeMap::new());
        while let Some(record) = scan.next().await? {
            found.insert(position(&record).partition, Fingerprint::of(&record));
        }
        lists.retain(|partition, list| {
            let is_lost = |expected: &mut Fingerprint| match found.get(partition) {
                Some(record) => record != expected,
                // Without compaction, a transaction's marker has taken its offset.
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
                push(&mut list, Fingerprint { offset, hash: 0 }, 16);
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
