//! Turning Relay's history into events, for a gap or for the `backfill` command.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::model::event::{BACKFILLED, OwnEvent};
use crate::relay::{Agent, Chat, Direction, ErrorKind, HistoryMessage, RelayError};
use crate::util::digest;

const CHATS_AT_ONCE: usize = 8;

/// Which chats hold received messages, and which Relay will not show. Both sorted.
#[derive(Default)]
pub struct ChatSurvey {
    pub chats: Vec<Chat>,
    pub unreadable: Vec<String>,
}

/// Reads each chat only as far as its newest received message, and keeps no message.
pub async fn survey(agent: &Agent, since: Timestamp) -> Result<ChatSurvey, RelayError> {
    let looks = stream::iter(agent.history().chats().await?).map(|chat| async move {
        let newest = received(agent, &chat, since, 1).await;
        (chat, newest)
    });
    let (mut looks, mut survey) = (looks.buffered(CHATS_AT_ONCE), ChatSurvey::default());
    while let Some((chat, newest)) = looks.next().await {
        match newest {
            Ok(newest) => survey.chats.extend((!newest.is_empty()).then_some(chat)),
            Err(error) if error.kind() == ErrorKind::Permanent => survey.unreadable.push(chat.id),
            Err(error) => return Err(error),
        }
    }
    Ok(survey)
}

/// What the agent has received in `chat` from `since` on, oldest first. Reads no further page once
/// it has `enough`.
pub async fn received(
    agent: &Agent,
    chat: &Chat,
    since: Timestamp,
    enough: usize,
) -> Result<Vec<HistoryMessage>, RelayError> {
    let (mut pages, mut found) = (agent.history().messages(chat, Some(since)), Vec::new());
    while found.len() < enough
        && let Some(page) = pages.next().await?
    {
        found.extend(page.into_iter().filter(|message| message.direction == Direction::Received));
    }
    found.reverse();
    Ok(found)
}

/// The event for one message of history. It is the same, byte for byte, each time it is made
/// from the same row.
pub fn backfilled(agent: &Agent, chat: &str, message: &HistoryMessage) -> Bytes {
    #[derive(Serialize)]
    struct Data<'a> {
        conversation_id: &'a str,
        message: &'a RawValue,
    }

    let event = OwnEvent {
        event_id: format!("backfill-{}", digest::hex(&[&agent.id, &message.id])),
        event_type: BACKFILLED,
        agent_id: &agent.id,
        created_at: message.created_at,
        data: Data { conversation_id: chat, message: &message.json },
    };
    event.into_body()
}
