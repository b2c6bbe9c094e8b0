//! Saves the [`DedupeCache`] in the broker, and restores it for the next leader.
//!
//! A checkpoint saves each agent's record and message ids, and then the end offsets of the events' log.
//! Whatever was stored after those offsets, a successor reads back from the log itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, OnceCell, oneshot};
use tokio::time::{Instant, sleep};
use tracing::info;

use super::agent_record::{MAX_KEPT, RecentEvent};
use super::dedupe_cache::DedupeCache;
use super::fingerprints::{Fingerprint, MAX_REMEMBERED};
use super::message_ids::IdPage;
use crate::bridge::bookmark::saved_offsets;
use crate::bridge::state::{self, agent_key};
use crate::bridge::term::Term;
use crate::broker::{Detail, Offsets, Result, SeekPosition};
use crate::model::api::Transport;
use crate::model::destination::Destination;
use crate::model::event::Event;
use crate::relay::source::Halted;
use crate::util::clock;

const OFFSETS: &str = "events";
const RECENT: &str = "recent";
const MESSAGE_IDS: &str = "messages";
const CHECKPOINT_EVERY: Duration = Duration::from_secs(5);
const SAVES_AT_ONCE: usize = 32;
/// Covers Relay's retries of a webhook.
const WEBHOOK_REPEATS_WITHIN: Duration = Duration::from_secs(3600);

pub struct Checkpointer {
    term: Arc<Term>,
    cache: Mutex<DedupeCache>,
    changed: Notify,
    /// Who waits for the next checkpoint.
    waiting: Mutex<Vec<oneshot::Sender<()>>>,
    urgent: Notify,
    ids_loaded: OnceCell<()>,
}

impl Checkpointer {
    /// Learns what earlier leaders have stored. They must have stopped writing.
    pub async fn take_over(term: Arc<Term>) -> Result<Self> {
        let checkpointer = Self {
            cache: Mutex::new(DedupeCache::new(
                term.state.take_all(RECENT)?,
                term.state.take_all(MESSAGE_IDS)?,
                term.state.receipt(),
            )),
            changed: Notify::new(),
            waiting: Mutex::default(),
            urgent: Notify::new(),
            ids_loaded: OnceCell::new(),
            term,
        };
        let started = Instant::now();
        let end = checkpointer.seek(SeekPosition::End).await?;
        let checkpoint = match saved_offsets(&checkpointer.term.state, OFFSETS, &end)? {
            Some(offsets) => offsets,
            None => checkpointer.seek_capped(SeekPosition::Start, &end).await?,
        };
        // If the log has gone back, new events would soon make the old offsets look right again.
        checkpointer.save_offsets(&checkpoint).await?;
        let mut events = 0;
        if let Some(position) = checkpointer.oldest_possible_original() {
            events += checkpointer.read_ids(position, &checkpoint).await?;
            match position {
                SeekPosition::At(time) => checkpointer.cache().complete_since = Some(time),
                _ => drop(checkpointer.ids_loaded.set(())),
            }
        }
        events += checkpointer.read_since_checkpoint(&checkpoint, &end).await?;
        info!(events, ms = started.elapsed().as_millis() as u64, "read the broker back");
        checkpointer.note_change();
        Ok(checkpointer)
    }

