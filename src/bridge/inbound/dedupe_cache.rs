//! The dedupe cache: which events and messages the leader knows the broker to hold.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use tokio_util::task::TaskTracker;
use tracing::warn;

use super::agent_record::{AgentRecord, RecentEvent};
use super::coverage::{CLOCK_MARGIN, Coverage};
use super::fingerprints::FingerprintSet;
use super::message_ids::{IdPage, MessageId, MessageIds};
use crate::broker::Receipt;
use crate::model::event::{self, Event};
use crate::util::clock;

/// Message ids for all agents together, at 16 bytes each.
const MAX_IDS: usize = 2_000_000;
/// Past this many, the agents that hold the most are checked early, or keep fewer.
const MANY_IDS: usize = MAX_IDS / 4;
/// How many ids an agent on a socket or poll keeps: normally, and past [`MANY_IDS`].
const IDS_PER_STREAM: [usize; 2] = [65_536, 256];

pub struct DedupeCache {
    /// Covers every event in the cache: each was confirmed by the broker, or read back from it.
    receipt: Receipt,
    pub fingerprints: FingerprintSet,
    /// `fingerprints` has had every event that was stored from this time on.
    pub complete_since: Option<Timestamp>,
    /// By source.
    agents: HashMap<Arc<str>, AgentCache>,
    /// By agent name: the source to keep its record under, if not that of its events.
    aliases: HashMap<String, String>,
    /// The sources whose records the broker does not have yet.
    unsaved: HashSet<Arc<str>>,
    /// Message ids of all agents, as of the last checkpoint.
    total_ids: usize,
    /// Tracks the writes begun since the last checkpoint.
    pub writes: TaskTracker,
}

pub struct AgentCache {
    pub record: AgentRecord,
    pub ids: MessageIds,
    /// `coverage.since` was just set for the first time. Until it is saved, a successor could not
    /// tell older history from missed messages.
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

impl AgentCache {
    fn new(source: &str) -> Self {
        Self {
            record: AgentRecord::new(source),
            ids: MessageIds::default(),
            start_is_unsaved: false,
            saving: Arc::default(),
            streaming: false,
            migrated: false,
            parked: 0,
        }
    }

    pub fn coverage(&mut self) -> &mut Coverage {
        self.record.coverage()
    }

    /// Whether no earlier leader has acknowledged an event for this agent.
    pub fn is_new(&mut self) -> bool {
        let coverage = self.record.coverage();
        coverage.since.is_none() && coverage.acked_through.is_none()
    }

    /// At a first start, messages from before `time` are not the bridge's to deliver.
    pub fn start_coverage(&mut self, time: impl FnOnce() -> Option<Timestamp>) {
        let coverage = self.record.coverage();
        if coverage.since.is_none() && coverage.open_gap.is_none() {
            coverage.since = time();
            self.start_is_unsaved = coverage.since.is_some();
        }
    }
}

/// What the cache needs to know of an event.
pub struct DedupeKey {
    pub source: Arc<str>,
    pub entry: RecentEvent,
    pub message: Option<MessageId>,
    /// The event is among the agent's first ever, and its acknowledgement waits for `since` to be saved.
    pub starts_coverage: bool,
    /// The event is backfilled or redriven. Relay will not replay it, so it must not push those that
    /// Relay may replay off the agent's record.
    out_of_band: bool,
}

impl DedupeKey {
    pub fn out_of_band(mut self, is: bool) -> Self {
        self.out_of_band |= is;
        self
    }

    pub fn is_out_of_band(&self) -> bool {
        self.out_of_band
    }
}

impl DedupeCache {
    pub fn new(records: Vec<AgentRecord>, pages: Vec<IdPage>, receipt: Receipt) -> Self {
        let mut cache = Self {
            receipt,
            fingerprints: FingerprintSet::default(),
            complete_since: None,
            agents: HashMap::default(),
            aliases: HashMap::default(),
            unsaved: HashSet::default(),
            total_ids: 0,
            writes: TaskTracker::new(),
        };
        // First, so that a migration adds to them.
        for page in pages {
            cache.agent(&page.source.clone()).ids.load(page);
        }
        for mut record in records {
            if let Some(name) = record.agent.clone().filter(|_| record.by_handle) {
                cache.aliases.insert(name, record.source.clone());
            }
            let (source, migrated) = (record.source.clone(), record.migrate(clock::now()));
            let agent = match migrated {
                Some(_) => cache.agent_for_update(&source),
                None => cache.agent(&source),
            };
            migrated.iter().flatten().for_each(|&id| agent.ids.insert(id));
            (agent.record, agent.migrated) = (record, migrated.is_some());
            if let Some(since) = agent.coverage().since {
                agent.ids.remove_before(since);
            }
        }
        cache
    }

    /// Early API revisions give an agent only a handle. Its events are then deduplicated under that
    /// handle's source, the `alias`.
    pub fn set_alias(&mut self, name: &str, alias: Option<&str>) {
        if let Some(former) = self.aliases.remove(name) {
            self.agent_for_update(&former).record.by_handle = false;
        }
        if let Some(alias) = alias {
            self.agent_for_update(alias).record.by_handle = true;
            self.aliases.insert(name.to_owned(), alias.to_owned());
        }
    }

