//! Accepts a send on any API version: checks its idempotency key and content, and stores it.

use std::sync::Arc;

use axum::response::Response;
use bytes::Bytes;
use serde_json::Value;
use serde_json::value::RawValue;

use super::error::{ApiError, INVALID, NOT_FOUND, key_reused, require, required};
use super::parts;
use super::request::ApiRequest;
use super::response::reply;
use crate::sim::envelope::{array, text_of};
use crate::sim::ids::{Millis, instant_now};
use crate::sim::options::Generation;
use crate::sim::record::{Route, Sent, What};
use crate::sim::state::chats::{MessageLocation, StoredMessage};
use crate::sim::state::{AgentState, CachedResponse};

/// Every handle exists, except this one.
const UNKNOWN_HANDLE: &str = "nobody";

/// A send, whatever its API version.
pub struct NewSend<'a> {
    pub key: Option<&'a str>,
    pub fingerprint: u128,
    /// The object that holds `parts` and `reply_to`.
    pub content: &'a Value,
    pub raw_parts: &'a RawValue,
}

/// A hash of the request that ignores spacing and the order of fields.
pub fn fingerprint(request: &ApiRequest, body: &Value) -> u128 {
    let mut body = body.clone();
    body.sort_all_objects();
    xxhash_rust::xxh3::xxh3_128(format!("{} {body}", request.id).as_bytes())
}

/// On `cursor` each part is a message, except that adjacent media stay together.
fn split(raw_parts: &RawValue, parts: &Value) -> Vec<String> {
    let raw: Vec<&RawValue> = serde_json::from_str(raw_parts.get()).unwrap_or_default();
    let is_media = (0..).map(|index: usize| parts[index]["type"] == "media");
    let typed: Vec<_> = raw.into_iter().zip(is_media).collect();
    let runs = typed.chunk_by(|one, next| one.1 && next.1);
    runs.map(|run| array(run.iter().map(|(raw, _)| raw))).collect()
}

impl AgentState {
    pub fn replay(&mut self, send: &NewSend<'_>) -> Result<Option<Response>, ApiError> {
        let Some(accepted) = send.key.and_then(|key| self.keys.get(key)) else {
            return Ok(None);
        };
        if accepted.fingerprint != send.fingerprint {
            return Err(key_reused());
        }
        self.counts.replayed_sends += 1;
        Ok(Some(reply(accepted.status, accepted.body.clone())))
    }

    pub fn cache_response(&mut self, send: &NewSend<'_>, status: u16, answer: String) -> Response {
        let body = Bytes::from(answer);
        if let Some(key) = send.key {
            let cached =
                CachedResponse { fingerprint: send.fingerprint, status, body: body.clone() };
            self.keys.insert(key.into(), cached);
        }
        reply(status, body)
    }

    pub fn one_message(&self, location: MessageLocation) -> String {
        let (id, message) = (&self.chats.at(location).1.id, self.message_json(location));
        format!(r#"{{"message_id":"{id}","message":{message}}}"#)
    }

    pub fn messages_json(&self, locations: &[MessageLocation]) -> String {
        array(locations.iter().map(|&location| self.message_json(location)))
    }

    pub fn chat_in(&self, body: &Value) -> Result<usize, ApiError> {
        let field = self.options().id_field();
        let missing = || INVALID.because(format!("{field} is required."));
        self.find_chat(body[field].as_str().ok_or_else(missing)?)
    }

    /// The conversation with exactly these people, and whether it is new.
    pub fn chat_with(&mut self, to: &Value, message: &Value) -> Result<(usize, bool), ApiError> {
        let handles = to.as_array().into_iter().flatten();
        let mut handles: Vec<_> = handles.map(|to| to.as_str().unwrap_or_default()).collect();
        let is_valid = (1..=6).contains(&handles.len()) && !handles.contains(&"");
        require(is_valid, "to is a list of 1 to 6 handles.")?;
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

    fn replied_to(&self, chat: usize, reply_to: &Value) -> Result<Option<Arc<str>>, ApiError> {
        if reply_to.is_null() {
            return Ok(None);
        }
        let id = reply_to["message_id"].as_str();
        let id = required(id, "reply_to needs a message_id.")?;
        let location = self.chats.locate(id).filter(|location| location.chat == chat);
        let location = location
            .ok_or_else(|| NOT_FOUND.because("reply_to names no message of this conversation."))?;
        Ok(Some(self.chats.at(location).1.id.clone()))
    }

    /// Checks a send, then stores its messages.
    pub fn accept(
        &mut self,
        chat: usize,
        send: &NewSend<'_>,
    ) -> Result<Vec<MessageLocation>, ApiError> {
        let parts = &send.content["parts"];
        parts::check(self, parts, self.chats.all[chat].is_group())?;
        let reply_to = self.replied_to(chat, &send.content["reply_to"])?;
        self.check_rate_limits(Route::Send, chat)?;

        let generation = self.generation();
        let splits = generation == Generation::Cursor && !self.options().early_revision;
        let messages =
            if splits { split(send.raw_parts, parts) } else { vec![send.raw_parts.get().into()] };
        let (mut locations, mut message_ids, mut created_at) =
            (Vec::new(), Vec::new(), Millis::now());
        for parts in messages {
            let chosen_id = send.key.filter(|_| generation == Generation::After);
            let id = chosen_id.map_or_else(|| self.new_id("msg"), Arc::from);
            created_at = self.tick(created_at);
            message_ids.push(id.clone());
            let message = StoredMessage {
                id,
                created_at,
                from_agent: true,
                parts: parts.into(),
                reply_to: reply_to.clone(),
            };
            let location = self.chats.store(chat, message);
            locations.push(location);
            if generation == Generation::Current && self.options().echo_sends {
                self.emit_message(location, None, send.key);
            }
        }

        let chat = &mut self.chats.all[chat];
        chat.sends.push(self.transcript.len());
        let sent = Sent {
            conversation: chat.name.clone(),
            conversation_id: chat.id.clone(),
            message_ids,
            idempotency_key: send.key.map(Into::into),
            text: text_of(parts),
            parts: send.raw_parts.to_owned(),
            reply_to: reply_to.as_deref().map(Into::into),
            created_at: created_at.timestamp(),
            received: instant_now(),
        };
        self.announce(|| What::Sent(sent.clone()));
        self.transcript.push(sent);
        self.counts.sent += 1;
        Ok(locations)
    }
}
