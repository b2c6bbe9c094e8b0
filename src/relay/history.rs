//! Reading chats and their messages back from Relay.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::sleep;

use super::client::{Answer, Call};
use super::{Agent, ErrorKind, RelayError, Retries};
use crate::config::Generation;
use crate::json::Loose;

const PAGE: &str = "100";

/// A long read meets rate limits, and starting over would only meet them again.
const ATTEMPTS_PER_PAGE: usize = 8;

#[derive(Debug, Deserialize)]
pub struct Chat {
    pub id: String,
    /// Where the generation tells.
    pub last_message_at: Option<Timestamp>,
}

/// A message that someone else sent to the agent.
#[derive(Debug)]
pub struct HistoryMessage {
    pub id: String,
    pub created_at: Timestamp,
    pub json: Box<RawValue>,
}

#[derive(Deserialize)]
struct Row<'a> {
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

impl Row<'_> {
    /// Whether Relay would have raised `message.received` for it.
    fn was_received_by(&self, agent_id: &str) -> bool {
        #[derive(Default, Deserialize)]
        struct Sender {
            id: Option<String>,
            kind: Option<String>,
        }

        let sender: Sender = self.sender.object();
        let is = |field: &Option<String>, value| field.as_deref() == Some(value);
        let own = self.is_from_me == Some(true) || is(&sender.id, agent_id);
        let system = self.is_system_message == Some(true) || is(&sender.kind, "system");
        !(own || system || is(&self.kind, "notice") || is(&self.status, "deleted"))
    }
}

/// Where the next page starts. A cursor that comes twice would page for ever.
#[derive(Default)]
struct Pages {
    next: Option<String>,
    seen: HashSet<String>,
}

impl Pages {
    /// Returns whether there is another page.
    fn turn(&mut self, next: Option<String>) -> Result<bool, RelayError> {
        if next
            .as_ref()
            .is_some_and(|next| !self.seen.insert(next.clone()))
        {
            return Err(RelayError::Protocol("a history cursor came twice".into()));
        }
        self.next = next;
        Ok(self.next.is_some())
    }
}

impl Agent {
    /// Every chat once, sorted by id.
    pub async fn chats(&self) -> Result<Vec<Chat>, RelayError> {
        let mut chats = BTreeMap::new();
        // A chat that becomes active moves to a page that has been read already.
        if self.list_chats(&mut chats).await? > 1 {
            self.list_chats(&mut chats).await?;
        }
        Ok(chats.into_values().collect())
    }

    /// Returns the number of pages.
    async fn list_chats(&self, chats: &mut BTreeMap<String, Chat>) -> Result<usize, RelayError> {
        #[derive(Deserialize)]
        struct Page<'a> {
            #[serde(alias = "conversations")]
            chats: Vec<Chat>,
            #[serde(default, borrow)]
            next_cursor: Loose<'a>,
        }

        let mut pages = Pages::default();
        loop {
            let call = Call::get(&["v1", self.api.traits().chats]);
            let answer = self
                .page(call.query("cursor", pages.next.as_deref()))
                .await?;
            let page: Page = answer.json()?;
            chats.extend(page.chats.into_iter().map(|chat| (chat.id.clone(), chat)));
            if !pages.turn(page.next_cursor.scalar())? {
                return Ok(pages.seen.len() + 1);
            }
        }
    }

    /// The newest `most` messages that are `wanted` among those that the agent received in `chat`
    /// at or after `since`. Oldest first.
    pub async fn received(
        &self,
        chat: &str,
        since: Timestamp,
        most: usize,
        wanted: impl Fn(&HistoryMessage) -> bool,
    ) -> Result<Vec<HistoryMessage>, RelayError> {
        #[derive(Deserialize)]
        struct Page<'a> {
            messages: Vec<Box<RawValue>>,
            #[serde(default, borrow)]
            next_cursor: Loose<'a>,
        }

        let (mut found, mut pages) = (Vec::new(), Pages::default());
        'pages: loop {
            let answer = self
                .page(self.api.messages(chat, pages.next.as_deref()))
                .await?;
            let page: Page = answer.json()?;
            let mut oldest_sequence = None;
            for json in page.messages {
                let row: Row = serde_json::from_str(json.get())
                    .map_err(|_| RelayError::Protocol("a history row is no message".into()))?;
                if row.created_at < since {
                    break 'pages;
                }
                oldest_sequence = row.sequence;
                if row.was_received_by(&self.id) {
                    let (id, created_at) = (row.id, row.created_at);
                    let message = HistoryMessage {
                        id,
                        created_at,
                        json,
                    };
                    found.extend(Some(message).filter(&wanted));
                }
                if found.len() >= most {
                    break 'pages;
                }
            }
            let next = match self.generation() {
                Generation::Current => page.next_cursor.scalar(),
                _ => oldest_sequence
                    .filter(|&at| at > 1)
                    .map(|at| at.to_string()),
            };
            if !pages.turn(next)? {
                break;
            }
        }
        found.reverse();
        Ok(found)
    }

    async fn page(&self, call: Call) -> Result<Answer, RelayError> {
        let call = call.query("limit", PAGE);
        let mut retries = Retries::default();
        for _ in 1..ATTEMPTS_PER_PAGE {
            match self.client.call(&call).await {
                Err(error) if error.kind() == ErrorKind::Passing => {
                    sleep(retries.after(&error)).await;
                }
                answer => return answer,
            }
        }
        self.client.call(&call).await
    }
}
