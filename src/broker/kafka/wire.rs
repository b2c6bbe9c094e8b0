//! Converts a [`Message`] to a Kafka record, and back.

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use jiff::Timestamp;
use rdkafka::message::{
    BorrowedHeaders, BorrowedMessage, Header, Headers, Message as _, OwnedHeaders,
};

use super::partitioner::partition;
use super::topic::{Topic, TopicKind};
use crate::broker::{BrokerError, DeliveryTag, Detail, Position, Result, Stored};
use crate::config::KafkaKey;
use crate::model::message::Message;

const ATTRIBUTE_PREFIX: &str = "ce_";
const CONTENT_TYPE: &str = "content-type";
/// Carries the id where neither the key nor `ce_id` does.
const ID_HEADER: &str = "relay-bridge-id";

/// The most bytes that the wire format adds to a batch of one record, and to each header.
const BATCH_FRAMING: usize = 61 + 36;
const HEADER_FRAMING: usize = 10;
/// A topic may compress on arrival, which makes incompressible data a little larger.
const RECOMPRESSION: usize = 512;

/// A delivery tag holds the offset in this many low bits, and the partition above them.
const OFFSET_BITS: u32 = 48;

/// The most bytes of key, headers and value that fit in a batch of `batch_limit` bytes.
pub fn size_limit(batch_limit: usize) -> usize {
    batch_limit.saturating_sub(BATCH_FRAMING + RECOMPRESSION)
}

pub struct KafkaRecord {
    pub partition: u32,
    pub key: Option<Bytes>,
    /// `None` is a tombstone.
    pub value: Option<Bytes>,
    pub headers: Option<OwnedHeaders>,
}

/// Refuses a message that is larger than `limit`, which comes from [`size_limit`].
pub fn encode(
    message: &Message,
    topic: &Topic,
    limit: usize,
    event_key: KafkaKey,
) -> Result<KafkaRecord> {
    let id = message.id.as_deref();
    let order_key = message.order_key.as_deref().or(id);
    let key = match (topic.kind, event_key) {
        (TopicKind::Events, KafkaKey::Conversation) => order_key,
        _ => id,
    };
    if topic.kind == TopicKind::DeadLetters && key.is_none() {
        return Err(BrokerError::Refused("a dead letter needs an id".into()));
    }

    let mut headers = HeaderWriter::new(message.headers.len() + 10);
    let mut name = String::with_capacity(16);
    for (attribute, value) in message.attributes.iter().flat_map(|all| all.pairs()) {
        name.clear();
        name.extend([ATTRIBUTE_PREFIX, attribute]);
        headers = headers.add(&name, value);
    }
    headers = headers.add(CONTENT_TYPE, "application/json");
    for (name, value) in &message.headers {
        headers = headers.add(name, value);
    }
    if let Some(id) = id.filter(|_| id != implied_id(topic.kind, message, key)) {
        headers = headers.add(ID_HEADER, id);
    }

    check_size(key.map_or(0, str::len) + headers.bytes + message.body.len(), topic, limit)?;
    Ok(KafkaRecord {
        partition: match topic.kind {
            // Dead letters are listed oldest first, which takes a single partition.
            TopicKind::DeadLetters => 0,
            _ => partition(order_key.unwrap_or_default().as_bytes(), topic.layout.partitions),
        },
        key: key.map(|key| Bytes::copy_from_slice(key.as_bytes())),
        value: Some(message.body.clone()),
        headers: Some(headers.headers),
    })
}

pub fn check_size(size: usize, topic: &Topic, limit: usize) -> Result<()> {
    if size > limit {
        return Err(BrokerError::Refused(format!(
            "{size} bytes with headers, and topic {} takes messages of {limit}",
            topic.name
        )));
    }
    Ok(())
}

/// The id that a record has without an [`ID_HEADER`].
fn implied_id<'a>(kind: TopicKind, message: &'a Message, key: Option<&'a str>) -> Option<&'a str> {
    match (kind, &message.attributes) {
        // Users key their commands by conversation, or by anything.
        (TopicKind::Commands, _) => None,
        (TopicKind::Events, Some(attributes)) => Some(&attributes.id),
        _ => key,
    }
}

struct HeaderWriter {
    headers: OwnedHeaders,
    bytes: usize,
}

impl HeaderWriter {
    fn new(capacity: usize) -> Self {
        Self { headers: OwnedHeaders::new_with_capacity(capacity), bytes: 0 }
    }

    fn add(self, key: &str, value: &str) -> Self {
        Self {
            bytes: self.bytes + HEADER_FRAMING + key.len() + value.len(),
            headers: self.headers.insert(Header { key, value: Some(value) }),
        }
    }
}

pub fn position(record: &BorrowedMessage<'_>) -> Position {
    Position {
        partition: record.partition().unsigned_abs(),
        offset: record.offset().unsigned_abs(),
    }
}

pub fn delivery_tag(position: Position) -> DeliveryTag {
    DeliveryTag((u64::from(position.partition) << OFFSET_BITS) | position.offset)
}

pub fn tagged_position(DeliveryTag(tag): DeliveryTag) -> Position {
    Position { partition: (tag >> OFFSET_BITS) as u32, offset: tag % (1 << OFFSET_BITS) }
}

pub fn decode(record: &BorrowedMessage<'_>, kind: TopicKind, detail: Detail) -> Stored {
    let mut message = Message::default();
    for (name, value) in record.headers().into_iter().flat_map(text_headers) {
        match name.strip_prefix(ATTRIBUTE_PREFIX) {
            Some("specversion") => {}
            Some(attribute) => {
                message.attributes.get_or_insert_default().set(attribute, value.into())
            }
            None if name == ID_HEADER => message.id = Some(value.into()),
            None if name.eq_ignore_ascii_case(CONTENT_TYPE) => {}
            None => message.headers.push((Cow::Owned(name.to_ascii_lowercase()), value.into())),
        }
    }
    if message.id.is_none() {
        let key = record.key().and_then(|key| str::from_utf8(key).ok());
        message.id = implied_id(kind, &message, key).map(Into::into);
    }
    if detail == Detail::Whole {
        // Copied, because a slice would keep the whole fetch response in memory.
        message.body = Bytes::copy_from_slice(record.payload().unwrap_or_default());
    }
    let time = record.timestamp().to_millis();
    Stored {
        message,
        position: Some(position(record)),
        time: time.and_then(|ms| Timestamp::from_millisecond(ms).ok()),
        reply_to: None,
    }
}

/// The headers whose name and value are text.
fn text_headers(headers: &BorrowedHeaders) -> impl Iterator<Item = (&str, &str)> {
    (0..headers.count()).filter_map(|index| {
        // rdkafka panics on a name that is not UTF-8, and has no other way to read one.
        let header = catch_unwind(AssertUnwindSafe(|| headers.try_get(index))).ok()??;
        Some((header.key, str::from_utf8(header.value?).ok()?))
    })
}
