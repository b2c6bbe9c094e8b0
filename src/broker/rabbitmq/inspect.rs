//! What `check` says about RabbitMQ. Nothing here consumes anything, or leaves anything behind.

use lapin::BasicProperties;
use lapin::options::{BasicConsumeOptions, BasicPublishOptions};
use lapin::types::{AMQPValue, FieldTable};

use super::exchange::{Settings, probe_commands};
use super::failure::{PRECONDITION_FAILED, has_code};
use super::provision::{exchange_exists, find_queue, may_create};
use super::session::Session;
use super::settings;
use super::topology::{Queue, Topology, name};
use crate::broker::{BrokerError, Check, Result};

const TO_BE_CREATED: &str = "missing; the bridge will create it";

pub async fn inspect(session: &Session, topology: &Topology) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    for name in &topology.exchanges {
        checks.push(check(
            format!("exchange {name}"),
            exchange(session, topology, name).await,
        )?);
    }
    for each in &topology.queues {
        checks.push(check(
            format!("queue {}", each.name),
            queue(session, each).await,
        )?);
    }
    Ok(checks)
}

fn check(subject: String, outcome: Result<String>) -> Result<Check> {
    let outcome = match outcome {
        Ok(found) => Ok(found),
        Err(BrokerError::Setup(problem)) => Err(problem),
        Err(outage) => return Err(outage),
    };
    Ok(Check { subject, outcome })
}

async fn exchange(session: &Session, topology: &Topology, exchange: &str) -> Result<String> {
    if !exchange_exists(session, exchange).await? {
        may_create(session, "Exchange", exchange)?;
        return Ok(TO_BE_CREATED.to_owned());
    }
    let settings = Settings::discover(session, exchange).await?;
    if let Some(settings) = &settings
        && let Some(problem) = settings.judge(session, topology, exchange)?
    {
        return Err(BrokerError::Setup(problem));
    }
    // The permission is checked at the publish, and the rollback discards the message.
    let channel = session.publishing.connection.create_channel().await?;
    channel.tx_select().await?;
    let (options, properties) = (BasicPublishOptions::default(), BasicProperties::default());
    let publish = channel.basic_publish(name(exchange)?, "".into(), options, b"", properties);
    // Both are sent before either is awaited, so that the rollback hears the close reason.
    let (published, rolled_back) = tokio::join!(biased; publish, channel.tx_rollback());
    rolled_back.and(published)?;
    if !session.config.create && exchange == session.config.names.outbound {
        probe_commands(session).await?;
    }
    let kind = settings.as_ref().map_or("exists", Settings::kind);
    Ok(format!("{kind}, may publish"))
}

async fn queue(session: &Session, queue: &Queue) -> Result<String> {
    let Some(found) = find_queue(session, &queue.name).await? else {
        may_create(session, "Queue", &queue.name)?;
        return Ok(TO_BE_CREATED.to_owned());
    };
    if queue.read_by_bridge() {
        may_read(session, queue).await?;
    }
    let (ready, consumers) = (found.message_count(), found.consumer_count());
    let state = format!("{ready} ready, {consumers} consuming");
    let Some(arguments) = settings::discover(&session.consuming, queue).await? else {
        return Ok(format!("{state}; this user cannot see its arguments"));
    };
    let mut problems = settings::broken_promises(queue, &arguments).into_iter();
    let Some(mut all) = problems.next() else {
        return Ok(state);
    };
    all.cause
        .extend(problems.map(|next| format!(". {}", next.cause)));
    Err(BrokerError::Setup(all))
}

/// The server checks the permission before the arguments, and these can start no consumer.
async fn may_read(session: &Session, queue: &Queue) -> Result<()> {
    let channel = session.consuming.connection.create_channel().await?;
    let mut invalid = FieldTable::default();
    invalid.insert("x-priority".into(), AMQPValue::LongString("none".into()));
    let options = BasicConsumeOptions::default();
    match channel
        .basic_consume(name(&queue.name)?, "".into(), options, invalid)
        .await
    {
        Err(error) if !has_code(&error, PRECONDITION_FAILED) => Err(error.into()),
        _ => Ok(()),
    }
}
