//! All that Relay knows about one agent, behind one lock.

pub mod chats;
pub mod polls;
pub mod rate_window;
pub mod shared;
pub mod sockets;
pub mod webhooks;

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;

use self::chats::ChatStore;
use self::polls::PollState;
use self::rate_window::RateWindows;
use self::shared::SharedState;
use self::sockets::SocketState;
use self::webhooks::WebhookState;
use super::ids::{self, Millis, instant_now};
use super::options::{Generation, Options};
use super::record::{Action, Counts, Event, Happening, Resync, Sent, What};

pub struct AgentState {
    pub shared: Arc<SharedState>,
    pub id: Arc<str>,
    pub handle: Arc<str>,
    /// The handle, as a JSON string.
    pub quoted_handle: String,
    pub token: String,
    clock: Millis,

    /// Every event ever emitted. The three transports refer to them by index.
    pub events: Vec<Event>,
    /// No event before this index is pending.
    pub settled: usize,
    pub sockets: SocketState,
    pub polls: PollState,
    pub webhooks: WebhookState,

    pub chats: ChatStore,
    /// By idempotency key.
    pub keys: HashMap<String, CachedResponse>,
    pub rate_windows: RateWindows,
    pub disruptions: Disruptions,

    pub counts: Counts,
    pub transcript: Vec<Sent>,
    pub actions: Vec<Action>,
    pub resyncs: Vec<Resync>,
    pub violations: Vec<String>,

    /// Set by a change that sockets and long polls must wake up for.
    pub changed: bool,
    pub waiters: Vec<CountsWaiter>,
}

/// The response that Relay repeats for an idempotency key.
pub struct CachedResponse {
    pub fingerprint: u128,
    pub status: u16,
    pub body: Bytes,
}

/// Scripted misbehaviour that lasts until it is switched off.
#[derive(Default)]
pub struct Disruptions {
    pub lose_acks: bool,
    pub renumber: bool,
    pub ignore_pings: bool,
    pub hold_events: bool,
    pub rival_poller: bool,
    pub repeat_history_cursor: bool,
    /// Counts down.
    pub webhooks_to_drop: usize,
}

/// A caller that waits for the counts to meet a condition. The condition is tested where the counts
/// change, so that the caller wakes once and not per event.
pub struct CountsWaiter {
    pub condition: Box<dyn Fn(&Counts) -> bool + Send>,
    pub met: oneshot::Sender<Counts>,
}

impl AgentState {
    pub fn new(shared: Arc<SharedState>, id: Arc<str>, handle: Arc<str>, token: String) -> Self {
        Self {
            shared,
            id,
            quoted_handle: serde_json::Value::from(&*handle).to_string(),
            handle,
            token,
            clock: Millis::default(),
            events: Vec::new(),
            settled: 0,
            sockets: SocketState::default(),
            polls: PollState::default(),
            webhooks: WebhookState::default(),
            chats: ChatStore::default(),
            keys: HashMap::new(),
            rate_windows: RateWindows::default(),
            disruptions: Disruptions::default(),
            counts: Counts::default(),
            transcript: Vec::new(),
            actions: Vec::new(),
            resyncs: Vec::new(),
            violations: Vec::new(),
            changed: false,
            waiters: Vec::new(),
        }
    }

    pub fn options(&self) -> &Options {
        &self.shared.options
    }

    pub fn generation(&self) -> Generation {
        self.options().generation
    }

    pub fn new_id(&self, prefix: &str) -> Arc<str> {
        ids::new_id(self.generation(), prefix)
    }

    /// Advances the agent's clock to `wanted`, or by 1 ms if it is there already.
    pub fn tick(&mut self, wanted: Millis) -> Millis {
        self.clock = wanted.max(Millis(self.clock.0 + 1));
        self.clock
    }

    /// The time by this agent's clock, which a burst of messages pushes ahead.
    pub fn now(&self) -> Millis {
        self.clock.max(Millis::now())
    }

    pub fn announce(&self, what: impl FnOnce() -> What) {
        let happenings = &self.shared.happenings;
        if happenings.receiver_count() > 0 {
            let _listener_left =
                happenings.send(Happening { agent_id: self.id.clone(), what: what() });
        }
    }

    pub fn violation(&mut self, what: String) {
        self.announce(|| What::Violation(what.clone()));
        self.counts.violations += 1;
        self.violations.push(what);
    }

    pub fn resynced(&mut self) {
        self.announce(|| What::Resynced);
        self.counts.resyncs += 1;
        self.resyncs
            .push(Resync { completed: instant_now(), history_pages: self.counts.history_pages });
        self.changed = true;
    }

    /// Whether a queued webhook attempt may start now.
    pub fn has_webhook_due(&self) -> bool {
        !self.webhooks.queue.is_empty()
            && self.webhooks.in_flight < self.options().webhook_concurrency.max(1)
            && !self.disruptions.hold_events
            && self.shared.is_up()
    }

    pub fn wake_waiters(&mut self) {
        let counts = self.counts;
        let done =
            |waiter: &mut CountsWaiter| waiter.met.is_closed() || (waiter.condition)(&counts);
        for waiter in self.waiters.extract_if(.., done) {
            let _gave_up = waiter.met.send(counts);
        }
    }
}
