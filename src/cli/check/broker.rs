//! Checks the connection, destinations and permissions, and which Relay the prefix serves.

use std::time::Duration;

use tokio::time::timeout;

use super::step::CheckStep;
use crate::bridge::WITHOUT_BACKLOG;
use crate::bridge::state::State;
use crate::broker::{self, BrokerError, Check, Connection, Session};
use crate::cli::connect;
use crate::config::{BrokerConfig, Purpose};
use crate::model::destination::Destination;
use crate::util::problem::Problem;

const INSPECT_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn steps(config: &BrokerConfig, origin: Option<&str>) -> Vec<CheckStep> {
    let connection = match broker::connect(config).await {
        Ok(connection) => connection,
        Err(error) => return vec![CheckStep::new("broker", Err(error.problem()))],
    };
    let connected =
        CheckStep::new("broker", Ok("connected".into())).detail(config.servers.join(", "));
    let mut steps = vec![connected];
    match inspect(connection, &config.destinations.required()).await {
        Ok(checks) => {
            let of_backlog = backlog_steps(config, &checks).await;
            steps.extend(checks.into_iter().map(|it| CheckStep::new(&it.subject, it.outcome)));
            steps.extend(of_backlog);
        }
        Err(error) => steps.push(CheckStep::new("destinations", Err(error.problem()))),
    }
    if let Some(origin) = origin {
        steps.push(match connect::open(config, Purpose::OtherTool).await {
            Ok(session) => {
                let step = origin_step(&session, origin).await;
                session.close().await;
                step.unwrap_or_else(|problem| CheckStep::new("origin", Err(problem)))
            }
            // Either an earlier step reports the cause, or the destinations do not exist yet.
            Err(_) => CheckStep::skipped("origin", "not known until the destinations can be used"),
        });
    }
    steps
}

async fn inspect(
    connection: Box<dyn Connection>,
    destinations: &[Destination],
) -> broker::Result<Vec<Check>> {
    let timed_out = BrokerError::unavailable(format!("no answer in {INSPECT_TIMEOUT:?}"));
    timeout(INSPECT_TIMEOUT, connection.inspect(destinations)).await.unwrap_or(Err(timed_out))
}

/// What the backlog adds to `earlier`. Its problems are warnings, since `run` can do without it.
async fn backlog_steps(config: &BrokerConfig, earlier: &[Check]) -> Vec<CheckStep> {
    let backlog = std::slice::from_ref(&config.destinations.backlog);
    let inspected = async { inspect(broker::connect(config).await?, backlog).await };
    let checks = match inspected.await {
        Ok(checks) => checks,
        Err(BrokerError::Setup(problem)) => {
            vec![Check { subject: "backlog".into(), outcome: Err(problem) }]
        }
        Err(error) => return vec![CheckStep::new("backlog", Err(error.problem()))],
    };
    // Every inspection also covers the state and the user.
    let is_new = |check: &Check| {
        let mut same = earlier.iter().filter(|other| other.subject == check.subject);
        same.all(|other| other.outcome.is_ok() && check.outcome.is_err())
    };
    let step = |Check { subject, outcome }| match outcome {
        Ok(found) => CheckStep::new(&subject, Ok(found)),
        Err(problem) => CheckStep::warning(&subject, problem)
            .detail(format!("without a backlog, {WITHOUT_BACKLOG}")),
    };
    checks.into_iter().filter(is_new).map(step).collect()
}

async fn origin_step(session: &Session, origin: &str) -> Result<CheckStep, Problem> {
    let state = State::load(session).await.map_err(|error| error.problem())?;
    state.admit(origin)?;
    Ok(match session.has_log() {
        _ if state.is_claimed() => {
            CheckStep::new("origin", Ok(format!("the prefix serves {origin}")))
        }
        true => CheckStep::new("origin", Ok("the prefix serves no Relay yet".into())),
        false => CheckStep::skipped("origin", "on this broker only the leader can read it"),
    })
}
