//! Where consuming resumes.
//!
//! Kafka forgets a group's offsets after a week without commits, and the commands are still there.
//! So the floor is also saved in the state topic. That copy would outlive the topic itself, and
//! skip the first commands of a new one: it holds only while its landmark, an early record, does.

use std::collections::BTreeMap;

use rdkafka::message::{BorrowedMessage, Message as _};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::producer::{Extent, Producer};
use super::record::position;
use super::scan::Scan;
use super::state::{self, OWN, State};
use super::topics::Role;
use crate::broker::{BrokerError, Mark, Result};

/// A record by which to recognise a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Landmark {
    offset: u64,
    fingerprint: u64,
}

impl Landmark {
    pub fn of(record: &BorrowedMessage<'_>) -> Self {
        let time = record.timestamp().to_millis().unwrap_or(0).cast_unsigned();
        Self {
            offset: position(record).offset,
            fingerprint: xxh3_64_with_seed(record.payload().unwrap_or_default(), time),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedFloor {
    version: u32,
    pub floor: Mark,
    pub landmarks: BTreeMap<u32, Landmark>,
}

impl SavedFloor {
    const VERSION: u32 = 1;

    fn key(producer: &Producer, role: Role) -> String {
        format!("{OWN}floor:{}", producer.topics[role].name)
    }

    pub async fn save(&self, producer: &Producer, role: Role) -> Result<()> {
        let json = serde_json::to_vec(self).map_err(BrokerError::unavailable)?;
        state::save(producer, &Self::key(producer, role), json.into()).await
    }

    async fn load(producer: &Producer, state: &State, role: Role) -> Result<Self> {
        let key = Self::key(producer, role);
        let Some(json) = state.values().await?.remove(&key) else {
            return Ok(Self {
                version: Self::VERSION,
                floor: Mark::default(),
                landmarks: BTreeMap::new(),
            });
        };
        let saved = serde_json::from_slice::<Self>(&json).ok();
        saved
            .filter(|saved| saved.version == Self::VERSION)
            .ok_or_else(|| {
                BrokerError::setup(
                    format!("the record {key} in the state topic has an unknown format"),
                    "Run the release of relay-bridge that wrote it, or a later one.",
                )
            })
    }

    /// The later of the saved floor and the group's offsets, within `extent`. A partition that has
    /// been recreated starts over.
    pub async fn resume(
        producer: &Producer,
        state: &State,
        role: Role,
        extent: &Extent,
        committed: &Mark,
    ) -> Result<Self> {
        let mut saved = Self::load(producer, state, role).await?;
        let recreated = saved.recreated(producer, role, extent).await?;
        saved.landmarks.retain(|partition, _| {
            extent.contains_key(partition) && !recreated.contains(partition)
        });
        let starts = extent.iter().map(|(partition, kept)| {
            let committed = committed.offset(*partition);
            let offset = if saved.landmarks.contains_key(partition) {
                committed.max(saved.floor.offset(*partition))
            } else if recreated.contains(partition) || committed > kept.end {
                kept.start
            } else {
                committed
            };
            (*partition, offset.clamp(kept.start, kept.end))
        });
        saved.floor = Mark(starts.collect());
        Ok(saved)
    }

    async fn recreated(
        &self,
        producer: &Producer,
        role: Role,
        extent: &Extent,
    ) -> Result<Vec<u32>> {
        let (mut recreated, mut to_compare) = (Vec::new(), Extent::new());
        for (partition, kept) in extent {
            match self
                .landmarks
                .get(partition)
                .map(|landmark| landmark.offset)
            {
                Some(offset) if offset >= kept.end => recreated.push(*partition),
                Some(offset) if offset >= kept.start => {
                    to_compare.insert(*partition, offset..offset + 1);
                }
                // Only an old partition has had its first records deleted.
                _ => {}
            }
        }
        let mut scan = Scan::open(producer, role, to_compare).await?;
        while let Some(record) = scan.next().await? {
            let partition = position(&record).partition;
            if self.landmarks.get(&partition) != Some(&Landmark::of(&record)) {
                recreated.push(partition);
            }
        }
        Ok(recreated)
    }
}
