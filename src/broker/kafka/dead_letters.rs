//! Counts, browses and removes the dead letters of a compacted topic.
//!
//! A tombstone removes a letter, so the topic has to be read to learn which are left.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use rdkafka::message::{BorrowedMessage, Message as _};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::metadata::MetadataClient;
use super::offset_lists::{OffsetRanges, ends};
use super::producer::KafkaProducer;
use super::range_scan::RangeScan;
use super::topic::Topic;
use super::wire::{KafkaRecord, decode, delivery_tag, position, tagged_position};
use crate::broker::{Browser, DeliveryTag, Detail, Offsets, Position, Result, Stored};

const TOMBSTONES_AT_ONCE: usize = 1000;

/// An uncompacted topic may hold a record without a key. Its tombstone names its offset instead.
fn tombstone_key(record: &BorrowedMessage<'_>) -> Vec<u8> {
    let by_offset = || format!("offset:{}", record.offset()).into_bytes();
    record.key().map_or_else(by_offset, Vec::from)
}

/// The positions of the letters that are left in one topic.
#[derive(Default)]
pub struct DeadLetterIndex {
    /// By the hash of partition and key.
    letters: HashMap<u128, Position>,
    read_until: Offsets,
}

impl DeadLetterIndex {
    pub fn count(&self) -> u64 {
        self.letters.len() as u64
    }

    /// Reads what is new. Cancel-safe: the next call goes on from where this one stopped.
    pub async fn refresh(&mut self, metadata: &MetadataClient, topic: &Topic) -> Result<()> {
        let ranges = metadata.offset_ranges(topic).await?;
        let was_truncated =
            ranges.iter().any(|(at, range)| range.end < self.read_until.offset(*at));
        if was_truncated {
            *self = Self::default();
        }
        let mut unread = ranges.clone();
        for (partition, range) in &mut unread {
            range.start = range.start.max(self.read_until.offset(*partition));
        }
        let mut scan = RangeScan::open(metadata.context(), topic, unread).await?;
        while let Some(record) = scan.next().await? {
            let at = position(&record);
            let key = xxh3_128_with_seed(&tombstone_key(&record), at.partition.into());
            match record.payload() {
                Some(_) => self.letters.insert(key, at),
                None => self.letters.remove(&key),
            };
            self.read_until.advance_past(at);
        }
        self.read_until = ends(&ranges);
        self.letters.retain(|_, at| {
            ranges.get(&at.partition).is_some_and(|range| range.contains(&at.offset))
        });
        Ok(())
    }

    /// Browses the letters that the last refresh found.
    pub async fn browse(
        &self,
        producer: &Arc<KafkaProducer>,
        topic: &Arc<Topic>,
    ) -> Result<Box<dyn Browser>> {
        let mut ranges = OffsetRanges::new();
        for at in self.letters.values() {
            let range = ranges.entry(at.partition).or_insert(at.offset..at.offset);
            *range = range.start.min(at.offset)..range.end.max(at.offset + 1);
        }
        Ok(Box::new(KafkaBrowser {
            scan: RangeScan::open(&producer.context, topic, ranges).await?,
            producer: producer.clone(),
            topic: topic.clone(),
            remaining: self.letters.values().copied().collect(),
            tombstone_keys: HashMap::new(),
        }))
    }
}

struct KafkaBrowser {
    producer: Arc<KafkaProducer>,
    topic: Arc<Topic>,
    scan: RangeScan,
    /// The letters that `next` has yet to return.
    remaining: HashSet<Position>,
    /// For the letters that it has returned.
    tombstone_keys: HashMap<Position, Vec<u8>>,
}

#[async_trait]
impl Browser for KafkaBrowser {
    async fn next(&mut self) -> Result<Option<(DeliveryTag, Stored)>> {
        while let Some(record) = self.scan.next().await? {
            let at = position(&record);
            if self.remaining.remove(&at) {
                self.tombstone_keys.insert(at, tombstone_key(&record));
                let letter = decode(&record, self.topic.kind, Detail::Whole);
                return Ok(Some((delivery_tag(at), letter)));
            }
        }
        Ok(None)
    }

    async fn remove(&mut self, tags: &[DeliveryTag]) -> Result<()> {
        for tags in tags.chunks(TOMBSTONES_AT_ONCE) {
            let writes = tags.iter().filter_map(|tag| {
                let at = tagged_position(*tag);
                let tombstone = KafkaRecord {
                    partition: at.partition,
                    key: Some(self.tombstone_keys.remove(&at)?.into()),
                    value: None,
                    headers: None,
                };
                Some(self.producer.send(&self.topic, tombstone, None))
            });
            try_join_all(writes).await?;
        }
        Ok(())
    }
}
