//! Recovery from every broker failure: close the session, open a new one, compete again.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::door::Way;
use super::{Bridge, Ended, leadership};
use crate::admin::health::{Condition, Role};
use crate::admin::metrics::Metrics;
use crate::backoff::Backoff;
use crate::broker::{self, BrokerError, Destination, Log, Result, Session};
use crate::problem::Problem;
use crate::state::{State, origin_of};

const COUNT_DEAD_LETTERS_EVERY: Duration = Duration::from_secs(5);
const COUNT_WITHIN: Duration = Duration::from_secs(10);
/// A session that has lasted this long has worked.
const STEADY_AFTER: Duration = Duration::from_secs(5);

/// Returns `Ok` once the bridge is stopped, and an error if it cannot start at all.
pub async fn run(bridge: &Bridge) -> std::result::Result<(), Problem> {
    let mut quickly = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
    let mut slowly = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));
    let (mut has_worked, mut was_blocked) = (false, false);
    loop {
        let started = Instant::now();
        let error = match one_session(bridge, was_blocked, &mut has_worked).await {
            Ok(()) => return Ok(()),
            Err(Ended::Refused(problem)) => return Err(problem),
            Err(Ended::Broker(BrokerError::Setup(problem))) if !has_worked => return Err(problem),
            Err(Ended::Broker(error)) => error,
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
        bridge.health.set_broker(condition);
        if bridge.stop.run_until_cancelled(sleep(wait)).await.is_none() {
            return Ok(());
        }
    }
}

async fn one_session(
    bridge: &Bridge,
    was_blocked: bool,
    has_worked: &mut bool,
) -> std::result::Result<(), Ended> {
    let connect = broker::connect(&bridge.config.broker);
    let Some(broker) = bridge.stop.run_until_cancelled(connect).await else {
        return Ok(());
    };
    let session = Session::new(broker?);
    if let Some(removals) = session.broker().log().and_then(Log::removals) {
        let metrics = bridge.metrics.clone();
        removals.listen(move |destination, count| report_removed(&metrics, destination, count));
    }
    let work = async {
        let Some(prepared) = bridge
            .stop
            .run_until_cancelled(prepare(bridge, &session))
            .await
        else {
            return Ok(());
        };
        prepared?;
        *has_worked = true;
        tokio::select! {
            biased;
            ended = watch(bridge, &session, was_blocked) => ended?,
            ended = leadership::take_turn(bridge, &session) => ended?,
        }
        // Webhooks in flight still need the session.
        bridge.listener.wait().await;
        Ok(())
    };
    let outcome = tokio::select! {
        biased;
        outcome = work => outcome,
        cause = session.failed() => Err(cause.into()),
    };

    // The first failure is the cause; the one that surfaced may only follow from it.
    let outcome = match (outcome, session.check()) {
        (Err(Ended::Broker(_)), Err(cause)) => Err(cause.into()),
        (outcome, _) => outcome,
    };
    session.fail(BrokerError::unavailable("the session is closed"));
    bridge.door.lead_to(None);
    if let Err(Ended::Broker(error @ BrokerError::Unavailable(_))) = &outcome {
        bridge
            .health
            .set_broker(Condition::Retrying(error.problem()));
    }
    bridge.step_down();
    session.broker().close().await;
    outcome
}

fn report_removed(metrics: &Metrics, destination: Destination, count: u64) {
    let (what, counter, remedy) = match destination {
        Destination::Inbox => (
            "inbox events",
            &metrics.inbox_events_removed,
            "run `relay-bridge backfill`",
        ),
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

async fn prepare(bridge: &Bridge, session: &Session) -> std::result::Result<(), Ended> {
    bridge
        .health
        .set_warnings(session.call(session.broker().prepare()).await?);
    // The leader checks too. This keeps a misdirected replica from standing by.
    let origin = origin_of(&bridge.config.relay.url);
    State::load(session)
        .await?
        .admit(&origin)
        .map_err(Ended::Refused)?;
    bridge.metrics.broker_sessions.inc();
    bridge.door.lead_to(Some(Way::Inbox(session.clone())));
    bridge.health.set_role(Role::Standby);
    Ok(())
}

/// Reports the session as working, and keeps the leader's name and the dead-letter count fresh.
async fn watch(bridge: &Bridge, session: &Session, was_blocked: bool) -> Result<()> {
    if was_blocked {
        // The missing permission may be one that only a leader needs.
        sleep(STEADY_AFTER).await;
    }
    let lease = session.broker().lease(&bridge.instance);
    let mut lease = session.call(lease).await?;
    bridge.health.set_broker(Condition::Working);
    let mut was_counted = true;
    loop {
        let holder = for_display(lease.holder()).await;
        bridge.health.set_leader(holder.ok().flatten());
        let count = for_display(session.broker().count_dead_letters()).await;
        match (&count, was_counted) {
            (Err(error), true) => {
                let Problem { cause, fix } = error.problem();
                warn!(cause, fix, "dead letters cannot be counted");
            }
            (Ok(_), false) => info!("dead letters can be counted again"),
            _ => {}
        }
        was_counted = count.is_ok();
        bridge.health.set_dead_letters(count.ok());
        sleep(COUNT_DEAD_LETTERS_EVERY).await;
    }
}

/// Unlike [`Session::call`], a failure leaves the session alone: no guarantee rests on the answer.
async fn for_display<T>(question: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = timeout(COUNT_WITHIN, question).await;
    answer.map_err(|_| BrokerError::unavailable(format!("no answer in {COUNT_WITHIN:?}")))?
}
