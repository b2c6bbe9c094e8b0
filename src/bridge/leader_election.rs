//! Leader election: standing by for the lease, leading while it holds, and handing it over.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::recent_writers::RecentWriters;
use super::replica::{Replica, SessionError};
use super::state::{State, origin_of};
use super::term::{Term, join_all};
use super::webhook_router::WebhookTarget;
use super::{inbound, outbound};
use crate::broker::{LEASE_DURATION, Lease, Result, Session, lease_ran_out};
use crate::telemetry::health::Role;

const RENEW_EVERY: Duration = Duration::from_secs(1);
/// How long a stopping leader waits for what is in flight.
const DRAIN_WITHIN: Duration = Duration::from_secs(6);

/// Returns `Ok` once the bridge is stopped.
pub async fn run(replica: &Replica, session: &Session) -> std::result::Result<(), SessionError> {
    let mut lease = session.call(session.election().lease(&replica.instance)).await?;
    let Some(wait) = replica.stop.run_until_cancelled(stand_by(&mut *lease)).await else {
        return Ok(());
    };
    let wait = replica.remaining_predecessor_wait(wait?);
    let mut ends = renew(&mut *lease, session, Instant::now() + LEASE_DURATION).await?;

    let done = CancellationToken::new();
    let keep_renewing = async {
        while done.run_until_cancelled(sleep(RENEW_EVERY)).await.is_some() {
            ends = renew(&mut *lease, session, ends).await?;
        }
        Ok(())
    };
    let lead = async {
        let _done = done.drop_guard_ref();
        if !wait.is_zero() {
            info!(?wait, "taking over, once the last leader's writes have landed");
            // A clean handover now would cut that wait short for the successor.
            if replica.stop.run_until_cancelled(sleep(wait)).await.is_none() {
                return Ok(None);
            }
        }
        match lead(replica, session).await {
            Err(SessionError::Broker(error)) => Err(error),
            outcome => Ok(Some(outcome)),
        }
    };
    let (Some(outcome), ()) = tokio::try_join!(lead, keep_renewing)? else {
        return Ok(());
    };
    if session.is_settled() {
        session.call(lease.release()).await?;
        info!("handed the lease over");
    }
    outcome
}

async fn stand_by(lease: &mut dyn Lease) -> Result<Duration> {
    let mut acquire = lease.acquire();
    if let Ok(acquired) = timeout(RENEW_EVERY, &mut acquire).await {
        return acquired;
    }
    info!("standing by while another replica holds the lease");
    acquire.await
}

/// Returns when the lease now ends.
async fn renew(lease: &mut dyn Lease, session: &Session, ends: Instant) -> Result<Instant> {
    let started = Instant::now();
    let renewed = timeout_at(ends, session.call(lease.renew())).await;
    renewed.map_err(|_| lease_ran_out())??;
    // An answer that was read after a freeze must not revive a lease that ran out meanwhile.
    session.check()?;
    session.set_lease_end(started + LEASE_DURATION);
    Ok(started + LEASE_DURATION)
}

async fn lead(replica: &Replica, session: &Session) -> std::result::Result<(), SessionError> {
    let (state, origin) = (State::load(session).await?, origin_of(&replica.config.relay.url));
    state.admit(&origin).map_err(SessionError::WrongPrefix)?;
    state.claim(&origin).await?;
    let term = Arc::new(Term {
        config: replica.config.clone(),
        registry: replica.registry.clone(),
        metrics: replica.metrics.clone(),
        session: session.clone(),
        stop: replica.stop.clone(),
        recent_writers: RecentWriters::load(&state)?,
        state,
    });
    info!(instance = replica.instance, "leading");
    replica.health.set_role(Role::Leader);

    let (mut directions, webhook_router) = (JoinSet::new(), replica.webhook_router.clone());
    let on_ready = move |inbound| webhook_router.set_target(Some(WebhookTarget::Writer(inbound)));
    directions.spawn(inbound::run(term.clone(), on_ready));
    directions.spawn(outbound::run(term, replica.senders.clone()));
    let out_of_time = async {
        replica.stop.cancelled().await;
        sleep(DRAIN_WITHIN).await;
    };
    tokio::select! {
        biased;
        drained = join_all(directions) => drained?,
        () = out_of_time => info!("left what was still in flight to the next leader"),
    }
    Ok(())
}
