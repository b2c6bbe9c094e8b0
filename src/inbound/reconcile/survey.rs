//! Reading history for a gap that Relay has reported, while live events wait.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep, timeout};

use super::budget::{Budget, REQUESTS_AT_ONCE};
use super::check::{relay_time, start_of};
use super::compare::{Comparison, Missing};
use super::held::PAGE_BYTES;
use crate::inbound::feed::Feed;
use crate::relay::{Chat, ErrorKind, RelayError};

/// What is not read by then is read later, beside the live events.
const LIVE_EVENTS_WAIT_FOR: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Survey<'a> {
    /// Relay's time when the reading began. `None` if the chats could not be listed.
    pub until: Option<Timestamp>,
    /// Backfill events for every message that is not stored, each chat's oldest first.
    pub events: Vec<Bytes>,
    /// The room that they take among the held events of all agents.
    pub room: Vec<SemaphorePermit<'a>>,
    /// The chats that have to be read again.
    pub unread: Vec<Chat>,
    /// The ids of the chats that Relay has refused, or has failed to show.
    pub unreadable: HashSet<String>,
    /// Since when each chat that is being read has been.
    reading: HashMap<String, Instant>,
}

pub async fn survey(feed: &Feed) -> Survey<'_> {
    let (survey, done) = (Mutex::default(), Mutex::default());
    let read = timeout(LIVE_EVENTS_WAIT_FOR, read(feed, &survey, &done));
    read.await.ok();
    let (mut survey, done): (Survey, HashSet<String>) = (survey.into_inner(), done.into_inner());
    let hanging =
        (survey.reading.drain()).filter(|(_, since)| since.elapsed() > LIVE_EVENTS_WAIT_FOR / 2);
    survey.unreadable.extend(hanging.map(|(id, _)| id));
    survey.unread.retain(|chat| !done.contains(&chat.id));
    survey
}

/// Records its progress as it goes, since it may be cut short.
async fn read<'a>(feed: &'a Feed, survey: &Mutex<Survey<'a>>, done: &Mutex<HashSet<String>>) {
    let budget = Budget::urgent(&feed.intake.history, &feed.route.metrics.history_requests);
    let history = feed.agent.history().throttled(&budget);
    let (until, mut chats) = loop {
        let listed = async { Ok((relay_time(feed, history).await?, history.chats().await?)) };
        match listed.await {
            Ok(listed) => break listed,
            Err::<_, RelayError>(_) => sleep(RETRY_AFTER).await,
        }
    };
    let stored = feed.memory().ids.snapshot(until);
    let comparison = &Comparison {
        feed,
        history,
        stored,
        start: start_of(feed, until),
        until: None,
        checked_until: None,
    };
    survey.lock().until = Some(until);
    survey.lock().unread.clone_from(&chats);

    let read_chat = |chat: Chat| async move {
        let (started, id) = (Instant::now(), chat.id.clone());
        survey.lock().reading.insert(id.clone(), started);
        let missing = comparison.missing(&chat).await;
        survey.lock().reading.remove(&id);
        if missing.is_err() {
            survey.lock().unreadable.insert(id);
        }
        let is_done = match missing {
            Ok(missing) => {
                survey.lock().unreadable.remove(&chat.id);
                survey.lock().add(feed, missing)
            }
            Err(error) if error.kind() == ErrorKind::ThisMessage => true,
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

impl<'a> Survey<'a> {
    /// Returns whether all that the chat has missed is now in the survey.
    fn add(&mut self, feed: &'a Feed, missing: Missing) -> bool {
        let fits = missing.events.iter().all(|event| event.len() <= PAGE_BYTES);
        let room = (feed.intake.history.held_bytes).try_acquire_many(missing.bytes as u32);
        let Some(room) = room.ok().filter(|_| fits) else {
            return false;
        };
        self.room.extend((missing.bytes > 0).then_some(room));
        self.events.extend(missing.events);
        !missing.has_more
    }
}
