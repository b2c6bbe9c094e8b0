//! Carries the leader's [`Memory`] over to the next leader.
//!
//! A checkpoint saves each agent's record and message ids, and then a mark in the events' log.
//! Whatever was stored after the mark, a successor reads back from the log itself.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, OnceCell, oneshot};
use tokio::time::{Instant, sleep};
use tracing::info;

use super::memory::Memory;
use super::message_ids::Page;
use super::recent::{Entry, MOST_KEPT};
use super::seen::{Fingerprint, MOST_REMEMBERED};
use crate::broker::Destination::Events;
use crate::broker::{Detail, Mark, Moment, Result};
use crate::config::Transport;
use crate::event::Event;
use crate::source::Halted;
use crate::state::{self, agent_key};
use crate::term::Term;

const MARK: &str = "events";
const RECENT: &str = "recent";
const MESSAGE_IDS: &str = "messages";
const CHECKPOINT_EVERY: Duration = Duration::from_secs(5);
const SAVES_AT_ONCE: usize = 32;
/// Covers Relay's retries of a webhook.
const WEBHOOK_REPEATS_WITHIN: Duration = Duration::from_secs(3600);

pub struct Ledger {
    term: Arc<Term>,
    memory: Mutex<Memory>,
    changed: Notify,
    /// Who waits for the next checkpoint.
    waiting: Mutex<Vec<oneshot::Sender<()>>>,
    urgent: Notify,
    recalled: OnceCell<()>,
}

impl Ledger {
    /// Learns what earlier leaders have stored. They must have stopped writing.
    pub async fn take_over(term: Arc<Term>) -> Result<Self> {
        let ledger = Self {
            memory: Mutex::new(Memory::new(
                term.state.take_all(RECENT)?,
                term.state.take_all(MESSAGE_IDS)?,
            )),
            changed: Notify::new(),
            waiting: Mutex::default(),
            urgent: Notify::new(),
            recalled: OnceCell::new(),
            term,
        };
        let (started, session) = (Instant::now(), &ledger.term.session);
        let end = session.mark(Events, Moment::End).await?;
        let checkpoint = match ledger.term.state.get::<Mark>(MARK)? {
            Some(mark) => mark.within(&end),
            None => ledger.capped(Moment::Start, &end).await?,
        };
        // If the log has gone back, new events would soon make the old mark look right again.
        ledger.save_mark(&checkpoint).await?;
        let mut events = 0;
        if let Some(moment) = ledger.repeats_reach_back_to() {
            events += ledger.read_ids(moment, &checkpoint).await?;
            match moment {
                Moment::At(time) => ledger.memory().whole_since = Some(time),
                _ => drop(ledger.recalled.set(())),
            }
        }
        events += ledger.read_since_checkpoint(&checkpoint, &end).await?;
        info!(
            events,
            ms = started.elapsed().as_millis() as u64,
            "read the broker back"
        );
        ledger.note_change();
        Ok(ledger)
    }

