//! All that Relay knows about one agent, behind one lock.

use std::{collections::HashMap, sync::Arc, time::Instant};

use tokio::sync::oneshot;

use super::{
    Action, Counts, Event, Generation, Happening, Options, Resync, Sent, What,
    api::{draft::Accepted, poll::Ledger, stream::Stream},
    chat::Chats,
    ids::{self, Millis},
    rate::Budgets,
    webhook::Webhooks,
    world::Shared,
};

pub struct State {
    pub shared: Arc<Shared>,
    pub id: Arc<str>,
    pub handle: Arc<str>,
    pub token: String,
    clock: Millis,

    /// Every event ever emitted. The three transports refer to them by index.
    pub events: Vec<Event>,
    /// No event before this index is pending.
    pub settled: usize,
    pub stream: Stream,
    pub ledger: Ledger,
    pub webhooks: Webhooks,

    pub chats: Chats,
    pub keys: HashMap<String, Accepted>,
    pub budgets: Budgets,
    pub switches: Switches,

    pub counts: Counts,
    pub transcript: Vec<Sent>,
    pub actions: Vec<Action>,
    pub resyncs: Vec<Resync>,
    pub violations: Vec<String>,

    /// Set by a change that sockets and held polls must look at.
    pub news: bool,
    pub waiters: Vec<Waiter>,
}

/// Scripted misbehaviour that lasts until it is switched off.
#[derive(Default)]
pub struct Switches {
    pub lose_acks: bool,
    pub renumber: bool,
    pub ignore_pings: bool,
    pub hold_events: bool,
    pub rival_poller: bool,
    pub repeat_history_cursor: bool,
    /// Counts down.
    pub webhooks_to_drop: usize,
}

/// Tested where the counts change, so that a waiting thread is woken once, not per event.
pub struct Waiter {
    pub condition: Box<dyn Fn(&Counts) -> bool + Send>,
    pub met: oneshot::Sender<Counts>,
}

impl State {
    pub fn new(shared: Arc<Shared>, id: Arc<str>, handle: Arc<str>, token: String) -> Self {
        Self {
            shared,
            id,
            handle,
            token,
            clock: Millis::default(),
            events: Vec::new(),
            settled: 0,
            stream: Stream::default(),
            ledger: Ledger::default(),
            webhooks: Webhooks::default(),
            chats: Chats::default(),
            keys: HashMap::new(),
            budgets: Budgets::default(),
            switches: Switches::default(),
            counts: Counts::default(),
            transcript: Vec::new(),
            actions: Vec::new(),
            resyncs: Vec::new(),
            violations: Vec::new(),
            news: false,
            waiters: Vec::new(),
        }
    }

    pub fn options(&self) -> &Options {
        &self.shared.options
    }

    pub fn generation(&self) -> Generation {
        self.options().generation
    }

    pub fn mint(&self, prefix: &str) -> Arc<str> {
        ids::mint(self.generation(), prefix)
    }

    /// The first millisecond from `wanted` on that is later than all before it.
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
            let _listener_left = happenings.send(Happening {
                agent_id: self.id.clone(),
                what: what(),
            });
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
        self.resyncs.push(Resync {
            completed: Instant::now(),
            history_pages: self.counts.history_pages,
        });
        self.news = true;
    }

    pub fn wake_waiters(&mut self) {
        let counts = self.counts;
        let done = |waiter: &mut Waiter| waiter.met.is_closed() || (waiter.condition)(&counts);
        for waiter in self.waiters.extract_if(.., done) {
            let _gave_up = waiter.met.send(counts);
        }
    }
}
