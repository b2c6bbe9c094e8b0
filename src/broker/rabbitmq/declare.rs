//! Declares queues and bindings, and discovers the arguments of what already exists.

use std::collections::BTreeMap;

use lapin::Channel;
use lapin::options::{QueueBindOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde_json::{Value, json};

use super::amqp_connection::AmqpConnection;
use super::error::close_reason;
use super::wire::name;
use crate::broker::Result;

/// The arguments and flags of a declaration, under the names that the server's refusals use.
pub type Arguments = BTreeMap<String, Value>;

pub const DURABLE: &str = "durable";
pub const AUTO_DELETE: &str = "auto_delete";
pub const QUEUE_TYPE: &str = "x-queue-type";
const MAX_DISCOVERY_ROUNDS: usize = 16;

/// Counts a queue's ready messages and its consumers. A missing queue closes the channel.
pub async fn queue_status(channel: &Channel, queue: &str) -> lapin::Result<lapin::Queue> {
    let options = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
    let (queue, arguments) = (ShortString::truncated(queue), FieldTable::default());
    channel.queue_declare(queue, options, arguments).await
}

/// Declares a queue that is deleted when its connection or its last consumer goes.
pub async fn temporary_queue(
    channel: &Channel,
    queue: ShortString,
    mut arguments: FieldTable,
) -> lapin::Result<lapin::Queue> {
    let options = QueueDeclareOptions {
        exclusive: true,
        auto_delete: true,
        ..QueueDeclareOptions::default()
    };
    // The virtual host's default type may be one that cannot be exclusive.
    arguments.insert(QUEUE_TYPE.into(), AMQPValue::LongString("classic".into()));
    channel.queue_declare(queue, options, arguments).await
}

pub async fn bind(
    channel: &Channel,
    queue: &str,
    exchange: &str,
    patterns: &[String],
) -> Result<()> {
    for pattern in patterns {
        let (to, from, key) = (name(queue)?, name(exchange)?, name(pattern)?);
        let (options, arguments) = (QueueBindOptions::default(), FieldTable::default());
        channel.queue_bind(to, from, key, options, arguments).await?;
    }
    Ok(())
}

/// All of `arguments` but the `flags`.
pub fn field_table(arguments: &Arguments, flags: &[&str]) -> FieldTable {
    let mut table = FieldTable::default();
    for (key, value) in arguments {
        let value = match value {
            _ if flags.contains(&key.as_str()) => continue,
            Value::Bool(flag) => AMQPValue::Boolean(*flag),
            Value::String(text) => AMQPValue::LongString(text.as_str().into()),
            _ => AMQPValue::LongLongInt(value.as_i64().unwrap_or_default()),
        };
        table.insert(ShortString::truncated(key), value);
    }
    table
}

/// The arguments of an existing queue or exchange, starting from a guess. `None` if the server does
/// not tell, as to a user without the `configure` permission.
///
/// AMQP cannot ask for them. But declaring again changes nothing, and each refusal names one
/// argument that differs, so a few rounds find them all. Policies stay invisible.
pub async fn discover<T, Declared: Future<Output = lapin::Result<T>>>(
    connection: &AmqpConnection,
    mut arguments: Arguments,
    declare: impl Fn(Channel, Arguments) -> Declared,
) -> Result<Option<Arguments>> {
    for _ in 0..MAX_DISCOVERY_ROUNDS {
        let channel = connection.channel().await?;
        let error = match declare(channel, arguments.clone()).await {
            Ok(_) => return Ok(Some(arguments)),
            Err(error) if error.is_amqp_soft_error() => error,
            Err(error) => return Err(error.into()),
        };
        match close_reason(&error).and_then(|(_, text)| parse_difference(text)) {
            Some((key, Some(value))) => arguments.insert(key.to_owned(), value),
            Some((key, None)) => arguments.remove(key),
            None => break,
        };
    }
    Ok(None)
}

/// The argument that a refusal names, and its value on the existing queue or exchange.
fn parse_difference(refusal: &str) -> Option<(&str, Option<Value>)> {
    let (_, rest) = refusal.split_once("inequivalent arg '")?;
    let (key, rest) = rest.split_once('\'')?;
    let (_, current) = rest.rsplit_once("but current is ")?;
    if current == "none" {
        return Some((key, None));
    }
    let (value, _) = current.split_once('\'')?.1.split_once('\'')?;
    let value = serde_json::from_str(value).unwrap_or_else(|_| json!(value));
    Some((key, Some(value)))
}
