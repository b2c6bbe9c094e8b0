//! The arguments of a queue that already exists, and which of them break a promise.
//!
//! AMQP cannot ask for them. But declaring a queue again changes nothing, and the refusal names
//! one argument that differs, so a few rounds find them all. Policies stay invisible.

use lapin::Channel;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde_json::{Value, json};

use super::failure::reason;
use super::link::Link;
use super::topology::{
    Arguments, DELIVERY_LIMIT, MESSAGE_TTL, QUEUE_TYPE, Queue, SINGLE_ACTIVE, name,
};
use crate::broker::{Destination, Result};
use crate::problem::Problem;

/// Flags of a declaration, which refusals name just like arguments.
pub const DURABLE: &str = "durable";
pub const AUTO_DELETE: &str = "auto_delete";
const MOST_DIFFERENCES: usize = 16;

pub async fn declare(
    channel: &Channel,
    queue: ShortString,
    arguments: &Arguments,
) -> lapin::Result<lapin::Queue> {
    let options = QueueDeclareOptions {
        durable: arguments.get(DURABLE).is_none_or(|flag| flag == true),
        auto_delete: arguments.get(AUTO_DELETE).is_some_and(|flag| flag == true),
        ..QueueDeclareOptions::default()
    };
    let table = table(arguments, &[DURABLE, AUTO_DELETE]);
    channel.queue_declare(queue, options, table).await
}

/// All of `arguments` but the `flags`.
pub fn table(arguments: &Arguments, flags: &[&str]) -> FieldTable {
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

/// `None` if the server does not tell, as to a user without the `configure` permission.
pub async fn discover(link: &Link, queue: &Queue) -> Result<Option<Arguments>> {
    let name = &name(&queue.name)?;
    let declare = |channel, found| async move { declare(&channel, name.clone(), &found).await };
    converge(link, queue.arguments(), declare).await
}

/// Corrects `arguments` by each refusal of `declare`, until the server accepts them.
pub async fn converge<T, Declared: Future<Output = lapin::Result<T>>>(
    link: &Link,
    mut arguments: Arguments,
    declare: impl Fn(Channel, Arguments) -> Declared,
) -> Result<Option<Arguments>> {
    for _ in 0..MOST_DIFFERENCES {
        let channel = link.connection.create_channel().await?;
        let error = match declare(channel, arguments.clone()).await {
            Ok(_) => return Ok(Some(arguments)),
            Err(error) if error.is_amqp_soft_error() => error,
            Err(error) => return Err(error.into()),
        };
        match reason(&error).and_then(|(_, text)| difference(text)) {
            Some((key, Some(value))) => arguments.insert(key.to_owned(), value),
            Some((key, None)) => arguments.remove(key),
            None => break,
        };
    }
    Ok(None)
}

/// The argument that a refusal names, and its value on the existing queue or exchange.
fn difference(refusal: &str) -> Option<(&str, Option<Value>)> {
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

pub fn broken_promises(queue: &Queue, found: &Arguments) -> Vec<Problem> {
    let wanted = queue.arguments();
    let has = |key: &str| found.contains_key(key);
    let is = |key: &str, value: Value| found.get(key) == Some(&value);
    let quorum = is(QUEUE_TYPE, json!("quorum"));
    let results = queue.destination == Some(Destination::Results);
    let rejects = found
        .get("x-overflow")
        .is_some_and(|way| way != "drop-head");
    let deliveries = found.get(DELIVERY_LIMIT).and_then(Value::as_i64);
    let faults = [
        (
            is(DURABLE, json!(false)) || is(AUTO_DELETE, json!(true)) || has("x-expires"),
            "is transient, auto-delete or has `x-expires`, so it can vanish with its messages",
        ),
        (
            !quorum && queue.read_by_bridge(),
            "is not a quorum queue, so the loss of one node takes it away",
        ),
        (
            has(MESSAGE_TTL) && !results,
            "has `x-message-ttl`, so waiting messages expire",
        ),
        (
            (has("x-max-length") || has("x-max-length-bytes")) && !rejects && !results,
            "has a length limit without `x-overflow = reject-publish`, so it drops its oldest messages",
        ),
        (
            quorum
                && queue.read_by_bridge()
                && deliveries.is_none_or(|n| (0..1_000_000).contains(&n)),
            "has no high `x-delivery-limit`, so unless a policy sets one, restarts of the bridge drop waiting messages",
        ),
        (
            wanted.contains_key(SINGLE_ACTIVE) && !is(SINGLE_ACTIVE, json!(true)),
            "lacks `x-single-active-consumer`, so two replicas can read it at once",
        ),
    ];
    let problem = |(_, fault)| {
        Problem::new(
            format!("Queue `{}` {fault}", queue.name),
            format!(
                "Drain it and declare it again, durable and with {}.",
                json!(wanted)
            ),
        )
    };
    faults
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(problem)
        .collect()
}
