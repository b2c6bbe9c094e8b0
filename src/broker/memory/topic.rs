//! One destination's messages, and how far its consumer has come, in memory.

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use xxhash_rust::xxh3::xxh3_64;

use super::flavor::Flavor;
use crate::broker::blobs::BlobAddress;
use crate::broker::consume::{Delivery, DeliveryTag};
use crate::broker::error::{BrokerError, Result};
use crate::broker::log::SeekPosition;
use crate::broker::offsets::{Offsets, Position};
use crate::broker::stored_message::Stored;
use crate::model::message::Message;
use crate::util::clock;

pub const SIZE_LIMIT: usize = 1 << 20;

pub struct MemoryTopic {
    /// Without a log: the last one that came with acknowledgements.
    pub marker: Mutex<Option<u64>>,
    flavor: Flavor,
    contents: Mutex<TopicContents>,
    changed: Notify,
}

#[derive(Default)]
struct TopicContents {
    /// In the order of arrival, and never removed. A [`DeliveryTag`] is an index into them.
    records: Vec<TopicRecord>,
    end: Offsets,
    committed: Offsets,
    /// The index of the first record that the current consumer has not been offered.
    cursor: usize,
    /// Delivered to the current consumer, and not acknowledged.
    in_flight: usize,
}

struct TopicRecord {
    message: Message,
    position: Position,
    time: Timestamp,
    delivered: bool,
    acknowledged: bool,
}

impl MemoryTopic {
    pub fn new(flavor: Flavor) -> Self {
        let end = Offsets((0..flavor.partitions()).map(|number| (number, 0)).collect());
        Self {
            marker: Mutex::default(),
            flavor,
            contents: Mutex::new(TopicContents { end, ..TopicContents::default() }),
            changed: Notify::new(),
        }
    }

    /// Resolves at the first new message or acknowledgement after this call.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    pub fn partition_of(&self, message: &Message) -> u32 {
        let key = message.order_key.as_deref().unwrap_or_default();
        xxh3_64(key.as_bytes()) as u32 % self.flavor.partitions()
    }

    pub fn check_size(message: &Message) -> Result<()> {
        let size = size_with_headers(message);
        if size > SIZE_LIMIT {
            let reason = format!("it has {size} bytes, and the limit is {SIZE_LIMIT}");
            return Err(BrokerError::Refused(reason));
        }
        Ok(())
    }

    /// Returns the offset, which is zero without a log.
    pub fn append(&self, mut message: Message) -> u64 {
        let mut contents = self.contents.lock();
        let partition = self.partition_of(&message);
        let offset = contents.end.offset(partition);
        let position = Position { partition, offset };
        message.order_key = None;
        contents.end.advance_past(position);
        contents.records.push(TopicRecord {
            message,
            position,
            time: clock::now(),
            delivered: false,
            acknowledged: false,
        });
        self.changed.notify_waiters();
        self.visible_offset(position)
    }

    fn visible_offset(&self, position: Position) -> u64 {
        if self.flavor.has_log() { position.offset } else { 0 }
    }

    /// The body of the unacknowledged record at `address`.
    pub fn find_blob(&self, address: &BlobAddress) -> Option<(DeliveryTag, Bytes)> {
        let contents = self.contents.lock();
        let (tag, record) = (0..).map(DeliveryTag).zip(&contents.records).find(|(_, record)| {
            !record.acknowledged
                && self.visible_offset(record.position) == address.offset
                && record.message.id.as_ref() == Some(&address.id)
        })?;
        Some((tag, record.message.body.clone()))
    }

    /// How many messages have ever been appended.
    pub fn appended(&self) -> usize {
        self.contents.lock().records.len()
    }

    /// Every message but the first `skip`, in the order of arrival.
    pub fn messages(&self, skip: usize) -> Vec<Stored> {
        let contents = self.contents.lock();
        let records = contents.records.iter().skip(skip);
        records.map(|record| self.stored(record)).collect()
    }

    pub fn unacknowledged(&self) -> Vec<(DeliveryTag, Stored)> {
        let contents = self.contents.lock();
        let records = (0..).map(DeliveryTag).zip(&contents.records);
        records
            .filter(|(_, record)| !record.acknowledged)
            .map(|(tag, record)| (tag, self.stored(record)))
            .collect()
    }

    pub fn offsets(&self, position: SeekPosition) -> Offsets {
        self.contents.lock().first(|record| match position {
            SeekPosition::Start => true,
            SeekPosition::At(time) => record.time >= time,
            SeekPosition::End => false,
        })
    }

    /// Starts a new consumer, to which all that is unacknowledged will be delivered again.
    pub fn rewind(&self) {
        let contents = &mut *self.contents.lock();
        (contents.cursor, contents.in_flight) = (0, 0);
        if self.flavor == Flavor::PartitionedLog {
            for record in &mut contents.records {
                let Position { partition, offset } = record.position;
                record.acknowledged = offset < contents.committed.offset(partition);
            }
        }
    }

    /// The consumer's next messages, for as long as fewer than `window` are in flight.
    pub fn deliver(&self, window: usize) -> Vec<Delivery> {
        let contents = &mut *self.contents.lock();
        let mut deliveries = Vec::new();
        while contents.in_flight < window
            && let Some(record) = contents.records.get_mut(contents.cursor)
        {
            if !record.acknowledged {
                contents.in_flight += 1;
                deliveries.push(Delivery {
                    stored: self.stored(record),
                    tag: DeliveryTag(contents.cursor as u64),
                    redelivered: std::mem::replace(&mut record.delivered, true),
                });
            }
            contents.cursor += 1;
        }
        deliveries
    }

    pub fn acknowledge(&self, tag: DeliveryTag) {
        let contents = &mut *self.contents.lock();
        if let Some(record) = contents.records.get_mut(tag.0 as usize) {
            record.acknowledged = true;
            contents.in_flight = contents.in_flight.saturating_sub(1);
            self.changed.notify_waiters();
        }
    }

    /// Returns the committed offsets, which are empty without a log.
    pub fn commit(&self) -> Offsets {
        let mut contents = self.contents.lock();
        if self.flavor.has_log() {
            contents.committed = contents.first(|record| !record.acknowledged);
        }
        contents.committed.clone()
    }

    fn stored(&self, record: &TopicRecord) -> Stored {
        Stored {
            message: record.message.clone(),
            position: self.flavor.has_log().then_some(record.position),
            time: self.flavor.has_log().then_some(record.time),
            reply_to: None,
        }
    }
}

fn size_with_headers(message: &Message) -> usize {
    let attributes = message.attributes.iter().flat_map(|all| all.pairs());
    let attributes = attributes.map(|(name, value)| name.len() + value.len());
    let headers = message.headers.iter().map(|(name, value)| name.len() + value.len());
    let id = message.id.iter().map(String::len);
    message.body.len() + attributes.chain(headers).chain(id).sum::<usize>()
}

impl TopicContents {
    /// In each partition, the offset of the first record that matches, or else the end.
    fn first(&self, matches: impl Fn(&TopicRecord) -> bool) -> Offsets {
        let mut offsets = self.end.clone();
        for record in self.records.iter().rev().filter(|record| matches(record)) {
            offsets.0.insert(record.position.partition, record.position.offset);
        }
        offsets
    }
}
