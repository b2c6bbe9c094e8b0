//! Tells a message that was missed from one that is still on its way, by waiting.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::bridge::inbound::agent_feed::AgentFeed;
use crate::model::api::Transport;
use crate::relay::source::{Halted, Sink};
use crate::util::clock;
use crate::util::elapsed::elapsed;

/// Relay creates a message's event within this time.
const EVENT_CREATED_WITHIN: Duration = Duration::from_secs(6);
/// A quiet socket looks the same as a pause in Relay's delivery. Unless Relay has reported a gap,
/// the pause is the likelier one.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A stream that is never idle has passed a message once its events are this much later.
const PASSED_AFTER: Duration = Duration::from_secs(15);
const POLL_EVERY: Duration = Duration::from_secs(1);

/// Waits until Relay has delivered what it ever will of the messages before `until`, which is no
/// more than a second ahead. A message that is not stored by then has been missed.
pub async fn wait_for_delivery(
    feed: &AgentFeed,
    until: Timestamp,
    is_suspicion: bool,
) -> Result<(), Halted> {
    let (signals, limits) = (&feed.signals, &feed.inbound.history_limits);
    let started = Instant::now();
    let idle_at = started
        + match is_suspicion && feed.agent.transport == Transport::Websocket {
            true => LONGEST_PAUSE,
            false => EVENT_CREATED_WITHIN,
        };
    loop {
        let delivered = {
            let mut agent = feed.cache();
            let source_has_passed = if feed.agent.transport == Transport::Webhook {
                let began_at = agent.coverage().webhooks_began_at;
                let since_then = began_at.map(|at| elapsed(at, clock::now()));
                let waited = since_then.map(|waited| waited.max(started.elapsed()));
                waited.is_none_or(|it| it >= limits.retry_window)
            } else {
                // Webhooks beside a poll run ahead of it.
                let in_order = agent.streaming && feed.registered.config.webhook_secrets.is_none();
                let stream_time = agent.record.stream_time().filter(|_| in_order);
                *signals.caught_up_at.borrow() >= Some(idle_at)
                    || stream_time.is_some_and(|time| elapsed(until, time) >= PASSED_AFTER)
            };
            source_has_passed && agent.parked == 0 && limits.inbox_is_drained()
        };
        if delivered {
            signals.stop_awaiting();
            feed.cache().coverage().webhooks_began_at = None;
            // Earlier events may still be on their way to the broker.
            feed.inbound.checkpointer.wait_for_open_writes().await;
            return feed.still_leads();
        }
        signals.request_catch_up();
        sleep(POLL_EVERY).await;
    }
}
