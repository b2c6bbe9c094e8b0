//! Encodes and decodes messages, and checks that names are legal in AMQP.

use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::options::BasicPublishOptions;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use xxhash_rust::xxh3::xxh3_128;

use crate::broker::{BrokerError, ReplyTo, Result, Stored};
use crate::model::message::Message;

const CLOUD_EVENTS_PREFIX: &str = "cloudEvents_";
/// Carries an id that is not legal as a `message_id`. That property then holds the id's hash.
const FULL_ID_HEADER: &str = "relay-bridge-message-id";
/// What a quorum queue adds on redelivery.
const SERVER_HEADERS: [&str; 2] = ["x-delivery-count", "x-acquired-count"];
const PERSISTENT: u8 = 2;
/// Makes the server return a message that no queue takes.
pub const MANDATORY: BasicPublishOptions =
    BasicPublishOptions { mandatory: true, immediate: false };
/// The bytes of a header's type and its two lengths.
const HEADER_OVERHEAD: usize = 6;
/// The bytes of the other properties at their longest, and of the frame around them.
const FRAME_OVERHEAD: usize = 640;

/// What the server takes without closing the channel or the connection.
#[derive(Clone, Copy)]
pub struct SizeLimits {
    pub message: usize,
    /// All properties travel in one frame.
    pub frame: usize,
}

/// `None` for text that is too long for a name or holds a NUL.
pub fn short_string(text: impl Into<String>) -> Option<ShortString> {
    let text = ShortString::try_new(text).ok()?;
    (!text.as_str().contains('\0')).then_some(text)
}

/// A configured name or pattern, as AMQP takes it.
pub fn name(text: &str) -> Result<ShortString> {
    short_string(text).ok_or_else(|| {
        BrokerError::setup(
            format!("{text:?} is not a legal name in RabbitMQ"),
            "Keep names and bindings within 255 bytes: see `broker.prefix`, `broker.names` and `rabbitmq.queues`.",
        )
    })
}

pub fn properties(message: &Message, limits: SizeLimits) -> Result<BasicProperties> {
    let mut headers = HeaderTable::default();
    for (name, value) in message.attributes.iter().flat_map(|all| all.pairs()) {
        headers.add([CLOUD_EVENTS_PREFIX, name].concat(), value)?;
    }
    for (name, value) in &message.headers {
        headers.add(name.to_string(), value)?;
    }
    let mut properties = BasicProperties::default()
        .with_content_type("application/json".into())
        .with_delivery_mode(PERSISTENT);
    if let Some(id) = &message.id {
        properties = properties.with_message_id(match short_string(id) {
            Some(id) => id,
            None => {
                headers.add(FULL_ID_HEADER.to_owned(), id)?;
                format!("{:032x}", xxh3_128(id.as_bytes())).into()
            }
        });
    }
    check_size("headers", headers.size + FRAME_OVERHEAD, limits.frame)?;
    check_size("message", headers.size + message.body.len(), limits.message)?;
    Ok(properties.with_headers(headers.table))
}

fn check_size(what: &str, size: usize, limit: usize) -> Result<()> {
    if size <= limit {
        return Ok(());
    }
    Err(BrokerError::Refused(format!(
        "{size} bytes of {what} are more than RabbitMQ's limit of {limit}"
    )))
}

#[derive(Default)]
struct HeaderTable {
    table: FieldTable,
    size: usize,
}

impl HeaderTable {
    fn add(&mut self, name: String, value: &str) -> Result<()> {
        self.size += name.len() + value.len() + HEADER_OVERHEAD;
        let refused = || BrokerError::Refused("a header's name is not legal in AMQP".into());
        let name = short_string(name).ok_or_else(refused)?;
        self.table.insert(name, AMQPValue::LongString(value.into()));
        Ok(())
    }
}

pub fn decode(delivery: Delivery) -> Stored {
    let properties = &delivery.properties;
    let given = |text: &Option<ShortString>| {
        let text = text.as_ref().filter(|text| !text.as_str().is_empty());
        text.map(ShortString::to_string)
    };
    let mut message = Message {
        id: given(properties.message_id()),
        body: delivery.data.into(),
        ..Message::default()
    };
    for (name, value) in properties.headers().iter().flatten() {
        let (name, Some(value)) = (name.as_str(), text(value)) else {
            continue;
        };
        if let Some(name) = name.strip_prefix(CLOUD_EVENTS_PREFIX) {
            message.attributes.get_or_insert_default().set(name, value);
        } else if name == FULL_ID_HEADER {
            message.id = Some(value);
        } else if !SERVER_HEADERS.contains(&name) {
            message.headers.push((name.to_lowercase().into(), value));
        }
    }
    let reply_to = given(properties.reply_to())
        .map(|address| ReplyTo { address, correlation_id: given(properties.correlation_id()) });
    Stored { message, reply_to, ..Stored::default() }
}

fn text(value: &AMQPValue) -> Option<String> {
    Some(match value {
        AMQPValue::LongString(text) => String::from_utf8_lossy(text.as_bytes()).into_owned(),
        AMQPValue::ByteArray(bytes) => String::from_utf8_lossy(bytes.as_slice()).into_owned(),
        AMQPValue::Boolean(flag) => flag.to_string(),
        AMQPValue::ShortShortInt(number) => number.to_string(),
        AMQPValue::ShortInt(number) => number.to_string(),
        AMQPValue::LongInt(number) => number.to_string(),
        AMQPValue::LongLongInt(number) => number.to_string(),
        _ => return None,
    })
}
