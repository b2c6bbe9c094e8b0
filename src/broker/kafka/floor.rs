//! Where consuming resumes.
//!
//! Kafka forgets a group's offsets after a week without commits, so the floor is also saved in the
//! state topic. An offset alone would skip new records where a partition has been recreated or has
//! lost its end, so it counts only as far as the fingerprints of finished records bear it out.

mod fingerprints;

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::fingerprints::Fingerprint;
use super::producer::{Extent, Producer};
use super::state::{self, OWN, State};
use super::topics::Role;
use crate::broker::{BrokerError, Mark, Result};

/// How many fingerprints are kept: for the topic, and at least and at most for a partition.
const FINGERPRINTS: (usize, usize, usize) = (96, 4, 16);

/// How far one partition is finished.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Floor {
    /// No record before it is unfinished.
    pub offset: u64,
    /// Oldest first.
    fingerprints: Vec<Fingerprint>,
    /// Whether the last fingerprint is that of the last record before `offset`.
    is_exact: bool,
}

/// A partition's offset in the group.
#[derive(Clone, Copy)]
pub struct Committed {
    pub offset: u64,
    /// From the commit's metadata. An operator's reset has none.
    pub last: Option<Fingerprint>,
}

impl Floor {
    /// The last finished record, if it is known.
    pub fn last(&self) -> Option<Fingerprint> {
        self.fingerprints.last().copied().filter(|_| self.is_exact)
    }

    /// Where to read on. Only transactions' markers and aborted records lay between here and
    /// `offset`, and no fingerprint vouches for those.
    pub fn next(&self) -> u64 {
        self.last().map_or(self.offset, |last| last.offset + 1)
    }

    pub fn advance(&mut self, offset: u64, last: Option<Fingerprint>, partitions: usize) {
        self.offset = offset;
        if let Some(last) = last {
            let (shared, least, most) = FINGERPRINTS;
            let most = (shared / partitions.max(1)).clamp(least, most);
            fingerprints::push(&mut self.fingerprints, last, most);
            self.is_exact = true;
        }
    }

    /// Follows the group's offset, in a partition that has lost nothing from its end.
    fn follow(&mut self, committed: u64, kept: &Range<u64>) {
        if self.fingerprints.is_empty() {
            self.offset = if committed > kept.end { 0 } else { committed };
        } else if committed > self.offset {
            self.fingerprints.truncate(1);
            (self.offset, self.is_exact) = (committed, false);
        }
    }
}

/// Each partition's floor.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Floors(pub BTreeMap<u32, Floor>);

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    floor: Mark,
    /// The oldest fingerprint.
    landmarks: BTreeMap<u32, Fingerprint>,
    /// Offsets and hashes, up to the last finished record.
    #[serde(default)]
    finished: BTreeMap<u32, Vec<(u64, u64)>>,
}

impl Floors {
    const VERSION: u32 = 1;

    fn key(producer: &Producer, role: Role) -> String {
        format!("{OWN}floor:{}", producer.topics[role].name)
    }

    pub fn mark(&self) -> Mark {
        let floors = self.0.iter();
        Mark(floors.map(|(at, floor)| (*at, floor.offset)).collect())
    }

    pub async fn save(&self, producer: &Producer, role: Role) -> Result<()> {
        let mut saved = Saved {
            version: Self::VERSION,
            floor: self.mark(),
            landmarks: BTreeMap::new(),
            finished: BTreeMap::new(),
        };
        for (&partition, floor) in &self.0 {
            let oldest = floor.fingerprints.first();
            (saved.landmarks).extend(oldest.map(|oldest| (partition, *oldest)));
            if floor.last().is_some() {
                let pairs = floor.fingerprints.iter().map(|one| (one.offset, one.hash));
                saved.finished.insert(partition, pairs.collect());
            }
        }
        let json = serde_json::to_vec(&saved).map_err(BrokerError::unavailable)?;
        state::save(producer, &Self::key(producer, role), json.into()).await
    }

    async fn load(producer: &Producer, state: &State, role: Role) -> Result<Self> {
        let key = Self::key(producer, role);
        let Some(json) = state.values().await?.remove(&key) else {
            return Ok(Self::default());
        };
        let saved = serde_json::from_slice::<Saved>(&json).ok();
        let mut saved =
            (saved.filter(|saved| saved.version == Self::VERSION)).ok_or_else(|| {
                BrokerError::setup(
                    format!("the record {key} in the state topic has an unknown format"),
                    "Run the release of relay-bridge that wrote it, or a later one.",
                )
            })?;
        let floors = saved.floor.0.into_iter().map(|(partition, offset)| {
            let finished = saved.finished.remove(&partition);
            let is_exact = finished.is_some();
            let fingerprints = match finished {
                Some(pairs) => (pairs.into_iter())
                    .map(|(offset, hash)| Fingerprint { offset, hash })
                    .collect(),
                None => Vec::from_iter(saved.landmarks.remove(&partition)),
            };
            let floor = Floor {
                offset,
                fingerprints,
                is_exact,
            };
            (partition, floor)
        });
        Ok(Self(floors.collect()))
    }

    /// The later of the saved floor and the group's offsets, within `extent`, or else just past
    /// the newest finished record that a partition still has. Also returns how many offsets were
    /// deleted before they were finished.
    pub async fn resume(
        producer: &Producer,
        state: &State,
        role: Role,
        extent: &Extent,
        committed: &BTreeMap<u32, Committed>,
    ) -> Result<(Self, u64)> {
        let Self(mut floors) = Self::load(producer, state, role).await?;
        let is_first_start = floors.is_empty() && committed.is_empty();
        floors.retain(|partition, _| extent.contains_key(partition));
        for partition in extent.keys() {
            let floor = floors.entry(*partition).or_default();
            // The group is ahead of the state topic if that has lost its end.
            if let Some(group) = committed.get(partition)
                && group.last.is_some()
                && group.offset > floor.offset
            {
                floor.advance(group.offset, group.last, extent.len());
            }
        }

        let before = floors.clone();
        let lists = (floors.iter_mut()).map(|(at, floor)| (*at, &mut floor.fingerprints));
        fingerprints::drop_lost(producer, role, extent, lists.collect()).await?;

        let mut removed = 0;
        for (partition, floor) in &mut floors {
            let (kept, before) = (&extent[partition], &before[partition]);
            if floor.fingerprints == before.fingerprints {
                floor.follow(
                    committed.get(partition).map_or(0, |group| group.offset),
                    kept,
                );
                removed += kept.start.saturating_sub(floor.offset.max(before.offset));
            } else {
                floor.offset = floor.fingerprints.last().map_or(0, |last| last.offset + 1);
                tracing::warn!(
                    topic = producer.topics[role].name,
                    partition,
                    finished_until = before.offset,
                    resuming_at = floor.offset.max(kept.start),
                    "a partition has lost its newest records, or was recreated"
                );
            }
            floor.offset = floor.offset.clamp(kept.start, kept.end);
        }
        Ok((Self(floors), if is_first_start { 0 } else { removed }))
    }
}