    pub fn key_of(&self, event: &Event, agent: &str) -> DedupeKey {
        let source = self.aliases.get(agent).unwrap_or(&event.source).as_str();
        let known = self.agents.get_key_value(source);
        let entry = RecentEvent::of(event);
        DedupeKey {
            source: known.map_or_else(|| source.into(), |(source, _)| source.clone()),
            message: entry.message_id(event.conversation.as_deref()),
            starts_coverage: false,
            out_of_band: event.event_type == event::BACKFILLED,
            entry: match event.event_type.as_str() {
                event::GAP => entry.without_time(),
                _ => entry,
            },
        }
    }

    fn record(&self, key: &DedupeKey) -> Option<&AgentRecord> {
        self.agents.get(&key.source).map(|agent| &agent.record)
    }

    fn is_listed(&self, key: &DedupeKey) -> bool {
        self.record(key).is_some_and(|record| record.contains(key.entry.event))
    }

    /// `Some` if the event is a repeat.
    pub fn receipt_for(&self, key: &DedupeKey) -> Option<Receipt> {
        let is_stored = self.fingerprints.contains(key.entry.event) || self.is_listed(key);
        is_stored.then_some(self.receipt)
    }

    /// Whether the event is too old for the cache, so that only the log can tell if it is a repeat.
    pub fn may_have_forgotten(&self, key: &DedupeKey) -> bool {
        let too_old = |created| {
            self.record(key).is_some_and(|record| record.may_have_dropped(created))
                && self.complete_since.is_none_or(|since| created < since)
        };
        !key.out_of_band
            && key.entry.created_at().is_some_and(too_old)
            && self.receipt_for(key).is_none()
    }

    pub fn remember(&mut self, key: &DedupeKey, now: Timestamp) {
        self.fingerprints.insert(key.entry.event);
        let agent = self.remember_message(key);
        if !key.out_of_band {
            agent.record.remember(key.entry, now);
        }
    }

    /// Notes a repeat: it is now among the events that Relay may replay, however old it is.
    pub fn refresh(&mut self, key: &DedupeKey, now: Timestamp) {
        match self.is_listed(key) {
            // A checkpoint that broke off may have saved the list and not the ids.
            true => _ = self.remember_message(key),
            false => self.remember(key, now),
        }
    }

    /// Keeps a history check from counting the event's message as missed.
    pub fn remember_message(&mut self, key: &DedupeKey) -> &mut AgentCache {
        let agent = self.agent_for_update(&key.source);
        if let Some(id) = key.message {
            agent.ids.insert(id);
        }
        agent
    }

    /// An agent's entry, for a change that the next checkpoint will save.
    pub fn agent_for_update(&mut self, source: &str) -> &mut AgentCache {
        if !self.unsaved.contains(source) {
            self.unsaved.insert(source.into());
        }
        self.agent(source)
    }

    pub fn agent(&mut self, source: &str) -> &mut AgentCache {
        let known = self.agents.get_key_value(source);
        let key = known.map_or_else(|| source.into(), |(source, _)| source.clone());
        self.agents.entry(key).or_insert_with(|| AgentCache::new(source))
    }

    pub fn records(&mut self) -> impl Iterator<Item = &mut AgentRecord> {
        self.agents.values_mut().map(|agent| &mut agent.record)
    }

    /// Whether a check of all its chats should come early, to let go of the agent's ids.
    pub fn holds_many_ids(&mut self, source: &str) -> bool {
        let average = self.total_ids / self.agents.len().max(1);
        self.total_ids > MANY_IDS && self.agent(source).ids.len() >= average
    }

    /// The sources to save. Keeps the message ids within their limits by moving each agent's
    /// coverage forward; the ids go once that is saved.
    pub fn take_unsaved(&mut self) -> BTreeSet<Arc<str>> {
        self.total_ids = self.agents.values().map(|agent| agent.ids.len()).sum();
        let kept = IDS_PER_STREAM[usize::from(self.total_ids > MANY_IDS)];
        for (source, agent) in &mut self.agents {
            if agent.streaming
                && agent.coverage().open_gap.is_none()
                && let Some(start) = agent.ids.start_of_newest(kept)
            {
                let passed = agent.record.stream_time();
                let passed = passed.and_then(|time| time.checked_sub(CLOCK_MARGIN).ok());
                let since = passed.map(|passed| passed.min(start));
                if since > agent.coverage().since {
                    agent.coverage().since = since;
                    self.unsaved.insert(source.clone());
                }
            }
        }
        if self.total_ids > MAX_IDS {
            self.give_up_oldest_ids();
        }
        self.unsaved.drain().collect()
    }

    /// Each agent with more than the average gives up its oldest quarter.
    fn give_up_oldest_ids(&mut self) {
        let average = self.total_ids / self.agents.len();
        for (source, agent) in &mut self.agents {
            let count = agent.ids.len();
            let start = agent.ids.start_of_newest(count - count / 4);
            if let Some(start) = start.filter(|_| count >= average) {
                let coverage = agent.record.coverage();
                coverage.since = coverage.since.max(Some(start));
                self.unsaved.insert(source.clone());
                if !agent.streaming || coverage.open_gap.is_some() {
                    let agent = &agent.record.agent;
                    warn!(agent, before = %start, "too many messages to compare with history; the oldest go unchecked");
                }
            }
        }
    }
}
