//! Dead letters on a compacted topic: a tombstone removes one, so only reading tells which are left.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use rdkafka::message::{BorrowedMessage, Message as _};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::producer::{Extent, Producer};
use super::record::{Record, decode, position};
use super::scan::{Scan, ends};
use super::subscription::tag;
use super::topics::Role;
use crate::broker::{Browser, DeliveryTag, Detail, Mark, Position, Result, Stored};

const TOMBSTONES_AT_ONCE: usize = 1000;

/// The key that removes `record`. One without a key, on an uncompacted topic, goes by its offset.
fn key_of(record: &BorrowedMessage<'_>) -> Vec<u8> {
    let by_offset = || format!("offset:{}", record.offset()).into_bytes();
    record.key().map_or_else(by_offset, Vec::from)
}

/// Which letters are left. Each refresh reads only what is new, and may be cut short.
#[derive(Default)]
pub struct Census {
    /// By the hash of partition and key.
    letters: HashMap<u128, Position>,
    read: Mark,
}

impl Census {
    pub fn count(&self) -> u64 {
        self.letters.len() as u64
    }

    pub async fn refresh(&mut self, producer: &Producer) -> Result<()> {
        let extent = producer.extent(Role::DeadLetters).await?;
        if extent
            .iter()
            .any(|(partition, kept)| kept.end < self.read.offset(*partition))
        {
            *self = Self::default();
        }
        let mut unread = extent.clone();
        for (partition, offsets) in &mut unread {
            offsets.start = offsets.start.max(self.read.offset(*partition));
        }
        let mut scan = Scan::open(producer, Role::DeadLetters, unread).await?;
        while let Some(record) = scan.next().await? {
            let at = position(&record);
            let key = xxh3_128_with_seed(&key_of(&record), at.partition.into());
            match record.payload() {
                Some(_) => self.letters.insert(key, at),
                None => self.letters.remove(&key),
            };
            self.read.pass(at);
        }
        self.read = ends(&extent);
        let kept = |at: &Position| {
            extent
                .get(&at.partition)
                .is_some_and(|kept| kept.contains(&at.offset))
        };
        self.letters.retain(|_, at| kept(at));
        Ok(())
    }

    pub async fn browse(&mut self, producer: &Arc<Producer>) -> Result<Box<dyn Browser>> {
        self.refresh(producer).await?;
        let mut range = Extent::new();
        for at in self.letters.values() {
            let offsets = range.entry(at.partition).or_insert(at.offset..at.offset);
            *offsets = offsets.start.min(at.offset)..offsets.end.max(at.offset + 1);
        }
        Ok(Box::new(Letters {
            scan: Scan::open(producer, Role::DeadLetters, range).await?,
            producer: producer.clone(),
            unseen: self.letters.values().map(|at| tag(*at)).collect(),
            seen: HashMap::new(),
        }))
    }
}

struct Letters {
    producer: Arc<Producer>,
    scan: Scan,
    unseen: HashSet<DeliveryTag>,
    /// The partition and key of each letter returned.
    seen: HashMap<DeliveryTag, (u32, Vec<u8>)>,
}

#[async_trait]
impl Browser for Letters {
    async fn next(&mut self) -> Result<Option<(DeliveryTag, Stored)>> {
        while let Some(record) = self.scan.next().await? {
            let at = position(&record);
            if self.unseen.remove(&tag(at)) {
                self.seen.insert(tag(at), (at.partition, key_of(&record)));
                return Ok(Some((
                    tag(at),
                    decode(&record, Role::DeadLetters, Detail::Whole),
                )));
            }
        }
        Ok(None)
    }

    async fn remove(&mut self, tags: &[DeliveryTag]) -> Result<()> {
        for tags in tags.chunks(TOMBSTONES_AT_ONCE) {
            let letters = tags.iter().filter_map(|tag| self.seen.remove(tag));
            let tombstones = letters.map(|(partition, key)| {
                let tombstone = Record {
                    partition,
                    key: Some(key.into()),
                    value: None,
                    headers: None,
                };
                self.producer.send(Role::DeadLetters, tombstone)
            });
            try_join_all(tombstones).await?;
        }
        Ok(())
    }
}
