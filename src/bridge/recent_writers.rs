//! The conversations in which a person has written lately. Their commands go first.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashSet;
use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use xxhash_rust::xxh3::xxh3_64;

use super::state::{self, State};
use crate::broker::{BrokerError, Result};
use crate::model::event::Event;
use crate::util::clock;
use crate::util::elapsed::elapsed;

const KEY: &str = "writers";
/// A conversation is remembered for the rest of its generation, and for the next one.
const GENERATION: Duration = Duration::from_secs(5 * 60);
const MAX_PER_GENERATION: usize = 50_000;
const MAX_SAVED: usize = 512;
const MAX_UNREAD: usize = 4096;
const SAVE_EVERY: Duration = Duration::from_millis(500);

/// The same in any letter case, since Relay may read an id in either.
pub fn name_hash(name: &str) -> u64 {
    match name.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        true => xxh3_64(name.as_bytes()),
        false => xxh3_64(name.to_lowercase().as_bytes()),
    }
}

#[derive(Default)]
pub struct RecentWriters {
    generations: Mutex<Generations>,
    noted: Notify,
    save_wanted: Notify,
    saving: tokio::sync::Mutex<()>,
}

/// Half of each [`name_hash`] is enough: a collision only lets one conversation go early.
#[derive(Default)]
struct Generations {
    current: HashSet<u32>,
    previous: HashSet<u32>,
    began_at: Option<Instant>,
    newest: VecDeque<u32>,
    has_changed: bool,
    unread: Vec<(u64, u64)>,
}

#[derive(Serialize, Deserialize)]
struct SavedWriters {
    time: Timestamp,
    conversations: VecDeque<u32>,
}

impl RecentWriters {
    pub fn load(state: &State) -> Result<Self> {
        let saved = state.get::<SavedWriters>(KEY)?;
        let saved = saved.filter(|saved| elapsed(saved.time, clock::now()) < GENERATION);
        let writers = Self::default();
        if let Some(SavedWriters { conversations, .. }) = saved {
            let mut generations = writers.generations();
            generations.previous = conversations.iter().copied().collect();
            generations.newest = conversations;
        }
        Ok(writers)
    }

    /// Ignores all but a person's message.
    pub fn note(&self, agent: &str, event: &Event) {
        let is_by_person =
            event.message_id.is_some() && event.sender_kind.as_deref() != Some("agent");
        let Some(conversation) = event.conversation.as_deref().filter(|_| is_by_person) else {
            return;
        };
        let (hash, mut generations) = (name_hash(conversation), self.generations());
        generations.current.insert(hash as u32);
        if generations.newest.back() != Some(&(hash as u32)) {
            if generations.newest.len() >= MAX_SAVED {
                generations.newest.pop_front();
            }
            generations.newest.push_back(hash as u32);
        }
        generations.has_changed = true;
        if generations.unread.len() < MAX_UNREAD {
            generations.unread.push((name_hash(agent), hash));
            self.noted.notify_one();
        }
    }

    pub fn contains(&self, conversation: u64) -> bool {
        self.generations().contains(conversation as u32)
    }

    /// Waits until [`Self::take_unread`] may have something. Cancel-safe.
    pub async fn noted(&self) {
        self.noted.notified().await;
    }

    /// The hashes of agent and conversation that were noted since the last call, sorted.
    pub fn take_unread(&self) -> Vec<(u64, u64)> {
        let mut unread = std::mem::take(&mut self.generations.lock().unread);
        unread.sort_unstable();
        unread.dedup();
        unread
    }

    fn generations(&self) -> MutexGuard<'_, Generations> {
        let mut generations = self.generations.lock();
        let age = generations.began_at.get_or_insert_with(Instant::now).elapsed();
        if age >= GENERATION || generations.current.len() >= MAX_PER_GENERATION {
            let ended = std::mem::take(&mut generations.current);
            generations.previous = if age < GENERATION * 2 { ended } else { HashSet::default() };
            generations.began_at = Some(Instant::now());
        }
        generations
    }

    /// The next leader needs them only while a reply could be stuck behind other conversations.
    pub fn save_soon(&self) {
        self.save_wanted.notify_one();
    }

    /// Runs until a write fails.
    pub async fn keep_saving(&self, state: &State) -> BrokerError {
        loop {
            self.save_wanted.notified().await;
            if let Err(error) = self.save(state).await {
                return error;
            }
            sleep(SAVE_EVERY).await;
        }
    }

    pub async fn save(&self, state: &State) -> Result<()> {
        let _saving = self.saving.lock().await;
        let conversations = {
            let mut generations = self.generations();
            if !std::mem::take(&mut generations.has_changed) {
                return Ok(());
            }
            generations.newest.iter().copied().filter(|&it| generations.contains(it)).collect()
        };
        state.save(KEY, state::encode(&SavedWriters { time: clock::now(), conversations })).await
    }
}

impl Generations {
    fn contains(&self, conversation: u32) -> bool {
        self.current.contains(&conversation) || self.previous.contains(&conversation)
    }
}
