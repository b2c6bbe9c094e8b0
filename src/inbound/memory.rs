//! What the leader knows to be stored. The broker is the truth, and this is the copy in use.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use tokio_util::task::TaskTracker;
use tracing::warn;

use super::coverage::{CLOCK_MARGIN, Coverage};
use super::message_ids::{MessageId, MessageIds, Page};
use super::recent::{Entry, Recent};
use super::seen::Seen;
use crate::event::{self, Event};

/// Message ids for all agents together, at 16 bytes each.
const MOST_IDS: usize = 2_000_000;
/// Past this many, the agents that hold the most are checked early, or keep fewer.
const MANY_IDS: usize = MOST_IDS / 4;
/// What a socket or poll keeps for the daily check, and what it keeps when there are many ids.
const IDS_PER_STREAM: [usize; 2] = [65_536, 256];

#[derive(Default)]
pub struct Memory {
    pub seen: Seen,
    /// `seen` has been told of every event that was stored from this time on.
    pub whole_since: Option<Timestamp>,
    /// By source.
    agents: HashMap<Arc<str>, AgentMemory>,
    /// By agent name, the record's source where the agent's events name another.
    homes: HashMap<String, String>,
    /// The sources whose records the broker does not have yet.
    unsaved: HashSet<Arc<str>>,
    /// Message ids of all agents, as of the last checkpoint.
    total_ids: usize,
    /// Has a token out for each write begun since the last checkpoint.
    pub writes: TaskTracker,
}

pub struct AgentMemory {
    pub recent: Recent,
    pub ids: MessageIds,
    /// The coverage has just begun. Until the broker has that, a successor could not tell older
    /// history from missed messages.
    pub start_is_unsaved: bool,
    /// Held while the record or the ids are saved.
    pub saving: Arc<tokio::sync::Mutex<()>>,
    /// A socket or poll is connected, so events come in order and with no holes.
    pub streaming: bool,
    /// The record came from version 0.1.0, which kept no ids of backfilled messages.
    pub migrated: bool,
    /// Events that wait for the log to be read back.
    pub parked: usize,
}

impl AgentMemory {
    fn new(source: &str) -> Self {
        Self {
            recent: Recent::new(source),
            ids: MessageIds::default(),
            start_is_unsaved: false,
            saving: Arc::default(),
            streaming: false,
            migrated: false,
            parked: 0,
        }
    }

    pub fn coverage(&mut self) -> &mut Coverage {
        self.recent.coverage()
    }

    /// Whether no earlier leader has acknowledged an event for this agent.
    pub fn is_new(&mut self) -> bool {
        let coverage = self.recent.coverage();
        coverage.since.is_none() && coverage.acked_through.is_none()
    }

    /// At a first start, nothing is owed from before `time`.
    pub fn start_coverage(&mut self, time: impl FnOnce() -> Option<Timestamp>) {
        let coverage = self.recent.coverage();
        if coverage.since.is_none() && coverage.doubt.is_none() {
            coverage.since = time();
            self.start_is_unsaved = coverage.since.is_some();
        }
    }
}

/// What is left to remember of an event once its body has gone to the broker.
pub struct Trace {
    pub source: Arc<str>,
    pub entry: Entry,
    pub message: Option<MessageId>,
    /// It is among the agent's first events ever.
    pub starts_coverage: bool,
    /// Comes out of turn, as a backfilled or redriven event does. It is not among those that Relay
    /// may replay, and must not push them off the agent's list.
    late: bool,
}

impl Trace {
    pub fn late(mut self, is: bool) -> Self {
        self.late |= is;
        self
    }

    pub fn is_late(&self) -> bool {
        self.late
    }
}

impl Memory {
    pub fn new(records: Vec<Recent>, pages: Vec<Page>) -> Self {
        let mut memory = Self::default();
        // First, so that a migration adds to them.
        for page in pages {
            memory.agent(&page.source.clone()).ids.load(page);
        }
        for mut recent in records {
            if let Some(name) = recent.agent.clone().filter(|_| recent.by_handle) {
                memory.homes.insert(name, recent.source.clone());
            }
            let (source, migrated) = (recent.source.clone(), recent.migrate(Timestamp::now()));
            let agent = match migrated {
                Some(_) => memory.change(&source),
                None => memory.agent(&source),
            };
            (migrated.iter().flatten()).for_each(|&id| agent.ids.insert(id));
            (agent.recent, agent.migrated) = (recent, migrated.is_some());
            if let Some(since) = agent.coverage().since {
                agent.ids.remove_before(since);
            }
        }
        memory
    }

    /// Early API revisions give an agent only a handle. Its events are then recorded under that
    /// handle's source, which is `home`.
    pub fn house(&mut self, name: &str, home: Option<&str>) {
        if let Some(former) = self.homes.remove(name) {
            self.change(&former).recent.by_handle = false;
        }
        if let Some(home) = home {
            self.change(home).recent.by_handle = true;
            self.homes.insert(name.to_owned(), home.to_owned());
        }
    }

