//! Checks the connection, destinations and permissions, and which Relay the prefix serves.

use std::time::Duration;

use tokio::time::timeout;

use super::step::CheckStep;
use crate::bridge::state::State;
use crate::broker::{self, BrokerError, Session};
use crate::cli::connect;
use crate::config::{BrokerConfig, Purpose};
use crate::util::problem::Problem;

const INSPECT_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn steps(config: &BrokerConfig, origin: Option<&str>) -> Vec<CheckStep> {
    let connection = match broker::connect(config).await {
        Ok(connection) => connection,
        Err(error) => return vec![CheckStep::new("broker", Err(error.problem()))],
    };
    let timed_out = BrokerError::unavailable(format!("no answer in {INSPECT_TIMEOUT:?}"));
    let destinations = config.destinations.all();
    let inspected = timeout(INSPECT_TIMEOUT, connection.inspect(&destinations)).await;
    drop(connection);

    let connected =
        CheckStep::new("broker", Ok("connected".into())).detail(config.servers.join(", "));
    let mut steps = vec![connected];
    match inspected.unwrap_or(Err(timed_out)) {
        Ok(checks) => {
            steps.extend(checks.into_iter().map(|it| CheckStep::new(&it.subject, it.outcome)))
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
