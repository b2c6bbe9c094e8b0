//! Sending, in each generation: its request and answer around one shared middle.

use std::{collections::HashMap, sync::Arc, time::Instant};

use axum::response::Response;
use bytes::Bytes;
use serde_json::{Value, value::RawValue};

use super::{
    Answer, Call, parts,
    refusal::{FORBIDDEN, INVALID, KEY_REUSED, NOT_FOUND, Refusal, TOO_LARGE, require},
    reply,
};
use crate::sim::{
    Generation, Route, Sent, What,
    chat::{Message, Place},
    envelope::{array, text_of},
    ids::{self, Millis},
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
struct Draft<'a> {
    key: Option<&'a str>,
    fingerprint: u128,
    /// The object that holds `parts` and `reply_to`.
    content: &'a Value,
    raw_parts: &'a RawValue,
}

pub fn current(state: &mut State, call: &Call) -> Answer {
    let mut body = call.json()?;
    let in_body = body["message"]
        .as_object_mut()
        .and_then(|message| message.remove("idempotency_key"));
    require(
        in_body.as_ref().is_none_or(Value::is_string),
        "idempotency_key must be a string.",
    )?;
    let (in_header, in_body) = (
        call.header("idempotency-key"),
        in_body.as_ref().and_then(Value::as_str),
    );
    require(
        in_header
            .zip(in_body)
            .is_none_or(|(one, other)| one == other),
        "The two idempotency keys differ.",
    )?;
    let key = in_header.or(in_body);
    require(
        key.is_none_or(|key| (1..=255).contains(&key.chars().count())),
        "An idempotency key has 1 to 255 characters.",
    )?;
    let message = &body["message"];
    require(
        message.get("silent").is_none_or(Value::is_boolean),
        "silent must be a boolean.",
    )?;

    let raw_parts = raw_field(raw_field(&call.body, "message")?.get().as_bytes(), "parts")?;
    let draft = Draft {
        key,
        fingerprint: fingerprint(call, &body),
        content: message,
        raw_parts,
    };
    if let Some(replay) = state.replay(&draft)? {
        return Ok(replay);
    }
    let making = call.head.uri.path() == "/v1/chats";
    if making && body["from"] != *state.handle {
        return Err(FORBIDDEN.because("from must be the agent's own handle."));
    }
    let (chat, is_new) = if call.id.is_empty() {
        state.chat_with(&body["to"], message)?
    } else {
        (state.find_chat(&call.id)?, false)
    };
    let messages = array(
        state
            .accept(chat, &draft)?
            .into_iter()
            .map(|place| state.row(place)),
    );
    let message = messages.trim_matches(['[', ']']);

    let chat = &state.chats.all[chat];
    let (id, is_group, handles, from) = (
        &chat.id,
        chat.is_group(),
        state.handles(chat),
        &state.handle,
    );
    let (status, answer) = match (call.id.is_empty(), making) {
        (false, _) => (202, format!(r#"{{"chat_id":"{id}","message":{message}}}"#)),
        (true, false) => (
            202,
            format!(
                r#"{{"chat_id":"{id}","created_new_chat":{is_new},"from":"{from}","is_group":{is_group},"handles":{handles},"message":{message}}}"#
            ),
        ),
        (true, true) => (
            201,
            format!(
                r#"{{"chat":{{"id":"{id}","display_name":null,"is_group":{is_group},"handles":{handles},"message":{message}}}}}"#
            ),
        ),
    };
    drop(handles);
    Ok(state.remember(&draft, status, answer))
}

pub fn cursor(state: &mut State, call: &Call) -> Answer {
    let key = Some(required_key(call)?);
    let body = call.json()?;
    let draft = Draft {
        key,
        fingerprint: fingerprint(call, &body),
        content: &body,
        raw_parts: raw_field(&call.body, "parts")?,
    };
    if let Some(replay) = state.replay(&draft)? {
        return Ok(replay);
    }
    let chat = state.chat_in(&body)?;
    let invocation = body["invocation_id"].as_str().unwrap_or_default();
    if state.chats.all[chat].is_group() && !state.chats.all[chat].invocations.contains(invocation) {
        return Err(FORBIDDEN.because("A group send needs an unused invocation_id."));
    }
    let places = state.accept(chat, &draft)?;
    state.chats.all[chat].invocations.remove(invocation);
    let answer = match places.first() {
        Some(&first) if state.options().early_revision => state.one_message(first),
        _ => format!(
            r#"{{"messages":{}}}"#,
            array(places.iter().map(|&place| state.row(place)))
        ),
    };
    Ok(state.remember(&draft, 202, answer))
}

pub fn after(state: &mut State, call: &Call) -> Answer {
    if call.body.len() > 512 << 10 {
        return Err(TOO_LARGE.because("A message has 512 KB at most."));
    }
    let body = call.json()?;
    let minted = body
        .get("message_id")
        .map(|id| id.as_str().unwrap_or_default());
    require(
        minted.is_none_or(ids::is_message_ulid),
        "message_id must be msg_ and a lower-case ULID.",
    )?;
    let v2 = call.head.uri.path().starts_with("/v2");
    if v2 {
        require(minted.is_some(), "message_id is required.")?;
        let text = if state.options().says_chat() {
            "text"
        } else {
            "fallback_text"
        };
        only_fields(&body, &["message_id", "parts", "reply_to", text])?;
        only_fields(&body["reply_to"], &["message_id", "part_id"])?;
    }
    // Any other Idempotency-Key is ignored, so that retries duplicate.
    let key = minted.or(call
        .header("idempotency-key")
        .filter(|key| ids::is_message_ulid(key)));
    let draft = Draft {
        key,
        fingerprint: fingerprint(call, &body),
        content: &body,
        raw_parts: raw_field(&call.body, "parts")?,
    };
    if let Some(replay) = state.replay(&draft)? {
        return Ok(replay);
    }
    if key.is_some_and(|id| {
        state.shared.minted.lock().contains(id) || state.chats.locate(id).is_some()
    }) {
        return Err(key_reused());
    }
    let chat = if call.id.is_empty() {
        state.chat_in(&body)?
    } else {
        state.find_chat(&call.id)?
    };
    let places = state.accept(chat, &draft)?;
    state.shared.minted.lock().extend(key.map(String::from));
    let (status, answer) = match places.first() {
        Some(&place) if call.id.is_empty() => (202, state.one_message(place)),
        Some(&place) if v2 => (201, format!(r#"{{"message":{}}}"#, state.row(place))),
        _ => (
            201,
            format!(
                r#"{{"messages":{}}}"#,
                array(places.iter().map(|&place| state.row(place)))
            ),
        ),
    };
    Ok(state.remember(&draft, status, answer))
}

pub fn required_key(call: &Call) -> Result<&str, Refusal> {
    let key = call
        .header("idempotency-key")
        .filter(|key| (8..=255).contains(&key.chars().count()));
    key.ok_or_else(|| INVALID.because("Idempotency-Key is required, and has 8 to 255 characters."))
}

pub fn key_reused() -> Refusal {
    KEY_REUSED.because("That idempotency key was used for a different request.")
}

fn only_fields(object: &Value, known: &[&str]) -> Result<(), Refusal> {
    let mut names = object
        .as_object()
        .into_iter()
        .flat_map(|object| object.keys());
    names
        .find(|name| !known.contains(&name.as_str()))
        .map_or(Ok(()), |name| {
            Err(INVALID.because(format!("Unknown field {name}.")))
        })
}

fn raw_field<'a>(object: &'a [u8], name: &str) -> Result<&'a RawValue, Refusal> {
    let mut fields: HashMap<String, &RawValue> = serde_json::from_slice(object).unwrap_or_default();
    fields
        .remove(name)
        .ok_or_else(|| INVALID.because(format!("{name} is required.")))
}

/// Equal for requests that differ only in spacing and the order of fields.
fn fingerprint(call: &Call, body: &Value) -> u128 {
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
    fn replay(&mut self, draft: &Draft<'_>) -> Result<Option<Response>, Refusal> {
        let Some(accepted) = draft.key.and_then(|key| self.keys.get(key)) else {
            return Ok(None);
        };
        if accepted.fingerprint != draft.fingerprint {
            return Err(key_reused());
        }
        self.counts.replayed_sends += 1;
        Ok(Some(reply(accepted.status, accepted.body.clone())))
    }

    fn remember(&mut self, draft: &Draft<'_>, status: u16, answer: String) -> Response {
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

    fn one_message(&self, place: Place) -> String {
        format!(
            r#"{{"message_id":"{}","message":{}}}"#,
            self.chats.at(place).1.id,
            self.row(place)
        )
    }

    fn chat_in(&self, body: &Value) -> Result<usize, Refusal> {
        let field = self.options().id_field();
        self.find_chat(
            body[field]
                .as_str()
                .ok_or_else(|| INVALID.because(format!("{field} is required.")))?,
        )
    }

    /// The conversation with exactly these people, and whether it is new.
    fn chat_with(&mut self, to: &Value, message: &Value) -> Result<(usize, bool), Refusal> {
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
    fn accept(&mut self, chat: usize, draft: &Draft<'_>) -> Result<Vec<Place>, Refusal> {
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
