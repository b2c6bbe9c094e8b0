//! What `check` says about RabbitMQ. Nothing here consumes anything, or leaves anything behind.

use lapin::BasicProperties;
use lapin::options::{BasicConsumeOptions, BasicPublishOptions};
use lapin::types::{AMQPValue, FieldTable};

use super::client::AmqpClient;
use super::error::{PRECONDITION_FAILED, has_code};
use super::exchange::{ExchangeSettings, probe_command_route};
use super::provision::{exchange_exists, find_queue};
use super::queue_spec::QueueSpec;
use super::topology::Topology;
use super::wire::name;
use crate::broker::{BrokerError, Check, Result};

const TO_BE_CREATED: &str = "missing; the bridge will create it";

pub async fn inspect(client: &AmqpClient, topology: &Topology) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    for name in &topology.exchanges {
        let outcome = inspect_exchange(client, topology, name).await;
        checks.push(Check::of(format!("exchange {name}"), outcome)?);
    }
    for queue in &topology.queues {
        let outcome = inspect_queue(client, queue).await;
        checks.push(Check::of(format!("queue {}", queue.name), outcome)?);
    }
    Ok(checks)
}

async fn inspect_exchange(
    client: &AmqpClient,
    topology: &Topology,
    exchange: &str,
) -> Result<String> {
    if !exchange_exists(client, exchange).await? {
        return Ok(TO_BE_CREATED.to_owned());
    }
    let settings = ExchangeSettings::discover(client, exchange).await?;
    if let Some(settings) = &settings
        && let Some(problem) = settings.check(&client.config, topology, exchange)?
    {
        return Err(BrokerError::Setup(problem));
    }
    // The permission is checked at the publish, and the rollback discards the message.
    let channel = client.publishing.channel().await?;
    channel.tx_select().await?;
    let (options, properties) = (BasicPublishOptions::default(), BasicProperties::default());
    let publish = channel.basic_publish(name(exchange)?, "".into(), options, b"", properties);
    // Both are sent before either is awaited, so that the rollback hears the close reason.
    let (published, rolled_back) = tokio::join!(biased; publish, channel.tx_rollback());
    rolled_back.and(published)?;
    if !client.config.create && topology.takes_commands(exchange) {
        probe_command_route(client, exchange).await?;
    }
    let kind = settings.as_ref().map_or("exists", ExchangeSettings::kind);
    Ok(format!("{kind}, may publish"))
}

async fn inspect_queue(client: &AmqpClient, queue: &QueueSpec) -> Result<String> {
    let Some(found) = find_queue(client, &queue.name).await? else {
        return Ok(TO_BE_CREATED.to_owned());
    };
    if queue.read_by_bridge() {
        may_read(client, queue).await?;
    }
    let (ready, consumers) = (found.message_count(), found.consumer_count());
    let state = format!("{ready} ready, {consumers} consuming");
    let Some(arguments) = queue.discover_arguments(client).await? else {
        return Ok(format!("{state}; this user cannot see its arguments"));
    };
    let mut problems = queue.warnings(&arguments).into_iter();
    let Some(mut all) = problems.next() else {
        return Ok(state);
    };
    all.cause.extend(problems.map(|next| format!(". {}", next.cause)));
    Err(BrokerError::Setup(all))
}

/// Tries to consume with invalid arguments. The server checks the permission first, and starts no
/// consumer.
async fn may_read(client: &AmqpClient, queue: &QueueSpec) -> Result<()> {
    let channel = client.consuming.channel().await?;
    let mut invalid = FieldTable::default();
    invalid.insert("x-priority".into(), AMQPValue::LongString("none".into()));
    let options = BasicConsumeOptions::default();
    let consume = channel.basic_consume(name(&queue.name)?, "".into(), options, invalid);
    match consume.await {
        Err(error) if !has_code(&error, PRECONDITION_FAILED) => Err(error.into()),
        _ => Ok(()),
    }
}
