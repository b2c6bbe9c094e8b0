//! Turning Relay's history into events, for a gap or for a backfill by hand.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::digest;
use crate::event::{BACKFILLED, OwnEvent};
use crate::relay::{Agent, ErrorKind, HistoryMessage, RelayError};

const CHATS_AT_ONCE: usize = 8;

/// Which chats hold wanted messages, and which Relay will not show. Both sorted.
#[derive(Default)]
pub struct Survey {
    pub chats: Vec<String>,
    pub unreadable: Vec<String>,
    /// The time of the newest wanted message.
    pub newest: Option<Timestamp>,
}

/// Looks into each chat as far as its newest wanted message. That keeps memory to a list of ids,
/// and lets a gap event name the unreadable chats before any message follows it.
pub async fn survey(
    agent: &Agent,
    since: Timestamp,
    wanted: &(impl Fn(&HistoryMessage) -> bool + Sync),
) -> Result<Survey, RelayError> {
    let chats = agent.chats().await?.into_iter();
    let active = chats.filter(|chat| chat.last_message_at.is_none_or(|last| last >= since));
    let ids: Vec<String> = active.map(|chat| chat.id).collect();
    let looks = stream::iter(ids).map(|chat| async move {
        match agent.received(&chat, since, 1, wanted).await {
            Ok(messages) => Ok((chat, Some(messages))),
            Err(error) if error.kind() == ErrorKind::ThisMessage => Ok((chat, None)),
            Err(error) => Err(error),
        }
    });
    let (mut looks, mut survey) = (looks.buffered(CHATS_AT_ONCE), Survey::default());
    while let Some((chat, messages)) = looks.try_next().await? {
        match messages.as_deref() {
            None => survey.unreadable.push(chat),
            Some([]) => {}
            Some([.., newest]) => {
                survey.newest = survey.newest.max(Some(newest.created_at));
                survey.chats.push(chat);
            }
        }
    }
    Ok(survey)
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
        data: Data {
            conversation_id: chat,
            message: &message.json,
        },
    };
    event.into_body()
}
