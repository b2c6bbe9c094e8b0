//! Reads an agent's chats and their messages back from Relay.

use std::collections::{BTreeMap, HashSet};

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use http::StatusCode;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::SemaphorePermit;
use tokio::time::sleep;

use super::agent::Agent;
use super::call::Call;
use super::error::{ErrorKind, RelayError};
use super::response::RelayResponse;
use super::retry_delays::RetryDelays;
use crate::model::api::ApiVersion;
use crate::util::clock;
use crate::util::json::Loose;

const PAGE_SIZE: &str = "100";

/// A long read runs into rate limits, and starting over would only run into them again.
const ATTEMPTS_PER_PAGE: usize = 8;

#[derive(Clone, Debug)]
pub struct Chat {
    pub id: String,
    /// When the agent joined. A group may show it earlier messages, which were never meant for it.
    pub joined_at: Option<Timestamp>,
    /// Only the older API versions give this.
    pub last_message_at: Option<Timestamp>,
    /// The latest time that the chat list shows. A new message need not move it.
    pub updated_at: Option<Timestamp>,
}

#[derive(Debug)]
pub struct HistoryMessage {
    pub id: String,
    pub created_at: Timestamp,
    pub direction: Direction,
    pub json: Box<RawValue>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Relay emits `message.received` for it.
    Received,
    Sent,
    /// A notice, or what is left of an unsent message.
    Neither,
}

/// Decides when a request for history may start.
#[async_trait]
pub trait Throttle: Send + Sync {
    /// The permit is held until Relay has answered.
    async fn admit(&self) -> Option<SemaphorePermit<'_>>;
}

/// One agent's history.
#[derive(Clone, Copy)]
pub struct History<'a> {
    agent: &'a Agent,
    throttle: Option<&'a dyn Throttle>,
    /// Attempts per page, unless the error is a rate limit.
    attempts: usize,
}

impl Agent {
    pub fn history(&self) -> History<'_> {
        History { agent: self, throttle: None, attempts: ATTEMPTS_PER_PAGE }
    }
}

impl<'a> History<'a> {
    /// Sends requests through `throttle`, and gives up sooner: such a caller comes back to a
    /// failing chat later.
    #[must_use]
    pub fn throttled(self, throttle: &'a dyn Throttle) -> Self {
        Self { throttle: Some(throttle), attempts: 2, ..self }
    }

    /// The time on Relay's clock, rounded down to a second. This host's clock may be wrong.
    pub async fn now(&self) -> Result<Timestamp, RelayError> {
        let response = self.get(self.list_chats().query("limit", "1")).await?;
        Ok(response.date().unwrap_or_else(clock::now))
    }

    /// Every chat once, sorted by id.
    pub async fn chats(&self) -> Result<Vec<Chat>, RelayError> {
        let (mut chats, mut cursor) = (BTreeMap::new(), PageCursor::default());
        while self.add_page(&mut chats, &mut cursor).await? {}
        if !cursor.seen.is_empty() {
            // A chat that has become active meanwhile may have moved to the front of the list.
            let (mut cursor, mut known) = (PageCursor::default(), chats.len());
            while self.add_page(&mut chats, &mut cursor).await? && chats.len() > known {
                known = chats.len();
            }
        }
        Ok(chats.into_values().collect())
    }

    /// Returns whether there is another page.
    async fn add_page(
        &self,
        chats: &mut BTreeMap<String, Chat>,
        cursor: &mut PageCursor,
    ) -> Result<bool, RelayError> {
        #[derive(Deserialize)]
        struct ChatPage<'a> {
            #[serde(borrow, alias = "conversations")]
            chats: Vec<ChatRow<'a>>,
            #[serde(default)]
            next_cursor: Loose<'a>,
        }

        let call = self.list_chats().query("cursor", cursor.next.as_deref());
        let response = self.get(call.query("limit", PAGE_SIZE)).await?;
        let page: ChatPage = response.json()?;
        let rows = page.chats.into_iter().map(|row| row.into_chat(self.agent));
        chats.extend(rows.map(|chat| (chat.id.clone(), chat)));
        cursor.advance(page.next_cursor.scalar())
    }

    /// The chat's messages from `since` on, and none from before the agent joined.
    pub fn messages(self, chat: &'a Chat, since: Option<Timestamp>) -> MessagePages<'a> {
        let since = since.max(chat.joined_at);
        MessagePages {
            history: self,
            chat: &chat.id,
            cursor: PageCursor::default(),
            finished: chat.last_message_at.is_some_and(|last| Some(last) < since),
            since,
        }
    }

    fn list_chats(&self) -> Call {
        Call::get(&["v1", self.agent.api.profile().chats])
    }

    async fn get(&self, call: Call) -> Result<RelayResponse, RelayError> {
        let (mut retries, mut attempts) = (RetryDelays::default(), 0);
        loop {
            let permit = OptionFuture::from(self.throttle.map(Throttle::admit)).await;
            let error = match self.agent.client.call(&call).await {
                Err(error) if error.kind() == ErrorKind::Transient => error,
                response => return response,
            };
            drop(permit);
            attempts += 1;
            let max_attempts = match error.status() {
                Some(StatusCode::TOO_MANY_REQUESTS) => ATTEMPTS_PER_PAGE,
                _ => self.attempts,
            };
            if attempts >= max_attempts {
                return Err(error);
            }
            sleep(retries.after(&error)).await;
        }
    }
}

