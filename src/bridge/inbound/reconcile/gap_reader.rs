//! Reading history for a gap that Relay has reported, while live events wait.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep, timeout};

use super::check::{relay_time, start_of};
use super::compare::{Comparison, MissingMessages};
use super::staged_events::PAGE_BYTES;
use crate::bridge::inbound::agent_feed::AgentFeed;
use crate::bridge::inbound::history_limits::{HistoryThrottle, REQUESTS_AT_ONCE};
use crate::relay::{Chat, ErrorKind, RelayError};

/// What is not read by then is read later, beside the live events.
const LIVE_EVENTS_WAIT_FOR: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Prefetch<'a> {
    /// Relay's time when the reading began. `None` if the chats could not be listed.
    pub until: Option<Timestamp>,
    /// Backfill events for every message that is not stored, each chat's oldest first.
    pub events: Vec<Bytes>,
    /// The room that they take among the staged events of all agents.
    pub room: Vec<SemaphorePermit<'a>>,
    /// The chats that have to be read again.
    pub to_reread: Vec<Chat>,
    /// The ids of the chats that Relay has refused, or has failed to show.
    pub unreadable: HashSet<String>,
    /// When each read in progress began, by chat id.
    reading: HashMap<String, Instant>,
}

pub async fn prefetch(feed: &AgentFeed) -> Prefetch<'_> {
    let (prefetch, done) = (Mutex::default(), Mutex::default());
    let read = timeout(LIVE_EVENTS_WAIT_FOR, read(feed, &prefetch, &done));
    read.await.ok();
    let (mut prefetch, done): (Prefetch, HashSet<String>) =
        (prefetch.into_inner(), done.into_inner());
    let hanging =
        prefetch.reading.drain().filter(|(_, since)| since.elapsed() > LIVE_EVENTS_WAIT_FOR / 2);
    prefetch.unreadable.extend(hanging.map(|(id, _)| id));
    prefetch.to_reread.retain(|chat| !done.contains(&chat.id));
    prefetch
}

/// Records its progress as it goes, since it may be cut short.
async fn read<'a>(
    feed: &'a AgentFeed,
    prefetch: &Mutex<Prefetch<'a>>,
    done: &Mutex<HashSet<String>>,
) {
    let throttle = HistoryThrottle::urgent(
        &feed.inbound.history_limits,
        &feed.recipient.metrics.history_requests,
    );
    let history = feed.agent.history().throttled(&throttle);
    let (until, mut chats) = loop {
        let listed = async { Ok((relay_time(feed, history).await?, history.chats().await?)) };
        match listed.await {
            Ok(listed) => break listed,
            Err::<_, RelayError>(_) => sleep(RETRY_AFTER).await,
        }
    };
    let stored = feed.cache().ids.snapshot(until);
    let comparison = &Comparison {
        feed,
        history,
        stored,
        start: start_of(feed, until),
        until: None,
        checked_until: None,
    };
    prefetch.lock().until = Some(until);
    prefetch.lock().to_reread.clone_from(&chats);

    let read_chat = |chat: Chat| async move {
        let (started, id) = (Instant::now(), chat.id.clone());
        prefetch.lock().reading.insert(id.clone(), started);
        let missing = comparison.missing(&chat).await;
        prefetch.lock().reading.remove(&id);
        if missing.is_err() {
            prefetch.lock().unreadable.insert(id);
        }
        let is_done = match missing {
            Ok(missing) => {
                prefetch.lock().unreadable.remove(&chat.id);
                prefetch.lock().add(feed, missing)
            }
            Err(error) if error.kind() == ErrorKind::Permanent => true,
            Err(_) => return Some(chat),
        };
        done.lock().extend(is_done.then_some(chat.id));
        None
    };
    loop {
        let reads = stream::iter(chats).map(read_chat);
        let outcomes: Vec<_> = reads.buffer_unordered(REQUESTS_AT_ONCE).collect().await;
        chats = outcomes.into_iter().flatten().collect();
        if chats.is_empty() {
            return;
        }
        sleep(RETRY_AFTER).await;
    }
}

impl<'a> Prefetch<'a> {
    /// Returns whether all that the chat has missed is now in `events`.
    fn add(&mut self, feed: &'a AgentFeed, missing: MissingMessages) -> bool {
        let fits = missing.events.iter().all(|event| event.len() <= PAGE_BYTES);
        let room = feed.inbound.history_limits.staged_bytes.try_acquire_many(missing.bytes as u32);
        let Some(room) = room.ok().filter(|_| fits) else {
            return false;
        };
        self.room.extend((missing.bytes > 0).then_some(room));
        self.events.extend(missing.events);
        !missing.has_more
    }
}