    pub fn trace(&self, event: &Event, agent: &str) -> Trace {
        let source = self.homes.get(agent).unwrap_or(&event.source).as_str();
        let known = self.agents.get_key_value(source);
        let entry = Entry::of(event);
        Trace {
            source: known.map_or_else(|| source.into(), |(source, _)| source.clone()),
            message: entry.message_id(event.conversation.as_deref()),
            starts_coverage: false,
            late: event.event_type == event::BACKFILLED,
            entry: match event.event_type.as_str() {
                event::GAP => entry.without_time(),
                _ => entry,
            },
        }
    }

    fn recent(&self, trace: &Trace) -> Option<&Recent> {
        self.agents.get(&trace.source).map(|agent| &agent.recent)
    }

    fn is_listed(&self, trace: &Trace) -> bool {
        (self.recent(trace)).is_some_and(|recent| recent.contains(trace.entry.event))
    }

    pub fn holds(&self, trace: &Trace) -> bool {
        self.seen.contains(trace.entry.event) || self.is_listed(trace)
    }

    /// Whether the event is older than its agent's newest, so that only the log can tell if it is new.
    pub fn may_have_forgotten(&self, trace: &Trace) -> bool {
        let too_old = |created| {
            (self.recent(trace)).is_some_and(|recent| recent.may_have_dropped(created))
                && self.whole_since.is_none_or(|since| created < since)
        };
        !trace.late && trace.entry.created_at().is_some_and(too_old) && !self.holds(trace)
    }

    pub fn remember(&mut self, trace: &Trace, now: Timestamp) {
        self.seen.insert(trace.entry.event);
        let agent = self.remember_message(trace);
        if !trace.late {
            agent.recent.remember(trace.entry, now);
        }
    }

    /// Notes a repeat: it is now among the events that Relay may replay, however old it is.
    pub fn refresh(&mut self, trace: &Trace, now: Timestamp) {
        match self.is_listed(trace) {
            // A checkpoint that broke off may have saved the list and not the ids.
            true => _ = self.remember_message(trace),
            false => self.remember(trace, now),
        }
    }

    /// Keeps a history check from counting the event's message as missed.
    pub fn remember_message(&mut self, trace: &Trace) -> &mut AgentMemory {
        let agent = self.change(&trace.source);
        if let Some(id) = trace.message {
            agent.ids.insert(id);
        }
        agent
    }

    /// An agent's memory, for a change that the next checkpoint will save.
    pub fn change(&mut self, source: &str) -> &mut AgentMemory {
        if !self.unsaved.contains(source) {
            self.unsaved.insert(source.into());
        }
        self.agent(source)
    }

    pub fn agent(&mut self, source: &str) -> &mut AgentMemory {
        let known = self.agents.get_key_value(source);
        let key = known.map_or_else(|| source.into(), |(source, _)| source.clone());
        (self.agents.entry(key)).or_insert_with(|| AgentMemory::new(source))
    }

    pub fn records(&mut self) -> impl Iterator<Item = &mut Recent> {
        self.agents.values_mut().map(|agent| &mut agent.recent)
    }

    /// Whether a check of all its chats should come early, to let go of the agent's ids.
    pub fn holds_many_ids(&mut self, source: &str) -> bool {
        let average = self.total_ids / self.agents.len().max(1);
        self.total_ids > MANY_IDS && self.agent(source).ids.len() >= average
    }

    /// The sources to save. Keeps the message ids within their limits by moving each agent's
    /// coverage forward; the ids go once that is saved.
    pub fn take_unsaved(&mut self) -> HashSet<Arc<str>> {
        self.total_ids = self.agents.values().map(|agent| agent.ids.len()).sum();
        let kept = IDS_PER_STREAM[usize::from(self.total_ids > MANY_IDS)];
        for (source, agent) in &mut self.agents {
            if agent.streaming
                && agent.coverage().doubt.is_none()
                && let Some(start) = agent.ids.start_of_newest(kept)
            {
                let passed = agent.recent.stream_time();
                let passed = passed.and_then(|time| time.checked_sub(CLOCK_MARGIN).ok());
                let since = passed.map(|passed| passed.min(start));
                if since > agent.coverage().since {
                    agent.coverage().since = since;
                    self.unsaved.insert(source.clone());
                }
            }
        }
        if self.total_ids > MOST_IDS {
            self.give_up_oldest_ids();
        }
        std::mem::take(&mut self.unsaved)
    }

    /// Each agent with more than the average gives up its oldest quarter.
    fn give_up_oldest_ids(&mut self) {
        let average = self.total_ids / self.agents.len();
        for (source, agent) in &mut self.agents {
            let count = agent.ids.len();
            let start = agent.ids.start_of_newest(count - count / 4);
            if let Some(start) = start.filter(|_| count >= average) {
                let coverage = agent.recent.coverage();
                coverage.since = coverage.since.max(Some(start));
                self.unsaved.insert(source.clone());
                if !agent.streaming || coverage.doubt.is_some() {
                    let agent = &agent.recent.agent;
                    warn!(agent, before = %start, "too many messages to compare with history; the oldest go unchecked");
                }
            }
        }
    }
}