    pub fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock()
    }

    /// Asks for a checkpoint soon.
    pub fn note_change(&self) {
        self.changed.notify_one();
    }

    /// How far before the checkpoint a repeat's original may lie.
    fn repeats_reach_back_to(&self) -> Option<Moment> {
        let (roster, now) = (&self.term.roster, Timestamp::now());
        let mut moment = None;
        if roster
            .members
            .iter()
            .any(|member| member.config.webhook_secrets.is_some())
        {
            moment = now.checked_sub(WEBHOOK_REPEATS_WITHIN).ok().map(Moment::At);
        }
        for recent in self.memory().records() {
            let Some(member) = recent.agent.as_ref().and_then(|name| roster.find(name)) else {
                continue;
            };
            // Webhooks repeat what was polled up to a day before, and may come before the token
            // has been identified.
            let polled = recent.transport == Some(Transport::Poll);
            if recent.expects_old_events() || polled && member.config.webhook_secrets.is_some() {
                recent.expect_old_events(now);
                moment = Some(Moment::Start);
            }
        }
        moment
    }

    async fn capped(&self, moment: Moment, until: &Mark) -> Result<Mark> {
        let from = self.term.session.mark(Events, moment).await?;
        Ok(from.at_most(MOST_REMEMBERED as u64, until))
    }

    async fn read_ids(&self, moment: Moment, until: &Mark) -> Result<u64> {
        self.memory().seen.widen();
        let from = self.capped(moment, until).await?;
        let read = (self.term.session).read(Events, (&from, until), Detail::Headers, |stored| {
            if let Some(attributes) = stored.message.attributes {
                let fingerprint = Fingerprint::of(&attributes.source, &attributes.id);
                self.memory().seen.insert(fingerprint);
            }
        });
        read.await
    }

    /// Partitions are read in no common order, so each agent's newest are picked by time.
    async fn read_since_checkpoint(&self, checkpoint: &Mark, end: &Mark) -> Result<u64> {
        let mut newest: HashMap<Arc<str>, Vec<(Timestamp, Entry)>> = HashMap::new();
        let read = (self.term.session).read(Events, (checkpoint, end), Detail::Whole, |stored| {
            let Ok(event) = Event::parse(stored.message.body) else {
                return;
            };
            let agent = stored.message.attributes.unwrap_or_default().agent;
            let trace = self.memory().trace(&event, &agent);
            self.memory().seen.insert(trace.entry.event);
            self.memory().remember_message(&trace);
            if !trace.is_late() {
                let entries = newest.entry(trace.source).or_default();
                entries.push((stored.time.unwrap_or_else(Timestamp::now), trace.entry));
                if entries.len() > 2 * MOST_KEPT {
                    entries.sort_by_key(|(time, _)| *time);
                    entries.drain(..MOST_KEPT);
                }
            }
        });
        let count = read.await?;
        let mut memory = self.memory();
        for (source, mut entries) in newest {
            entries.sort_by_key(|(time, _)| *time);
            let recent = &mut memory.change(&source).recent;
            // A checkpoint's records are newer than its mark, so the two overlap.
            entries.retain(|(_, entry)| !recent.contains(entry.event));
            entries
                .into_iter()
                .for_each(|(time, entry)| recent.remember(entry, time));
        }
        Ok(count)
    }

    /// Reads back as many events as memory holds, for when repeats of old ones are about to come.
    /// Once is enough: from then on, memory keeps up.
    pub async fn recall(&self) -> Result<()> {
        let recall = || async {
            let end = self.term.session.mark(Events, Moment::End).await?;
            self.read_ids(Moment::Start, &end).await.map(drop)
        };
        self.recalled.get_or_try_init(recall).await.copied()
    }

    pub fn has_recalled(&self) -> bool {
        self.recalled.initialized()
    }

    /// Waits until the changes so far are saved. Callers get cancelled, and a checkpoint that broke
    /// off would let the next one move the mark over events that no saved record lists.
    pub async fn saved(&self) -> std::result::Result<(), Halted> {
        let (sender, saved) = oneshot::channel();
        self.waiting.lock().push(sender);
        self.urgent.notify_one();
        let saved = self.term.stop.run_until_cancelled(saved).await;
        saved.and_then(|saved| saved.ok()).ok_or(Halted)
    }

    /// Waits until the writes that have begun are over.
    pub async fn writes_so_far(&self) {
        let begun = std::mem::take(&mut self.memory().writes);
        begun.close();
        // The next caller waits for these too.
        let earlier = begun.clone();
        (self.memory().writes).spawn(async move { earlier.wait().await });
        begun.wait().await;
    }

    /// Makes a checkpoint a little after each change, until the term is stopped.
    pub async fn keep_checkpointing(&self) -> Result<()> {
        let due = || async {
            tokio::select! {
                () = self.urgent.notified() => {}
                () = self.changed.notified().then(|()| sleep(CHECKPOINT_EVERY)) => {}
            }
        };
        while self.term.stop.run_until_cancelled(due()).await.is_some() {
            let waiting = std::mem::take(&mut *self.waiting.lock());
            self.checkpoint().await?;
            for waiter in waiting {
                waiter.send(()).ok();
            }
        }
        Ok(())
    }

    /// Never twice at once, and never cancelled while the term goes on.
    pub async fn checkpoint(&self) -> Result<()> {
        let mark = self.term.session.mark(Events, Moment::End).await?;
        // An event may lie before the mark while its confirmation is still on the way.
        self.writes_so_far().await;

        let unsaved = self.memory().take_unsaved();
        stream::iter(unsaved)
            .map(|source| self.save_agent(source))
            .buffer_unordered(SAVES_AT_ONCE)
            .try_collect::<()>()
            .await?;
        self.save_mark(&mark).await
    }

    async fn save_mark(&self, mark: &Mark) -> Result<()> {
        let state = &self.term.state;
        if state.get(MARK)?.unwrap_or_else(Mark::default) != *mark {
            state.put(MARK, mark).await?;
        }
        Ok(())
    }

    async fn save_agent(&self, source: Arc<str>) -> Result<()> {
        let saving = self.memory().agent(&source).saving.clone();
        let _saving = saving.lock().await;
        self.save_message_ids(&source).await?;
        self.save_record(&source).await
    }

    /// Saves what a successor must know of the agent's events so far, and cannot read back. Never
    /// cancelled while the term goes on.
    pub async fn save_before_acknowledging(&self, source: &str) -> Result<()> {
        let saving = self.memory().agent(source).saving.clone();
        let _saving = saving.lock().await;
        self.save_message_ids(source).await?;
        if self.memory().agent(source).start_is_unsaved {
            self.save_record(source).await?;
        }
        Ok(())
    }

    async fn save_record(&self, source: &str) -> Result<()> {
        let (record, since) = {
            let mut memory = self.memory();
            let agent = memory.agent(source);
            (state::encode(&agent.recent), agent.coverage().since)
        };
        (self.term.state.save(&agent_key(RECENT, source), record)).await?;
        if let Some(since) = since {
            let mut memory = self.memory();
            let agent = memory.agent(source);
            agent.start_is_unsaved = false;
            // Only now: a successor needs the ids from the saved time on.
            agent.ids.remove_before(since);
        }
        Ok(())
    }

    async fn save_message_ids(&self, source: &str) -> Result<()> {
        let (others, first) = self.memory().agent(source).ids.take_unsaved(source);
        for pages in [others, first.into_iter().collect()] {
            stream::iter(pages)
                .map(|page| self.save_page(page))
                .buffer_unordered(SAVES_AT_ONCE)
                .try_collect::<()>()
                .await?;
        }
        Ok(())
    }

    async fn save_page(&self, page: Page) -> Result<()> {
        let key = format!("{}.{}", agent_key(MESSAGE_IDS, &page.source), page.number);
        self.term.state.save(&key, state::encode(&page)).await
    }
}
