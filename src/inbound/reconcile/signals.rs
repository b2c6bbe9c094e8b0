//! What an agent's source and its history checks tell each other.

use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{Instant, sleep};

use crate::config::Transport;
use crate::inbound::feed::Feed;
use crate::inbound::recent::elapsed;
use crate::source::{Halted, Sink};

/// Relay has raised a message's event by this long after the message.
const EVENT_RAISED_WITHIN: Duration = Duration::from_secs(6);
/// A quiet socket looks the same as a pause in Relay's delivery. Unless Relay has reported a gap,
/// the pause is the likelier one.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A stream that is never idle has passed a message once its events are this much later.
const PASSED_AFTER: Duration = Duration::from_secs(15);
const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Signals {
    pub(super) doubt: Notify,
    pub(super) gap: Notify,
    /// The sources that wait for history to be held.
    pub(super) holding: Mutex<Vec<oneshot::Sender<()>>>,
    pub(super) caught_up_at: watch::Sender<Option<Instant>>,
    awaits_catch_up: watch::Sender<bool>,
}

impl Signals {
    pub fn doubt_raised(&self) {
        // At once, or the next poll would be held for long.
        self.awaits_catch_up.send_replace(true);
        self.doubt.notify_one();
    }

    /// Resolves once the gap is announced, and its history is held in the broker.
    pub async fn hold_history(&self) -> Result<(), Halted> {
        let (sender, held) = oneshot::channel();
        self.holding.lock().push(sender);
        self.gap.notify_one();
        held.await.map_err(|_| Halted)
    }

    pub fn caught_up(&self) {
        self.caught_up_at.send_replace(Some(Instant::now()));
    }

    pub fn awaits_catch_up(&self) -> watch::Receiver<bool> {
        self.awaits_catch_up.subscribe()
    }

    pub(super) fn stop_awaiting(&self) {
        self.awaits_catch_up.send_if_modified(std::mem::take);
    }
}

/// Waits until Relay has delivered what it ever will of the messages before `until`, which is no
/// more than a second ahead. A message that is not stored by then has been missed.
pub async fn wait_for_delivery(
    feed: &Feed,
    until: Timestamp,
    is_suspicion: bool,
) -> Result<(), Halted> {
    let (signals, shared) = (&feed.signals, &feed.intake.history);
    let started = Instant::now();
    let idle_at = started
        + match is_suspicion && feed.agent.transport == Transport::Websocket {
            true => LONGEST_PAUSE,
            false => EVENT_RAISED_WITHIN,
        };
    loop {
        let delivered = {
            let mut agent = feed.memory();
            let source_has_passed = if feed.agent.transport == Transport::Webhook {
                let began_at = agent.coverage().webhooks_began_at;
                let since_then = began_at.map(|at| elapsed(at, Timestamp::now()));
                let waited = since_then.map(|waited| waited.max(started.elapsed()));
                waited.is_none_or(|it| it >= shared.retry_window)
            } else {
                // Webhooks beside a poll run ahead of it.
                let in_order = agent.streaming && feed.member.config.webhook_secrets.is_none();
                let stream_time = agent.recent.stream_time().filter(|_| in_order);
                *signals.caught_up_at.borrow() >= Some(idle_at)
                    || stream_time.is_some_and(|time| elapsed(until, time) >= PASSED_AFTER)
            };
            source_has_passed && agent.parked == 0 && shared.inbox_is_drained()
        };
        if delivered {
            signals.stop_awaiting();
            feed.memory().coverage().webhooks_began_at = None;
            // Earlier events may still be on their way to the broker.
            feed.intake.ledger.writes_so_far().await;
            return feed.still_leads();
        }
        signals.awaits_catch_up.send_replace(true);
        sleep(LOOK_EVERY).await;
    }
}