pub struct MessagePages<'a> {
    history: History<'a>,
    chat: &'a str,
    since: Option<Timestamp>,
    cursor: PageCursor,
    finished: bool,
}

impl MessagePages<'_> {
    /// The next page. Pages and their messages come newest first.
    pub async fn next(&mut self) -> Result<Option<Vec<HistoryMessage>>, RelayError> {
        #[derive(Deserialize)]
        struct MessagePage<'a> {
            messages: Vec<Box<RawValue>>,
            #[serde(default, borrow)]
            next_cursor: Loose<'a>,
        }

        if self.finished {
            return Ok(None);
        }
        let agent = self.history.agent;
        let call = agent.api.messages(self.chat, self.cursor.next.as_deref());
        let response = self.history.get(call.query("limit", PAGE_SIZE)).await?;
        let page: MessagePage = response.json()?;
        let (mut messages, mut oldest_sequence) = (Vec::new(), None);
        for json in page.messages {
            let row: MessageRow = serde_json::from_str(json.get())
                .map_err(|_| RelayError::Protocol("a history row is no message".into()))?;
            if Some(row.created_at) < self.since {
                self.finished = true;
                return Ok(Some(messages));
            }
            oldest_sequence = row.sequence;
            messages.push(HistoryMessage {
                direction: row.direction(&agent.id),
                id: row.id,
                created_at: row.created_at,
                json,
            });
        }
        let next = match agent.api_version() {
            ApiVersion::Current => page.next_cursor.scalar(),
            _ => oldest_sequence.filter(|&at| at > 1).map(|at| at.to_string()),
        };
        self.finished = !self.cursor.advance(next)?;
        Ok(Some(messages))
    }
}

/// Where the next page starts. It remembers earlier cursors, because a repeated one would page for
/// ever.
#[derive(Default)]
struct PageCursor {
    next: Option<String>,
    seen: HashSet<String>,
}

impl PageCursor {
    /// Returns whether there is another page.
    fn advance(&mut self, next: Option<String>) -> Result<bool, RelayError> {
        if next.as_ref().is_some_and(|next| !self.seen.insert(next.clone())) {
            return Err(RelayError::Protocol("a history cursor came twice".into()));
        }
        self.next = next;
        Ok(self.next.is_some())
    }
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct ChatRow<'a> {
    id: String,
    #[serde(default)]
    handles: Loose<'a>,
    #[serde(default)]
    created_at: Loose<'a>,
    #[serde(default)]
    updated_at: Loose<'a>,
    #[serde(default)]
    last_message_at: Loose<'a>,
}

/// A chat's member, or a message's sender.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Participant<'a> {
    id: Loose<'a>,
    handle: Loose<'a>,
    kind: Loose<'a>,
    is_me: Loose<'a>,
    joined_at: Loose<'a>,
}

impl ChatRow<'_> {
    fn into_chat(self, agent: &Agent) -> Chat {
        let is_agent = |member: &Participant| {
            member.is_me.read() == Some(true)
                || member.id.text().as_ref() == Some(&agent.id)
                || agent.handle.is_some() && member.handle.text() == agent.handle
        };
        let members: Vec<Participant> = self.handles.read().unwrap_or_default();
        let own = members.into_iter().find(is_agent);
        let times = [self.created_at, self.updated_at, self.last_message_at];
        Chat {
            id: self.id,
            joined_at: own.and_then(|own| own.joined_at.read()),
            last_message_at: self.last_message_at.read(),
            updated_at: times.into_iter().filter_map(Loose::read).max(),
        }
    }
}

#[derive(Deserialize)]
struct MessageRow<'a> {
    id: String,
    created_at: Timestamp,
    sequence: Option<u64>,
    is_from_me: Option<bool>,
    is_system_message: Option<bool>,
    status: Option<String>,
    kind: Option<String>,
    #[serde(default, borrow, alias = "sender_handle")]
    sender: Loose<'a>,
}

impl MessageRow<'_> {
    fn direction(&self, agent_id: &str) -> Direction {
        let sender: Participant = self.sender.object();
        let is = |field: &Option<String>, value| field.as_deref() == Some(value);
        if self.is_system_message == Some(true)
            || is(&sender.kind.text(), "system")
            || is(&self.kind, "notice")
            || is(&self.status, "deleted")
        {
            Direction::Neither
        } else if self.is_from_me == Some(true) || is(&sender.id.text(), agent_id) {
            Direction::Sent
        } else {
            Direction::Received
        }
    }
}
