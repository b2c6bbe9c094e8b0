//! Creates the missing exchanges, queues and bindings, and keeps checking that they exist.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::client::AmqpClient;
use super::declare::{Arguments, bind, queue_status};
use super::error::{CREATE_MISSING, if_found};
use super::exchange_check::{self, ExchangeSettings};
use super::permissions::{may_publish, may_read};
use super::queue_spec::QueueSpec;
use super::topology::Topology;
use super::wire::name;
use crate::broker::{BrokerError, Result};
use crate::config::Purpose;
use crate::util::problem::Problem;

const MONITOR_INTERVAL: Duration = Duration::from_secs(3);

/// What provisioning has learnt about the exchanges and queues.
#[derive(Default)]
pub struct FoundTopology {
    pub warnings: Vec<Problem>,
    /// The queues known to serve several consumers at once.
    pub shared_queues: HashSet<String>,
    /// The exchanges of type `direct`, each with the patterns of its bindings.
    pub direct_exchanges: HashMap<String, Vec<String>>,
    /// The settings of the exchanges for commands, where the server tells them.
    pub command_exchanges: HashMap<String, ExchangeSettings>,
}

pub async fn provision(client: &AmqpClient, topology: &Topology) -> Result<FoundTopology> {
    let (exchanges, queues) = (topology.exchanges.iter(), topology.queues.iter());
    let exchanges = try_join_all(exchanges.map(|name| provide_exchange(client, name))).await?;
    let queues = try_join_all(queues.map(|queue| provide_queue(client, queue))).await?;

    let (config, mut found) = (&client.config, FoundTopology::default());
    for (name, settings) in topology.exchanges.iter().zip(exchanges) {
        let takes_commands = topology.takes_commands(name);
        let is_direct = settings.as_ref().is_some_and(ExchangeSettings::is_direct);
        if is_direct {
            let patterns = topology.patterns(name).cloned().collect();
            found.direct_exchanges.insert(name.clone(), patterns);
        }
        if takes_commands && config.purpose == Purpose::OtherTool {
            continue;
        }
        if let Some(settings) = &settings {
            if takes_commands {
                if is_direct && config.create {
                    exchange_check::bind_usual_keys(client, name).await?;
                }
                found.command_exchanges.insert(name.clone(), settings.clone());
            }
            found.warnings.extend(settings.check(config, topology, name)?);
        }
        if takes_commands && (settings.is_none() || !config.create) {
            exchange_check::probe_command_route(client, name).await?;
        }
    }
    for (queue, arguments) in topology.queues.iter().zip(queues) {
        if topology.is_backlog(&queue.exchange) {
            check_backlog(client, queue).await?;
        }
        let Some(arguments) = arguments else { continue };
        queue.check_usable(&arguments)?;
        let warnings = queue.warnings(&arguments);
        if !QueueSpec::has_single_consumer(&arguments) {
            // The lease depends on the state queue having one. That warning comes last.
            if let (None, Some(warning)) = (queue.kind, warnings.last()) {
                return Err(BrokerError::Setup(warning.clone()));
            }
            found.shared_queues.insert(queue.name.clone());
        }
        found.warnings.extend(warnings);
    }
    Ok(found)
}

/// The bridge can run without a backlog, but only if it learns now that it cannot use this one.
async fn check_backlog(client: &AmqpClient, queue: &QueueSpec) -> Result<()> {
    may_read(client, &queue.name).await?;
    may_publish(client, &queue.exchange, "").await?;
    if !client.config.create {
        exchange_check::probe_command_route(client, &queue.exchange).await?;
    }
    Ok(())
}

/// Returns the exchange's settings, if the server tells them.
async fn provide_exchange(client: &AmqpClient, exchange: &str) -> Result<Option<ExchangeSettings>> {
    if exchange_exists(client, exchange).await? {
        return ExchangeSettings::discover(client, exchange).await;
    }
    let (channel, settings) = (client.consuming.channel().await?, ExchangeSettings::default());
    settings.declare(&channel, exchange, false).await?;
    Ok(Some(settings))
}

/// Returns the queue's arguments, if the server tells them.
async fn provide_queue(client: &AmqpClient, queue: &QueueSpec) -> Result<Option<Arguments>> {
    let channel = client.consuming.channel().await?;
    let arguments = if find_queue(client, &queue.name).await?.is_some() {
        queue.discover_arguments(client).await?
    } else {
        queue.declare(&channel, &queue.arguments()).await?;
        Some(queue.arguments())
    };
    if client.config.create {
        bind(&channel, &queue.name, &queue.exchange, &queue.patterns).await?;
    }
    Ok(arguments)
}

/// Fails if the exchange is missing and may not be created.
pub async fn exchange_exists(client: &AmqpClient, exchange: &str) -> Result<bool> {
    name(exchange)?;
    let (channel, any) = (client.consuming.channel().await?, ExchangeSettings::default());
    let found = if_found(any.declare(&channel, exchange, true).await)?;
    Ok(or_creatable(found, client, "Exchange", exchange)?.is_some())
}

/// Fails if the queue is missing and may not be created.
pub async fn find_queue(client: &AmqpClient, queue: &str) -> Result<Option<lapin::Queue>> {
    name(queue)?;
    let channel = client.consuming.channel().await?;
    let found = if_found(queue_status(&channel, queue).await)?;
    or_creatable(found, client, "Queue", queue)
}

fn or_creatable<T>(
    found: Option<T>,
    client: &AmqpClient,
    kind: &str,
    name: &str,
) -> Result<Option<T>> {
    if found.is_some() || client.config.create {
        return Ok(found);
    }
    let vhost = &client.config.path;
    let cause = format!("{kind} `{name}` does not exist in virtual host `{vhost}`");
    Err(BrokerError::missing(&client.config, cause, CREATE_MISSING))
}

/// Fails when an exchange or queue is gone, and restores bindings. The server announces no
/// deletion, and returns a publish only if no queue at all takes it, so one would go unnoticed
/// while the bridge is idle or while another queue takes the same messages.
pub async fn monitor_topology(
    client: Arc<AmqpClient>,
    topology: Arc<Topology>,
    command_exchanges: HashMap<String, ExchangeSettings>,
) -> Result<()> {
    let (channel, any) = (client.consuming.channel().await?, ExchangeSettings::default());
    loop {
        sleep(MONITOR_INTERVAL).await;
        for exchange in &topology.exchanges {
            any.declare(&channel, exchange, true).await?;
        }
        // Fails if an exchange has been replaced by one of another type since the last round.
        for (exchange, settings) in &command_exchanges {
            settings.declare(&channel, exchange, false).await?;
        }
        for queue in &topology.queues {
            queue_status(&channel, &queue.name).await?;
            if client.config.create {
                bind(&channel, &queue.name, &queue.exchange, &queue.patterns).await?;
            }
        }
    }
}
