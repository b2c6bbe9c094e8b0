//! What `check` says about RabbitMQ. Nothing here consumes anything, or leaves anything behind.

use super::client::AmqpClient;
use super::exchange_check::{ExchangeSettings, probe_command_route};
use super::permissions::{may_publish, may_read};
use super::provision::{exchange_exists, find_queue};
use super::queue_spec::QueueSpec;
use super::topology::Topology;
use crate::broker::{BrokerError, Check, Result};
use crate::model::destination::DestinationKind;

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
    may_publish(client, exchange, "").await?;
    if !client.config.create && (topology.takes_commands(exchange) || topology.is_backlog(exchange))
    {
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
        may_read(client, &queue.name).await?;
    }
    let (ready, consumers) = (found.message_count(), found.consumer_count());
    let state = match queue.kind {
        // The server counts each blob that the leader holds as a consumer.
        Some(DestinationKind::Backlog) => format!("{ready} ready, {consumers} held"),
        _ => format!("{ready} ready, {consumers} consuming"),
    };
    let Some(arguments) = queue.discover_arguments(client).await? else {
        return Ok(format!("{state}; this user cannot see its arguments"));
    };
    queue.check_usable(&arguments)?;
    let mut problems = queue.warnings(&arguments).into_iter();
    let Some(mut all) = problems.next() else {
        return Ok(state);
    };
    all.cause.extend(problems.map(|next| format!(". {}", next.cause)));
    Err(BrokerError::Setup(all))
}
