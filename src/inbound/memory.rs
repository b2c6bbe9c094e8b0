//! What the leader knows to be stored. The broker is the truth, and this is the copy in use.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use tokio_util::task::TaskTracker;

use super::recent::{Entry, Recent};
use super::seen::{Fingerprint, Seen};
use crate::event::{self, Event};

#[derive(Default)]
pub struct Memory {
    pub seen: Seen,
    /// By source.
    agents: HashMap<String, Recent>,
    /// The sources whose `Recent` the broker does not have yet.
    unsaved: HashSet<String>,
    /// Has a token out for each write begun since the last checkpoint.
    pub writes: TaskTracker,
}

/// What is left to remember of an event once its body has gone to the broker.
pub struct Trace {
    source: String,
    pub entry: Entry,
    /// The bridge's own events say nothing about what Relay has delivered.
    from_relay: bool,
}

impl Trace {
    pub fn of(event: &Event) -> Self {
        Self {
            source: event.source.clone(),
            entry: Entry::of(event),
            from_relay: ![event::GAP, event::BACKFILLED].contains(&event.event_type.as_str()),
        }
    }

    /// For an event that comes late and out of turn, as a redriven one does.
    pub fn out_of_turn(mut self, is: bool) -> Self {
        self.from_relay &= !is;
        self
    }

    pub fn for_recent(self) -> Option<(String, Entry)> {
        self.from_relay.then_some((self.source, self.entry))
    }
}

impl Memory {
    pub fn new(saved: Vec<Recent>) -> Self {
        let agents = saved
            .into_iter()
            .map(|recent| (recent.source.clone(), recent));
        Self {
            agents: agents.collect(),
            ..Self::default()
        }
    }

    pub fn holds(&self, trace: &Trace) -> bool {
        let event: Fingerprint = trace.entry.event;
        let recent = self.agents.get(&trace.source);
        self.seen.contains(event) || recent.is_some_and(|recent| recent.contains(event))
    }

    pub fn remember(&mut self, trace: Trace, now: Timestamp) {
        self.seen.insert(trace.entry.event);
        if let Some((source, entry)) = trace.for_recent() {
            self.change(&source).remember(entry, now);
        }
    }

    /// Notes a repeat: it is now among the events that Relay may replay, however old it is.
    pub fn refresh(&mut self, trace: Trace, now: Timestamp) {
        let recent = self.agents.get(&trace.source);
        if !recent.is_some_and(|recent| recent.contains(trace.entry.event)) {
            self.remember(trace, now);
        }
    }

    /// An agent's record, for a change that the next checkpoint will save.
    pub fn change(&mut self, source: &str) -> &mut Recent {
        if !self.unsaved.contains(source) {
            self.unsaved.insert(source.to_owned());
        }
        self.agent(source)
    }

    pub fn agent(&mut self, source: &str) -> &mut Recent {
        (self.agents.entry(source.to_owned())).or_insert_with(|| Recent::new(source))
    }

    pub fn agents(&mut self) -> impl Iterator<Item = &mut Recent> {
        self.agents.values_mut()
    }

    pub fn take_unsaved(&mut self) -> HashSet<String> {
        std::mem::take(&mut self.unsaved)
    }
}
