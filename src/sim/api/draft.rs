//! What a send goes through in every generation: its key, its checks, and storing it.

use std::{sync::Arc, time::Instant};

use axum::response::Response;
use bytes::Bytes;
use serde_json::{Value, value::RawValue};

use super::{
    Call, parts,
    refusal::{INVALID, KEY_REUSED, NOT_FOUND, Refusal, require},
    reply,
};
use crate::sim::{
    Generation, Route, Sent, What,
    chat::{Message, Place},
    envelope::{array, text_of},
    ids::Millis,
    state::State,
};

/// Every handle exists, except this one.
const UNKNOWN_HANDLE: &str = "nobody";

/// The answer that an idempotency key repeats.
pub struct Accepted {
    fingerprint: u128,
    status: u16,
    body: Bytes,
}

/// A send, whatever its generation.
pub struct Draft<'a> {
    pub key: Option<&'a str>,
    pub fingerprint: u128,
    /// The object that holds `parts` and `reply_to`.
    pub content: &'a Value,
    pub raw_parts: &'a RawValue,
}

pub fn key_reused() -> Refusal {
    KEY_REUSED.because("That idempotency key was used for a different request.")
}

/// Equal for requests that differ only in spacing and the order of fields.
pub fn fingerprint(call: &Call, body: &Value) -> u128 {
    let mut body = body.clone();
    body.sort_all_objects();
    xxhash_rust::xxh3::xxh3_128(format!("{} {body}", call.id).as_bytes())
}

/// On `cursor` each part is a message, except that adjacent media stay together.
fn split(raw_parts: &RawValue, parts: &Value) -> Vec<String> {
    let raw: Vec<&RawValue> = serde_json::from_str(raw_parts.get()).unwrap_or_default();
    let typed: Vec<_> = raw
        .into_iter()
        .enumerate()
        .map(|(index, raw)| (raw, parts[index]["type"] == "media"))
        .collect();
    typed
        .chunk_by(|one, next| one.1 && next.1)
        .map(|run| array(run.iter().map(|(raw, _)| raw)))
        .collect()
}

impl State {
    pub fn replay(&mut self, draft: &Draft<'_>) -> Result<Option<Response>, Refusal> {
        let Some(accepted) = draft.key.and_then(|key| self.keys.get(key)) else {
            return Ok(None);
        };
        if accepted.fingerprint != draft.fingerprint {
            return Err(key_reused());
        }
        self.counts.replayed_sends += 1;
        Ok(Some(reply(accepted.status, accepted.body.clone())))
    }

    pub fn remember(&mut self, draft: &Draft<'_>, status: u16, answer: String) -> Response {
        let body = Bytes::from(answer);
        if let Some(key) = draft.key {
            self.keys.insert(
                key.into(),
                Accepted {
                    fingerprint: draft.fingerprint,
                    status,
                    body: body.clone(),
                },
            );
        }
        reply(status, body)
    }

    pub fn one_message(&self, place: Place) -> String {
        format!(
            r#"{{"message_id":"{}","message":{}}}"#,
            self.chats.at(place).1.id,
            self.row(place)
        )
    }

    pub fn chat_in(&self, body: &Value) -> Result<usize, Refusal> {
        let field = self.options().id_field();
        self.find_chat(
            body[field]
                .as_str()
                .ok_or_else(|| INVALID.because(format!("{field} is required.")))?,
        )
    }

    /// The conversation with exactly these people, and whether it is new.
    pub fn chat_with(&mut self, to: &Value, message: &Value) -> Result<(usize, bool), Refusal> {
        let handles = to
            .as_array()
            .into_iter()
            .flatten()
            .map(|handle| handle.as_str().unwrap_or_default());
        let mut handles: Vec<_> = handles.collect();
        require(
            (1..=6).contains(&handles.len()) && !handles.contains(&""),
            "to is a list of 1 to 6 handles.",
        )?;
        if handles.contains(&UNKNOWN_HANDLE) {
            return Err(NOT_FOUND.because("No such handle."));
        }
        handles.sort_unstable();
        handles.dedup();
        let name = handles.join(",");
        if let Some(chat) = self.chats.named(&name) {
            return Ok((chat, false));
        }
        // A message that will be refused must not leave a conversation behind.
        parts::check(self, &message["parts"], handles.len() > 1)?;
        Ok((self.start_chat(&name, &handles), true))
    }

    fn replied_to(&self, chat: usize, reply_to: &Value) -> Result<Option<Arc<str>>, Refusal> {
        if reply_to.is_null() {
            return Ok(None);
        }
        let id = reply_to["message_id"]
            .as_str()
            .ok_or_else(|| INVALID.because("reply_to needs a message_id."))?;
        let place = self.chats.locate(id).filter(|place| place.chat == chat);
        let place = place
            .ok_or_else(|| NOT_FOUND.because("reply_to names no message of this conversation."))?;
        Ok(Some(self.chats.at(place).1.id.clone()))
    }

    /// Checks a send, then stores its messages.
    pub fn accept(&mut self, chat: usize, draft: &Draft<'_>) -> Result<Vec<Place>, Refusal> {
        let parts = &draft.content["parts"];
        parts::check(self, parts, self.chats.all[chat].is_group())?;
        let reply_to = self.replied_to(chat, &draft.content["reply_to"])?;
        self.spend(Route::Send, chat)?;

        let generation = self.generation();
        let splits = generation == Generation::Cursor && !self.options().early_revision;
        let messages = if splits {
            split(draft.raw_parts, parts)
        } else {
            vec![draft.raw_parts.get().into()]
        };
        let (mut places, mut message_ids, mut created_at) = (Vec::new(), Vec::new(), Millis::now());
        for parts in messages {
            let id = draft
                .key
                .filter(|_| generation == Generation::After)
                .map_or_else(|| self.mint("msg"), Arc::from);
            created_at = self.tick(created_at);
            message_ids.push(id.clone());
            let place = self.chats.store(
                chat,
                Message {
                    id,
                    created_at,
                    from_agent: true,
                    parts: parts.into(),
                    reply_to: reply_to.clone(),
                },
            );
            places.push(place);
            if generation == Generation::Current && self.options().echo_sends {
                self.emit_message(place, None, draft.key);
            }
        }

        let chat = &mut self.chats.all[chat];
        chat.sends.push(self.transcript.len());
        let sent = Sent {
            conversation: chat.name.clone(),
            conversation_id: chat.id.clone(),
            message_ids,
            idempotency_key: draft.key.map(Into::into),
            text: text_of(parts),
            parts: draft.raw_parts.to_owned(),
            reply_to: reply_to.as_deref().map(Into::into),
            created_at: created_at.timestamp(),
            received: Instant::now(),
        };
        self.announce(|| What::Sent(sent.clone()));
        self.transcript.push(sent);
        self.counts.sent += 1;
        Ok(places)
    }
}