    pub fn cache(&self) -> MutexGuard<'_, DedupeCache> {
        self.cache.lock()
    }

    /// Asks for a checkpoint soon.
    pub fn note_change(&self) {
        self.changed.notify_one();
    }

    /// Where in the log the first copy of a repeated event may lie, if before the checkpoint.
    fn oldest_possible_original(&self) -> Option<SeekPosition> {
        let (registry, now) = (&self.term.registry, clock::now());
        let mut position = None;
        if registry.agents().any(|registered| registered.config.webhook_secrets.is_some()) {
            position = now.checked_sub(WEBHOOK_REPEATS_WITHIN).ok().map(SeekPosition::At);
        }
        for record in self.cache().records() {
            let Some(registered) = record.agent.as_ref().and_then(|name| registry.find(name))
            else {
                continue;
            };
            // Webhooks repeat what was polled up to a day before, and may come before the token
            // has been identified.
            let polled = record.transport == Some(Transport::Poll);
            if record.expects_old_events() || polled && registered.config.webhook_secrets.is_some()
            {
                record.expect_old_events(now);
                position = Some(SeekPosition::Start);
            }
        }
        position
    }

    fn events(&self) -> &Destination {
        &self.term.destinations().events
    }

    async fn seek(&self, position: SeekPosition) -> Result<Offsets> {
        self.term.session.offsets(self.events(), position).await
    }

    /// Seeks to `position`, or later if more events lie before `until` than the cache holds.
    async fn seek_capped(&self, position: SeekPosition, until: &Offsets) -> Result<Offsets> {
        let from = self.seek(position).await?;
        Ok(from.at_most(MAX_REMEMBERED as u64, until))
    }

    async fn read_ids(&self, position: SeekPosition, until: &Offsets) -> Result<u64> {
        self.cache().fingerprints.widen();
        let from = self.seek_capped(position, until).await?;
        let read =
            self.term.session.read(self.events(), (&from, until), Detail::Headers, |stored| {
                if let Some(attributes) = stored.message.attributes {
                    let fingerprint = Fingerprint::of(&attributes.source, &attributes.id);
                    self.cache().fingerprints.insert(fingerprint);
                }
            });
        read.await
    }

    /// Partitions are read in no common order, so each agent's newest are picked by time.
    async fn read_since_checkpoint(&self, checkpoint: &Offsets, end: &Offsets) -> Result<u64> {
        let mut newest: BTreeMap<Arc<str>, Vec<(Timestamp, RecentEvent)>> = BTreeMap::new();
        let read =
            self.term.session.read(self.events(), (checkpoint, end), Detail::Whole, |stored| {
                let Ok(event) = Event::parse(stored.message.body) else {
                    return;
                };
                let agent = stored.message.attributes.unwrap_or_default().agent;
                self.term.recent_writers.note(&agent, &event);
                let key = self.cache().key_of(&event, &agent);
                self.cache().fingerprints.insert(key.entry.event);
                self.cache().remember_message(&key);
                if !key.is_out_of_band() {
                    let entries = newest.entry(key.source).or_default();
                    entries.push((stored.time.unwrap_or_else(clock::now), key.entry));
                    if entries.len() > 2 * MAX_KEPT {
                        entries.sort_by_key(|(time, _)| *time);
                        entries.drain(..MAX_KEPT);
                    }
                }
            });
        let count = read.await?;
        let mut cache = self.cache();
        for (source, mut entries) in newest {
            entries.sort_by_key(|(time, _)| *time);
            let record = &mut cache.agent_for_update(&source).record;
            // A checkpoint's records are newer than its offsets, so the two overlap.
            entries.retain(|(_, entry)| !record.contains(entry.event));
            entries.into_iter().for_each(|(time, entry)| record.remember(entry, time));
        }
        Ok(count)
    }

    /// Reads back the ids of as many events as the cache holds, for when repeats of old ones are
    /// about to come. Once per term is enough.
    pub async fn load_ids(&self) -> Result<()> {
        let load = || async {
            let end = self.seek(SeekPosition::End).await?;
            self.read_ids(SeekPosition::Start, &end).await.map(drop)
        };
        self.ids_loaded.get_or_try_init(load).await.copied()
    }

    pub fn has_loaded_ids(&self) -> bool {
        self.ids_loaded.initialized()
    }

    /// Waits until the changes so far are saved. The caller does not checkpoint itself, because it
    /// may be cancelled, and the next checkpoint would then skip the records that it had taken.
    pub async fn saved(&self) -> std::result::Result<(), Halted> {
        let (sender, saved) = oneshot::channel();
        self.waiting.lock().push(sender);
        self.urgent.notify_one();
        let saved = self.term.stop.run_until_cancelled(saved).await;
        saved.and_then(|saved| saved.ok()).ok_or(Halted)
    }

    /// Waits until the writes that have begun are over.
    pub async fn wait_for_open_writes(&self) {
        let begun = std::mem::take(&mut self.cache().writes);
        begun.close();
        // The next caller waits for these too.
        let earlier = begun.clone();
        self.cache().writes.spawn(async move { earlier.wait().await });
        begun.wait().await;
    }

    /// Makes a checkpoint a little after each change, until the term is stopped.
    pub async fn keep_checkpointing(&self) -> Result<()> {
        let due = || async {
            tokio::select! {
                biased;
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
        let offsets = self.seek(SeekPosition::End).await?;
        // An event may lie before these offsets while its confirmation is still on the way.
        self.wait_for_open_writes().await;

        let unsaved = self.cache().take_unsaved();
        stream::iter(unsaved)
            .map(|source| self.save_agent(source))
            .buffer_unordered(SAVES_AT_ONCE)
            .try_collect::<()>()
            .await?;
        self.save_offsets(&offsets).await
    }

    async fn save_offsets(&self, offsets: &Offsets) -> Result<()> {
        let state = &self.term.state;
        if state.get(OFFSETS)?.unwrap_or_else(Offsets::default) != *offsets {
            state.put(OFFSETS, offsets).await?;
        }
        Ok(())
    }

    async fn save_agent(&self, source: Arc<str>) -> Result<()> {
        let saving = self.cache().agent(&source).saving.clone();
        let _saving = saving.lock().await;
        self.save_message_ids(&source).await?;
        self.save_record(&source).await
    }

    /// Saves what a successor must know of the agent's events so far, and cannot read back. Never
    /// cancelled while the term goes on.
    pub async fn save_before_acknowledging(&self, source: &str) -> Result<()> {
        let saving = self.cache().agent(source).saving.clone();
        let _saving = saving.lock().await;
        self.save_message_ids(source).await?;
        if self.cache().agent(source).start_is_unsaved {
            self.save_record(source).await?;
        }
        Ok(())
    }

    async fn save_record(&self, source: &str) -> Result<()> {
        let (record, since) = {
            let mut cache = self.cache();
            let agent = cache.agent(source);
            (state::encode(&agent.record), agent.coverage().since)
        };
        self.term.state.save(&agent_key(RECENT, source), record).await?;
        if let Some(since) = since {
            let mut cache = self.cache();
            let agent = cache.agent(source);
            agent.start_is_unsaved = false;
            // Only now: a successor needs the ids from the saved time on.
            agent.ids.remove_before(since);
        }
        Ok(())
    }

    async fn save_message_ids(&self, source: &str) -> Result<()> {
        let (others, first) = self.cache().agent(source).ids.take_unsaved(source);
        for pages in [others, first.into_iter().collect()] {
            stream::iter(pages)
                .map(|page| self.save_page(page))
                .buffer_unordered(SAVES_AT_ONCE)
                .try_collect::<()>()
                .await?;
        }
        Ok(())
    }

    async fn save_page(&self, page: IdPage) -> Result<()> {
        let key = format!("{}.{}", agent_key(MESSAGE_IDS, &page.source), page.number);
        self.term.state.save(&key, state::encode(&page)).await
    }
}
