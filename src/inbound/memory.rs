//! What the leader knows to be stored. The broker is the truth, and this is the copy in use.

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use tokio_util::task::TaskTracker;

use super::recent::{Entry, Recent};
use super::seen::{Fingerprint, Seen};
use crate::event::{self, Event};

#[derive(Default)]
pub struct Memory {
    pub seen: Seen,
    /// `seen` has been told of every event that was stored from this time on.
    pub whole_since: Option<Timestamp>,
    /// By source.
    agents: HashMap<String, Recent>,
    /// By agent name, the record's source where the agent's events name another.
    homes: HashMap<String, String>,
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
        let homes = (saved.iter().filter(|recent| recent.by_handle))
            .filter_map(|recent| Some((recent.agent.clone()?, recent.source.clone())))
            .collect();
        let agents = saved
            .into_iter()
            .map(|recent| (recent.source.clone(), recent));
        Self {
            agents: agents.collect(),
            homes,
            ..Self::default()
        }
    }

    /// Says which record the events of the agent called `name` belong in, if not their source's.
    pub fn house(&mut self, name: &str, home: Option<&str>) {
        if let Some(former) = self.homes.remove(name) {
            self.change(former).by_handle = false;
        }
        if let Some(home) = home {
            self.change(home).by_handle = true;
            self.homes.insert(name.to_owned(), home.to_owned());
        }
    }

    pub fn trace(&self, event: &Event, agent: &str) -> Trace {
        Trace {
            source: self.homes.get(agent).unwrap_or(&event.source).clone(),
            entry: Entry::of(event),
            from_relay: ![event::GAP, event::BACKFILLED].contains(&event.event_type.as_str()),
        }
    }

    pub fn holds(&self, trace: &Trace) -> bool {
        let event: Fingerprint = trace.entry.event;
        let recent = self.agents.get(&trace.source);
        self.seen.contains(event) || recent.is_some_and(|recent| recent.contains(event))
    }

    /// Whether the event is older than its agent's newest, so that only the log can tell if it is new.
    pub fn may_have_forgotten(&self, trace: &Trace) -> bool {
        let before_watermark = |created| {
            let recent = self.agents.get(&trace.source);
            Some(created) <= recent.and_then(|recent| recent.watermark)
                && self.whole_since.is_none_or(|since| created < since)
        };
        trace.entry.created_at().is_some_and(before_watermark) && !self.holds(trace)
    }

    pub fn remember(&mut self, trace: Trace, now: Timestamp) {
        self.seen.insert(trace.entry.event);
        if let Some((source, entry)) = trace.for_recent() {
            let recent = self.change(source);
            recent.remember(entry, now);
            // A burst can overflow the agent's record before history is read.
            if recent.awaits_history() {
                let message = apart_from_events(&recent.source, entry.message);
                self.seen.insert(message);
            }
        }
    }

    pub fn came_after_silence(&self, source: &str, message: Fingerprint) -> bool {
        self.seen.contains(apart_from_events(source, message))
    }

    /// Notes a repeat: it is now among the events that Relay may replay, however old it is.
    pub fn refresh(&mut self, trace: Trace, now: Timestamp) {
        let recent = self.agents.get(&trace.source);
        if !recent.is_some_and(|recent| recent.contains(trace.entry.event)) {
            self.remember(trace, now);
        }
    }

    /// An agent's record, for a change that the next checkpoint will save.
    pub fn change(&mut self, source: impl Into<String>) -> &mut Recent {
        let source = source.into();
        if !self.unsaved.contains(&source) {
            self.unsaved.insert(source.clone());
        }
        self.agent(source)
    }

    pub fn agent(&mut self, source: impl Into<String>) -> &mut Recent {
        (self.agents.entry(source.into())).or_insert_with_key(|source| Recent::new(source))
    }

    pub fn agents(&mut self) -> impl Iterator<Item = &mut Recent> {
        self.agents.values_mut()
    }

    pub fn take_unsaved(&mut self) -> HashSet<String> {
        std::mem::take(&mut self.unsaved)
    }
}

/// Two agents may get one message, and a message and an event may have the same id.
fn apart_from_events(source: &str, message: Fingerprint) -> Fingerprint {
    Fingerprint(message.0 ^ Fingerprint::of(source, "").0)
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use serde_json::json;

    use super::*;
    use crate::config::Transport;

    #[test]
    fn no_message_of_a_burst_after_a_silence_counts_as_missed() {
        let (source, now) = (event::source_of("a"), Timestamp::UNIX_EPOCH);
        let mut memory = Memory::default();
        let recent = memory.agent(&source);
        recent.begin(
            "agent",
            Transport::Webhook,
            now - SignedDuration::from_hours(1),
        );
        let ids: Vec<String> = (0..5000).map(|number| number.to_string()).collect();
        for id in &ids {
            let body = json!({"event_id": format!("e{id}"), "event_type": "message.received",
                "agent_id": "a", "data": {"id": id}});
            let event = Event::parse(body.to_string().into()).unwrap();
            memory.remember(memory.trace(&event, "agent"), now);
        }
        for message in ids.iter().map(|id| Fingerprint::of_message(id)) {
            assert!(memory.came_after_silence(&source, message));
            assert!(!memory.came_after_silence("another", message));
        }
    }
}
