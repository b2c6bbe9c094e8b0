//! Tests the user's permissions, without consuming or storing a message.

use lapin::BasicProperties;
use lapin::options::{BasicConsumeOptions, BasicPublishOptions};
use lapin::types::{AMQPValue, FieldTable};

use super::client::AmqpClient;
use super::error::{PRECONDITION_FAILED, has_code};
use super::wire::name;
use crate::broker::Result;

/// The permission is checked at the publish, and the rollback discards the message.
pub async fn may_publish(client: &AmqpClient, exchange: &str, key: &str) -> Result<()> {
    let channel = client.publishing.channel().await?;
    channel.tx_select().await?;
    let (options, properties) = (BasicPublishOptions::default(), BasicProperties::default());
    let publish = channel.basic_publish(name(exchange)?, name(key)?, options, b"", properties);
    // Both are sent before either is awaited, so that the rollback hears the close reason.
    let (published, rolled_back) = tokio::join!(biased; publish, channel.tx_rollback());
    rolled_back.and(published)?;
    Ok(())
}

/// Tries to consume with invalid arguments. The server checks the permission first, and starts no
/// consumer.
pub async fn may_read(client: &AmqpClient, queue: &str) -> Result<()> {
    let channel = client.consuming.channel().await?;
    let mut invalid = FieldTable::default();
    invalid.insert("x-priority".into(), AMQPValue::LongString("none".into()));
    let options = BasicConsumeOptions::default();
    let consume = channel.basic_consume(name(queue)?, "".into(), options, invalid);
    match consume.await {
        Err(error) if !has_code(&error, PRECONDITION_FAILED) => Err(error.into()),
        _ => Ok(()),
    }
}
