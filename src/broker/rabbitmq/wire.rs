//! Messages in AMQP's spelling.

use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use xxhash_rust::xxh3::xxh3_128;

use crate::broker::{BrokerError, Message, ReplyTo, Result, Stored};

const CLOUD_EVENTS: &str = "cloudEvents_";
/// Carries an id that `message_id` cannot, which then holds its hash.
const WHOLE_ID: &str = "relay-bridge-message-id";
/// What a quorum queue adds on redelivery.
const SERVER_HEADERS: [&str; 2] = ["x-delivery-count", "x-acquired-count"];
const PERSISTENT: u8 = 2;
/// A header's type and two lengths.
const PER_HEADER: usize = 6;
/// The other properties at their longest, and the frame around them.
const FIXED_PROPERTIES: usize = 640;

/// What the server takes without closing the channel or the connection.
#[derive(Clone, Copy)]
pub struct Limits {
    pub message: usize,
    /// All properties travel in one frame.
    pub frame: usize,
}

/// `None` for text that is too long for a name or holds a NUL.
pub fn short(text: impl Into<String>) -> Option<ShortString> {
    let text = ShortString::try_new(text).ok()?;
    (!text.as_str().contains('\0')).then_some(text)
}

pub fn properties(message: &Message, limits: Limits) -> Result<BasicProperties> {
    let mut headers = Headers::default();
    for (name, value) in message.attributes.iter().flat_map(|all| all.pairs()) {
        headers.add([CLOUD_EVENTS, name].concat(), value)?;
    }
    for (name, value) in &message.headers {
        headers.add(name.to_string(), value)?;
    }
    let mut properties = BasicProperties::default()
        .with_content_type("application/json".into())
        .with_delivery_mode(PERSISTENT);
    if let Some(id) = &message.id {
        properties = properties.with_message_id(match short(id) {
            Some(id) => id,
            None => {
                headers.add(WHOLE_ID.to_owned(), id)?;
                format!("{:032x}", xxh3_128(id.as_bytes())).into()
            }
        });
    }
    within("headers", headers.size + FIXED_PROPERTIES, limits.frame)?;
    within("message", headers.size + message.body.len(), limits.message)?;
    Ok(properties.with_headers(headers.table))
}

fn within(what: &str, size: usize, limit: usize) -> Result<()> {
    if size <= limit {
        return Ok(());
    }
    Err(BrokerError::Refused(format!(
        "{size} bytes of {what} are more than RabbitMQ's limit of {limit}"
    )))
}

#[derive(Default)]
struct Headers {
    table: FieldTable,
    size: usize,
}

impl Headers {
    fn add(&mut self, name: String, value: &str) -> Result<()> {
        self.size += name.len() + value.len() + PER_HEADER;
        let refused = || BrokerError::Refused("a header's name is not legal in AMQP".into());
        let name = short(name).ok_or_else(refused)?;
        self.table.insert(name, AMQPValue::LongString(value.into()));
        Ok(())
    }
}

pub fn stored(delivery: Delivery) -> Stored {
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
        if let Some(name) = name.strip_prefix(CLOUD_EVENTS) {
            message.attributes.get_or_insert_default().set(name, value);
        } else if name == WHOLE_ID {
            message.id = Some(value);
        } else if !SERVER_HEADERS.contains(&name) {
            message.headers.push((name.to_lowercase().into(), value));
        }
    }
    let reply_to = given(properties.reply_to()).map(|address| ReplyTo {
        address,
        correlation_id: given(properties.correlation_id()),
    });
    Stored {
        message,
        reply_to,
        ..Stored::default()
    }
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
