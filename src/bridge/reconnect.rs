//! Recovery from every broker failure: close the session, open a new one, compete again.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::leader_election;
use super::replica::{Replica, SessionError};
use super::state::{State, origin_of};
use super::webhook_router::WebhookTarget;
use crate::broker::{BrokerError, Connector, Result, Session, with_deadline};
use crate::model::destination::{Destination, DestinationKind, Destinations};
use crate::telemetry::health::{Condition, Role};
use crate::telemetry::metrics::Metrics;
use crate::util::backoff::Backoff;
use crate::util::problem::Problem;

/// What a bridge loses if it has no backlog.
pub const WITHOUT_BACKLOG: &str =
    "a full `outbound.window` delays every conversation, and `cancel` fails";

const COUNT_DEAD_LETTERS_EVERY: Duration = Duration::from_secs(5);
/// A session that lasts this long counts as a success.
const STEADY_AFTER: Duration = Duration::from_secs(5);

/// Returns `Ok` once the bridge is stopped, and an error if it cannot start at all.
pub async fn run(replica: &Replica) -> std::result::Result<(), Problem> {
    let mut quickly = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
    let mut slowly = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));
    let (mut has_worked, mut was_blocked) = (false, false);
    loop {
        let started = Instant::now();
        let error = match one_session(replica, was_blocked, &mut has_worked).await {
            Ok(()) => return Ok(()),
            Err(SessionError::WrongPrefix(problem)) => return Err(problem),
            Err(SessionError::Broker(BrokerError::Setup(problem))) if !has_worked => {
                return Err(problem);
            }
            Err(SessionError::Broker(error)) => error,
        };
        if started.elapsed() > STEADY_AFTER {
            quickly.reset();
        }
        was_blocked = !matches!(error, BrokerError::Unavailable(_));
        let (condition, wait) = if was_blocked {
            (Condition::Blocked(error.problem()), slowly.next_wait())
        } else {
            (Condition::Retrying(error.problem()), quickly.next_wait())
        };
        replica.health.set_broker(condition);
        if replica.stop.run_until_cancelled(sleep(wait)).await.is_none() {
            return Ok(());
        }
    }
}

async fn one_session(
    replica: &Replica,
    was_blocked: bool,
    has_worked: &mut bool,
) -> std::result::Result<(), SessionError> {
    let open = open_session(&*replica.connector, &replica.config.broker.destinations);
    let Some(opened) = replica.stop.run_until_cancelled(open).await else {
        return Ok(());
    };
    let (session, warnings) = opened?;
    replica.health.set_warnings(warnings);
    if let Some(removals) = session.consumer().removals() {
        let metrics = replica.metrics.clone();
        removals.listen(move |destination, count| report_removed(&metrics, destination, count));
    }
    let work = async {
        let standby = become_standby(replica, &session);
        let Some(()) = replica.stop.run_until_cancelled(standby).await.transpose()? else {
            return Ok(());
        };
        *has_worked = true;
        tokio::select! {
            biased;
            ended = report_health(replica, &session, was_blocked) => ended?,
            ended = leader_election::run(replica, &session) => ended?,
        }
        // Webhooks in flight still need the session.
        replica.webhook_server.wait().await;
        Ok(())
    };
    let outcome = tokio::select! {
        biased;
        outcome = work => outcome,
        cause = session.failed() => Err(cause.into()),
    };

    // The first failure is the cause; the one that surfaced may only follow from it.
    let outcome = match (outcome, session.check()) {
        (Err(SessionError::Broker(_)), Err(cause)) => Err(cause.into()),
        (outcome, _) => outcome,
    };
    session.fail(BrokerError::unavailable("the session is closed"));
    replica.webhook_router.set_target(None);
    if let Err(SessionError::Broker(error @ BrokerError::Unavailable(_))) = &outcome {
        replica.health.set_broker(Condition::Retrying(error.problem()));
    }
    replica.step_down();
    session.close().await;
    outcome
}

/// Goes without the backlog if that alone is missing or forbidden, and then warns of it.
async fn open_session(
    connector: &dyn Connector,
    destinations: &Destinations,
) -> Result<(Session, Vec<Problem>)> {
    let all = destinations.all();
    match Session::open(connector, &all).await {
        Err(BrokerError::Setup(_)) => {}
        outcome => return outcome,
    }
    let (session, mut warnings) = Session::open(connector, &destinations.required()).await?;
    // The first failure may have had another cause, which has been put right since.
    match Session::open(connector, &all).await {
        Err(BrokerError::Setup(Problem { cause, fix })) => {
            let backlog = &destinations.backlog;
            warnings.push(Problem::new(
                format!("the bridge runs without {backlog}, so {WITHOUT_BACKLOG}: {cause}"),
                format!("{fix} Then restart the bridge."),
            ));
            Ok((session, warnings))
        }
        outcome => {
            session.close().await;
            outcome
        }
    }
}

