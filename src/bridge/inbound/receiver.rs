//! Keeps one agent's events coming: runs its socket or poll, with retries, and its history checks.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::agent_feed::AgentFeed;
use super::context::InboundContext;
use super::reconcile;
use crate::bridge::registry::{RegisteredAgent, condition_after};
use crate::model::api::Transport;
use crate::relay::source::{Halted, Sink, SourceError};
use crate::relay::{RelayError, RetryDelays};
use crate::telemetry::health::Condition;

/// A connection that lasts this long counts as a success, even if no event came.
const STEADY_AFTER: Duration = Duration::from_secs(30);
/// The seconds to wait after the first, second and further evictions by another poller. A deposed
/// leader's late poll evicts this one only once, so the first retry is immediate.
const WAITS_AFTER_EVICTION: [u64; 4] = [0, 5, 30, 300];

/// Runs until the term ends. A new token starts a new feed, since it may be another agent's.
pub async fn run(inbound: InboundContext, registered: Arc<RegisteredAgent>, mut began: Instant) {
    let stop = inbound.term.stop.child_token();
    while let Some((agent, replaced)) = stop.run_until_cancelled(registered.wait_identified()).await
    {
        let feed = AgentFeed::new(&inbound, &registered, agent, began);
        tokio::select! {
            biased;
            () = replaced => feed.cache().streaming = false,
            _ = receive_and_check(&feed) => return,
        }
        began = Instant::now();
    }
}

async fn receive_and_check(feed: &AgentFeed) -> Result<(), Halted> {
    feed.begin().await?;
    tokio::select! {
        biased;
        ended = keep_receiving(feed) => ended,
        halted = reconcile::run(feed) => Err(halted),
    }
}

async fn keep_receiving(feed: &AgentFeed) -> Result<(), Halted> {
    let stop = feed.inbound.term.stop.child_token();
    if feed.agent.transport == Transport::Webhook {
        feed.registered.health.set_receiving(Condition::Working);
        stop.cancelled().await;
        return Ok(());
    }
    let (mut retries, mut evictions) = (RetryDelays::default(), 0);
    loop {
        feed.still_leads()?;
        let (started, settled_before) = (Instant::now(), settled_events(feed));
        let error = match feed.agent.pull(feed, &stop).await {
            Ok(()) => return Ok(()),
            Err(SourceError::Halted(halted)) => return Err(halted),
            Err(SourceError::Relay(error)) => error,
        };
        feed.cache().streaming = false;
        // Connecting is not enough: a failure right after each `ready` would loop at full speed.
        let steady =
            feed.connected.swap(false, Ordering::Relaxed) && started.elapsed() > STEADY_AFTER;
        if steady {
            evictions = 0;
        }
        if steady || settled_events(feed) > settled_before {
            retries.reset();
        }
        let wait = match error {
            RelayError::OtherConsumer => {
                let seconds = WAITS_AFTER_EVICTION[evictions];
                evictions = (evictions + 1).min(WAITS_AFTER_EVICTION.len() - 1);
                Duration::from_secs(seconds)
            }
            _ => retries.after(&error),
        };
        if !wait.is_zero() {
            feed.registered.health.set_receiving(condition_after(&error));
        }
        if stop.run_until_cancelled(sleep(wait)).await.is_none() {
            return Ok(());
        }
    }
}

fn settled_events(feed: &AgentFeed) -> u64 {
    let metrics = &feed.recipient.metrics;
    metrics.events_published.get() + metrics.events_excluded.get()
}
