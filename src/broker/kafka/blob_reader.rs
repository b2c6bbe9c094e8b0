//! Fetches single records of the backlog topic by offset, through one consumer.

use std::ops::Range;

use bytes::Bytes;
use rdkafka::message::Message as _;

use super::consumer::{AssignedConsumer, Fetched, ReadMode};
use super::metadata::MetadataClient;
use super::topic::Topic;
use super::wire::position;
use crate::broker::{BlobAddress, Offsets, Result};

/// Up to this many records ahead, reading on is quicker than a seek, which discards the prefetch.
const READ_ON_WITHIN: u64 = 16;

/// After an error or a cancelled call its position is unknown, so it must be dropped.
pub struct BlobReader {
    consumer: AssignedConsumer,
    /// The offsets that the partition held when it was last asked.
    held: Range<u64>,
    /// The offset after the last record that was read.
    next: Option<u64>,
}

impl BlobReader {
    pub async fn open(metadata: &MetadataClient, topic: &Topic) -> Result<Self> {
        let consumer = AssignedConsumer::open(metadata.context(), topic, ReadMode::Lookup).await?;
        Ok(Self { consumer, held: 0..0, next: None })
    }

    pub async fn get(
        &mut self,
        metadata: &MetadataClient,
        topic: &Topic,
        BlobAddress { id, offset }: &BlobAddress,
    ) -> Result<Option<Bytes>> {
        if !self.held.contains(offset) {
            self.held = metadata.offset_ranges(topic).await?.remove(&0).unwrap_or_default();
            if !self.held.contains(offset) {
                return Ok(None);
            }
        }
        let ahead = self.next.and_then(|next| offset.checked_sub(next));
        if ahead.is_none_or(|ahead| ahead > READ_ON_WITHIN) {
            self.consumer.assign(Offsets::single(*offset)).await?;
        }
        loop {
            // An end of the partition proves nothing: it may date from before the blob was stored.
            let Fetched::Record(record) = self.consumer.next().await? else { continue };
            let at = position(&record).offset;
            self.next = Some(at + 1);
            if at >= *offset {
                // A recreated or truncated topic uses offsets again.
                let is_wanted = at == *offset && record.key() == Some(id.as_bytes());
                return Ok(record.payload().filter(|_| is_wanted).map(Bytes::copy_from_slice));
            }
        }
    }
}
