//! Creates, checks and keeps watch over the exchanges, queues and bindings.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::options::{QueueBindOptions, QueueDeclareOptions};
use lapin::types::{FieldTable, ShortString};
use tokio::time::sleep;

use super::exchange::{self, Settings};
use super::failure::{NOT_FOUND, PROVISION, has_code};
use super::session::Session;
use super::settings;
use super::topology::{Arguments, Queue, SINGLE_ACTIVE, Topology, name};
use crate::broker::{BrokerError, Result};
use crate::problem::Problem;

const PATROL_EVERY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Findings {
    pub problems: Vec<Problem>,
    /// The queues known to serve several consumers at once.
    pub shared: HashSet<String>,
    /// Those of the commands' exchange, if they can be known.
    pub commands: Option<Settings>,
}

pub async fn provision(session: &Session, topology: &Topology) -> Result<Findings> {
    let (exchanges, queues) = (topology.exchanges.iter(), topology.queues.iter());
    let exchanges =
        try_join_all(exchanges.map(|exchange| provide_exchange(session, exchange))).await?;
    let found = try_join_all(queues.map(|queue| provide_queue(session, queue))).await?;

    let mut findings = Findings::default();
    for (name, settings) in topology.exchanges.iter().zip(exchanges) {
        let Some(settings) = settings else { continue };
        if settings.is_direct() {
            let patterns = topology.bindings(name).cloned().collect();
            (session.direct_exchanges.lock()).insert(name.clone(), patterns);
        }
        if *name == session.config.names.outbound {
            if !session.config.needs_command_route {
                continue;
            }
            if settings.is_direct() && session.config.create {
                exchange::bind_usual_keys(session).await?;
            }
            findings.commands = Some(settings.clone());
        }
        (findings.problems).extend(settings.judge(session, topology, name)?);
    }
    if session.config.needs_command_route && (findings.commands.is_none() || !session.config.create)
    {
        exchange::probe_commands(session).await?;
    }
    for (queue, arguments) in topology.queues.iter().zip(found) {
        let Some(arguments) = arguments else { continue };
        let problems = settings::broken_promises(queue, &arguments);
        if arguments.get(SINGLE_ACTIVE).is_none_or(|on| on != true) {
            if let (None, Some(problem)) = (queue.destination, problems.last()) {
                // The lease rests on it.
                return Err(BrokerError::Setup(problem.clone()));
            }
            findings.shared.insert(queue.name.clone());
        }
        findings.problems.extend(problems);
    }
    Ok(findings)
}

/// Returns the exchange's settings, if they can be known.
async fn provide_exchange(session: &Session, exchange: &str) -> Result<Option<Settings>> {
    if exchange_exists(session, exchange).await? {
        return Settings::discover(session, exchange).await;
    }
    may_create(session, "Exchange", exchange)?;
    let channel = session.consuming.connection.create_channel().await?;
    let settings = Settings::default();
    settings.declare(&channel, exchange, false).await?;
    Ok(Some(settings))
}

/// Returns the queue's arguments, if they can be known.
async fn provide_queue(session: &Session, queue: &Queue) -> Result<Option<Arguments>> {
    let channel = session.consuming.connection.create_channel().await?;
    let arguments = if find_queue(session, &queue.name).await?.is_some() {
        settings::discover(&session.consuming, queue).await?
    } else {
        may_create(session, "Queue", &queue.name)?;
        settings::declare(&channel, name(&queue.name)?, &queue.arguments()).await?;
        Some(queue.arguments())
    };
    if session.config.create {
        bind(&channel, queue).await?;
    }
    Ok(arguments)
}

pub fn may_create(session: &Session, kind: &str, name: &str) -> Result<()> {
    if session.config.create {
        return Ok(());
    }
    let vhost = &session.config.path;
    let cause = format!("{kind} `{name}` does not exist in virtual host `{vhost}`");
    Err(BrokerError::setup(cause, PROVISION))
}

pub async fn exchange_exists(session: &Session, exchange: &str) -> Result<bool> {
    name(exchange)?;
    let channel = session.consuming.connection.create_channel().await?;
    Ok(found(look_at_exchange(&channel, exchange).await)?.is_some())
}

pub async fn find_queue(session: &Session, queue: &str) -> Result<Option<lapin::Queue>> {
    name(queue)?;
    let channel = session.consuming.connection.create_channel().await?;
    found(look_at(&channel, queue).await)
}

fn found<T>(outcome: lapin::Result<T>) -> Result<Option<T>> {
    match outcome {
        Ok(thing) => Ok(Some(thing)),
        Err(error) if has_code(&error, NOT_FOUND) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Counts a queue's ready messages and its consumers. A missing queue closes the channel.
pub async fn look_at(channel: &Channel, queue: &str) -> lapin::Result<lapin::Queue> {
    let options = QueueDeclareOptions {
        passive: true,
        ..QueueDeclareOptions::default()
    };
    let queue = ShortString::truncated(queue);
    channel
        .queue_declare(queue, options, FieldTable::default())
        .await
}

async fn look_at_exchange(channel: &Channel, exchange: &str) -> lapin::Result<()> {
    Settings::default().declare(channel, exchange, true).await
}

pub async fn bind(channel: &Channel, queue: &Queue) -> Result<()> {
    for pattern in &queue.bindings {
        let (to, from, pattern) = (name(&queue.name)?, name(&queue.exchange)?, name(pattern)?);
        let options = QueueBindOptions::default();
        channel
            .queue_bind(to, from, pattern, options, FieldTable::default())
            .await?;
    }
    Ok(())
}

/// The server tells nobody of a deletion, and returns a publish only if no queue at all takes it.
/// This notices one while the bridge is idle, or while another queue hides it.
pub async fn patrol(
    session: Arc<Session>,
    topology: Arc<Topology>,
    commands: Option<Settings>,
) -> Result<()> {
    let channel = session.consuming.connection.create_channel().await?;
    loop {
        sleep(PATROL_EVERY).await;
        for exchange in &topology.exchanges {
            look_at_exchange(&channel, exchange).await?;
        }
        // Fails if the exchange has been replaced by one of another type since the last round.
        if let Some(settings) = &commands {
            (settings.declare(&channel, &session.config.names.outbound, false)).await?;
        }
        for queue in &topology.queues {
            look_at(&channel, &queue.name).await?;
            if session.config.create {
                bind(&channel, queue).await?;
            }
        }
    }
}