fn report_removed(metrics: &Metrics, destination: &Destination, count: u64) {
    let (what, counter, remedy) = match destination.kind() {
        DestinationKind::Inbox => {
            ("inbox events", &metrics.inbox_events_removed, "run `relay-bridge backfill`")
        }
        _ => (
            "commands",
            &metrics.commands_removed,
            "publish again the commands that have no result",
        ),
    };
    counter.inc_by(count);
    let fix = format!("Find the retention, limit or purge that did it, and {remedy}.");
    warn!(count, fix, "the broker removed {what} while they waited");
}

async fn become_standby(
    replica: &Replica,
    session: &Session,
) -> std::result::Result<(), SessionError> {
    // The leader checks too. This keeps a misdirected replica from standing by.
    let state = State::load(session).await?;
    let admitted = state.admit(&origin_of(&replica.config.relay.url));
    admitted.map_err(SessionError::WrongPrefix)?;
    replica.metrics.broker_sessions.inc();
    let inbox = WebhookTarget::Inbox(session.clone());
    replica.webhook_router.set_target(Some(inbox));
    replica.health.set_role(Role::Standby);
    Ok(())
}

/// Reports the session as working, and keeps the leader's name and the dead-letter count fresh.
async fn report_health(replica: &Replica, session: &Session, was_blocked: bool) -> Result<()> {
    if was_blocked {
        // The missing permission may be one that only a leader needs.
        sleep(STEADY_AFTER).await;
    }
    let lease = session.election().lease(&replica.instance);
    let mut lease = session.call(lease).await?;
    replica.health.set_broker(Condition::Working);
    let dead_letters = &replica.config.broker.destinations.dead_letters;
    let mut was_counted = true;
    loop {
        // Not through `Session::call`: no guarantee rests on these, so a failure ends nothing.
        let holder = with_deadline(lease.holder()).await;
        replica.health.set_leader(holder.ok().flatten());
        let count = with_deadline(session.dead_letters().count_dead_letters(dead_letters)).await;
        match (&count, was_counted) {
            (Err(error), true) => {
                let Problem { cause, fix } = error.problem();
                warn!(cause, fix, "dead letters cannot be counted");
            }
            (Ok(_), false) => info!("dead letters can be counted again"),
            _ => {}
        }
        was_counted = count.is_ok();
        replica.health.set_dead_letters(count.ok());
        sleep(COUNT_DEAD_LETTERS_EVERY).await;
    }
}

#[cfg(test)]
mod tests {
    use async_trait::async_trait;
    use parking_lot::Mutex;

    use super::*;
    use crate::broker::Connection;
    use crate::broker::memory::{Flavor, MemoryBroker};

    /// Answers each attempt to connect with the next outcome, and then lets all succeed.
    struct ScriptedConnector(Mutex<std::vec::IntoIter<Result<()>>>);

    #[async_trait]
    impl Connector for ScriptedConnector {
        async fn connect(&self) -> Result<Box<dyn Connection>> {
            self.0.lock().next().transpose()?;
            MemoryBroker::new(Flavor::Stream).client().connect().await
        }
    }

    /// Whether the session has a backlog, or `None` if there is no session.
    async fn has_backlog(outcomes: Vec<Result<()>>) -> Option<bool> {
        let connector = ScriptedConnector(Mutex::new(outcomes.into_iter()));
        let destinations = Destinations::under("p");
        let (session, warnings) = open_session(&connector, &destinations).await.ok()?;
        assert_eq!(warnings.is_empty(), session.serves(&destinations.backlog));
        Some(warnings.is_empty())
    }

    #[tokio::test]
    async fn only_a_lasting_failure_of_the_backlog_alone_makes_the_bridge_go_without() {
        let denied = || Err(BrokerError::setup("denied", "Allow it."));
        let down = || Err(BrokerError::unavailable("down"));
        assert_eq!(has_backlog(vec![denied(), Ok(()), denied()]).await, Some(false));
        assert_eq!(has_backlog(vec![denied()]).await, Some(true));
        assert_eq!(has_backlog(vec![down()]).await, None);
        assert_eq!(has_backlog(vec![denied(), denied()]).await, None);
        assert_eq!(has_backlog(vec![denied(), Ok(()), down()]).await, None);
    }
}
