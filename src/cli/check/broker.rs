//! The broker's connection, destinations and permissions, and whose prefix it is.

use std::time::Duration;

use tokio::time::timeout;

use super::step::Step;
use crate::broker::{self, BrokerError, Session};
use crate::cli::connect;
use crate::config::BrokerConfig;
use crate::problem::Problem;
use crate::state::State;

const INSPECT_WITHIN: Duration = Duration::from_secs(60);

pub async fn steps(config: &BrokerConfig, origin: Option<&str>) -> Vec<Step> {
    let broker = match broker::connect(config).await {
        Ok(broker) => broker,
        Err(error) => return vec![Step::new("broker", Err(error.problem()))],
    };
    let silence = BrokerError::unavailable(format!("no answer in {INSPECT_WITHIN:?}"));
    let inspected = timeout(INSPECT_WITHIN, broker.inspect()).await;
    broker.close().await;

    let connected = Step::new("broker", Ok("connected".into())).detail(config.servers.join(", "));
    let mut steps = vec![connected];
    match inspected.unwrap_or(Err(silence)) {
        Ok(checks) => steps.extend(
            checks
                .into_iter()
                .map(|it| Step::new(&it.subject, it.outcome)),
        ),
        Err(error) => steps.push(Step::new("destinations", Err(error.problem()))),
    }
    if let Some(origin) = origin {
        steps.push(match connect::open(config, connect::Purpose::Other).await {
            Ok(session) => {
                let step = prefix(&session, origin).await;
                session.broker().close().await;
                step.unwrap_or_else(|problem| Step::new("origin", Err(problem)))
            }
            // The steps above have named the cause, or found a prefix that is yet to be created.
            Err(_) => Step::skipped("origin", "not known until the destinations can be used"),
        });
    }
    steps
}

async fn prefix(session: &Session, origin: &str) -> Result<Step, Problem> {
    let state = State::load(session)
        .await
        .map_err(|error| error.problem())?;
    state.admit(origin)?;
    Ok(match session.broker().log() {
        _ if state.is_claimed() => Step::new("origin", Ok(format!("the prefix serves {origin}"))),
        Some(_) => Step::new("origin", Ok("the prefix serves no Relay yet".into())),
        None => Step::skipped("origin", "on this broker only the leader can read it"),
    })
}
