//! Comparing one chat's history with the stored message ids.

use std::collections::VecDeque;

use bytes::Bytes;
use jiff::Timestamp;
use tokio::sync::SemaphorePermit;

use crate::bridge::inbound::agent_feed::AgentFeed;
use crate::bridge::inbound::backfill::backfilled;
use crate::bridge::inbound::message_ids::IdSnapshot;
use crate::relay::{Chat, Direction, History, RelayError};

/// Only a few chats that have missed more than this are read at once, to bound memory.
const SMALL_BYTES: usize = 256 * 1024;
const MAX_BYTES: usize = 8 * 1024 * 1024;

pub struct Comparison<'a> {
    pub feed: &'a AgentFeed,
    pub history: History<'a>,
    pub stored: IdSnapshot,
    pub start: CompareFrom,
    /// Later messages may still be on their way.
    pub until: Option<Timestamp>,
    /// An earlier check has covered the time before this, so no further page is asked for.
    pub checked_until: Option<Timestamp>,
}

/// Where in a chat the comparison starts.
#[derive(Clone, Copy)]
pub enum CompareFrom {
    At(Timestamp),
    /// At a first start: from the agent's last reply before this time.
    LastReplyBefore(Timestamp),
}

#[derive(Default)]
pub struct MissingMessages<'a> {
    /// Backfill events, oldest first.
    pub events: VecDeque<Bytes>,
    pub bytes: usize,
    /// Newer messages are missing too, and the chat must be read again.
    pub has_more: bool,
    large_chat_permit: Option<SemaphorePermit<'a>>,
}

impl<'a> Comparison<'a> {
    pub async fn missing(&self, chat: &Chat) -> Result<MissingMessages<'a>, RelayError> {
        let (since, replied_before) = match self.start {
            CompareFrom::At(since) => (Some(since), None),
            CompareFrom::LastReplyBefore(time) => (None, Some(time)),
        };
        let (mut pages, mut missing) =
            (self.history.messages(chat, since), MissingMessages::default());
        while let Some(page) = pages.next().await? {
            for message in &page {
                let time = Some(message.created_at);
                match message.direction {
                    Direction::Sent if time < replied_before => return Ok(missing),
                    Direction::Received
                        if (self.until.is_none() || time < self.until)
                            && !self.stored.contains(&message.id) =>
                    {
                        missing.add_older(backfilled(&self.feed.agent, &chat.id, message));
                    }
                    _ => {}
                }
            }
            if page.last().is_some_and(|oldest| Some(oldest.created_at) < self.checked_until) {
                break;
            }
            if missing.bytes > SMALL_BYTES && missing.large_chat_permit.is_none() {
                missing.large_chat_permit =
                    self.feed.inbound.history_limits.large_chats.acquire().await.ok();
            }
        }
        Ok(missing)
    }
}

impl MissingMessages<'_> {
    fn add_older(&mut self, event: Bytes) {
        self.bytes += event.len();
        self.events.push_front(event);
        while self.bytes > MAX_BYTES && self.events.len() > 1 {
            self.bytes -= self.events.pop_back().map_or(0, |newest| newest.len());
            self.has_more = true;
        }
    }
}
