//! Saves a topic's committed offsets, and decides from them where consuming resumes.
//!
//! Kafka forgets a group's offsets after a week without commits, so the state topic has a copy.
//! If a partition was recreated or has lost its end, an offset alone would skip new records. So it
//! is trusted only as far as the fingerprints of finished records still match.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::connection_state::KafkaContext;
use super::fingerprint::{self, RecordFingerprint};
use super::offset_lists::OffsetRanges;
use super::state_topic::{ADAPTER_KEY_PREFIX, StateTopic};
use super::topic::Topic;
use crate::broker::{BrokerError, Offsets, Result};
use crate::util::json;

/// The partitions share this many fingerprints, within the two bounds for each.
const FINGERPRINTS_PER_TOPIC: usize = 96;
const MIN_FINGERPRINTS: usize = 4;
const MAX_FINGERPRINTS: usize = 16;

/// How far one partition is finished.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PartitionCommit {
    /// Every record before it is finished.
    pub offset: u64,
    /// Oldest first.
    fingerprints: Vec<RecordFingerprint>,
    /// Whether the last fingerprint is that of the last record before `offset`.
    is_exact: bool,
}

/// A partition's offset in the consumer group.
#[derive(Clone, Copy)]
pub struct GroupOffset {
    pub offset: u64,
    /// From the commit's metadata. An operator's reset has none.
    pub last_finished: Option<RecordFingerprint>,
}

impl PartitionCommit {
    /// `None` if it is not known.
    pub fn last_finished(&self) -> Option<RecordFingerprint> {
        self.fingerprints.last().copied().filter(|_| self.is_exact)
    }

    /// The offset after the last finished record. Transaction markers and aborted records may lie
    /// between it and `offset`. They are read again, because no fingerprint shows that they remain.
    pub fn resume_at(&self) -> u64 {
        self.last_finished().map_or(self.offset, |last| last.offset + 1)
    }

    pub fn advance(
        &mut self,
        offset: u64,
        last_finished: Option<RecordFingerprint>,
        partitions: usize,
    ) {
        self.offset = offset;
        if let Some(last) = last_finished {
            let share = FINGERPRINTS_PER_TOPIC / partitions.max(1);
            let max_len = share.clamp(MIN_FINGERPRINTS, MAX_FINGERPRINTS);
            fingerprint::push(&mut self.fingerprints, last, max_len);
            self.is_exact = true;
        }
    }

    /// Takes over the group's offset, in a partition that has lost nothing from its end.
    fn adopt_group_offset(&mut self, group_offset: u64, range: &Range<u64>) {
        if self.fingerprints.is_empty() {
            self.offset = if group_offset > range.end { 0 } else { group_offset };
        } else if group_offset > self.offset {
            self.fingerprints.truncate(1);
            (self.offset, self.is_exact) = (group_offset, false);
        }
    }
}

/// By partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CommittedOffsets(pub BTreeMap<u32, PartitionCommit>);

/// The format in the state topic.
#[derive(Serialize, Deserialize)]
struct SavedCommit {
    version: u32,
    #[serde(rename = "floor")]
    offsets: Offsets,
    #[serde(rename = "landmarks")]
    oldest_fingerprints: BTreeMap<u32, RecordFingerprint>,
    /// Offsets and hashes, up to the last finished record.
    #[serde(default)]
    finished: BTreeMap<u32, Vec<(u64, u64)>>,
}

impl CommittedOffsets {
    const VERSION: u32 = 1;

    fn key(topic: &Topic) -> String {
        format!("{ADAPTER_KEY_PREFIX}floor:{}", topic.name)
    }

    pub fn offsets(&self) -> Offsets {
        Offsets(self.0.iter().map(|(at, each)| (*at, each.offset)).collect())
    }

    pub async fn save(&self, state: &StateTopic, topic: &Topic) -> Result<()> {
        let mut saved = SavedCommit {
            version: Self::VERSION,
            offsets: self.offsets(),
            oldest_fingerprints: BTreeMap::new(),
            finished: BTreeMap::new(),
        };
        for (&partition, committed) in &self.0 {
            if let Some(oldest) = committed.fingerprints.first() {
                saved.oldest_fingerprints.insert(partition, *oldest);
            }
            if committed.last_finished().is_some() {
                let pairs = committed.fingerprints.iter().map(|one| (one.offset, one.hash));
                saved.finished.insert(partition, pairs.collect());
            }
        }
        state.save(&Self::key(topic), json::to_bytes(&saved)).await
    }

    pub async fn load(state: &StateTopic, topic: &Topic) -> Result<Self> {
        let key = Self::key(topic);
        let Some(json) = state.values().await?.remove(&key) else {
            return Ok(Self::default());
        };
        let saved = serde_json::from_slice::<SavedCommit>(&json).ok();
        let Some(mut saved) = saved.filter(|saved| saved.version == Self::VERSION) else {
            return Err(BrokerError::setup(
                format!("the record {key} in the state topic has an unknown format"),
                "Run the release of relay-bridge that wrote it, or a later one.",
            ));
        };
        let partitions = saved.offsets.0.into_iter().map(|(partition, offset)| {
            let finished = saved.finished.remove(&partition);
            let is_exact = finished.is_some();
            let fingerprints = match finished {
                Some(pairs) => pairs
                    .into_iter()
                    .map(|(offset, hash)| RecordFingerprint { offset, hash })
                    .collect(),
                None => Vec::from_iter(saved.oldest_fingerprints.remove(&partition)),
            };
            let committed = PartitionCommit { offset, fingerprints, is_exact };
            (partition, committed)
        });
        Ok(Self(partitions.collect()))
    }

    /// Fits loaded offsets to a topic that now holds `ranges`. Each partition resumes at the later
    /// of its saved offset and the group's. One that has lost its end resumes after the newest
    /// finished record that it still has.
    ///
    /// Returns how many offsets were deleted before they were finished.
    pub async fn reconcile(
        &mut self,
        context: &KafkaContext,
        topic: &Topic,
        ranges: &OffsetRanges,
        group: &BTreeMap<u32, GroupOffset>,
    ) -> Result<u64> {
        let is_first_start = self.0.is_empty() && group.is_empty();
        self.0.retain(|partition, _| ranges.contains_key(partition));
        for partition in ranges.keys() {
            let committed = self.0.entry(*partition).or_default();
            // The group is ahead of the state topic if that has lost its end.
            if let Some(group) = group.get(partition)
                && group.last_finished.is_some()
                && group.offset > committed.offset
            {
                committed.advance(group.offset, group.last_finished, ranges.len());
            }
        }

        let before = self.0.clone();
        let lists = self.0.iter_mut().map(|(at, each)| (*at, &mut each.fingerprints));
        fingerprint::drop_lost(context, topic, ranges, lists.collect()).await?;

        let mut removed = 0;
        for (partition, committed) in &mut self.0 {
            let (range, before) = (&ranges[partition], &before[partition]);
            if committed.fingerprints == before.fingerprints {
                let group_offset = group.get(partition).map_or(0, |group| group.offset);
                committed.adopt_group_offset(group_offset, range);
                removed += range.start.saturating_sub(committed.offset.max(before.offset));
            } else {
                let newest_left = committed.fingerprints.last();
                committed.offset = newest_left.map_or(0, |record| record.offset + 1);
                tracing::warn!(
                    topic = topic.name,
                    partition,
                    finished_until = before.offset,
                    resuming_at = committed.offset.max(range.start),
                    "a partition has lost its newest records, or was recreated"
                );
            }
            committed.offset = committed.offset.clamp(range.start, range.end);
        }
        Ok(if is_first_start { 0 } else { removed })
    }
}
