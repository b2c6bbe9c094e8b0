//! Each generation's request and answer for a send.

use std::collections::HashMap;

use serde_json::{Value, value::RawValue};

use super::{
    Answer, Call,
    draft::{Draft, fingerprint, key_reused},
    refusal::{FORBIDDEN, INVALID, Refusal, TOO_LARGE, require},
};
use crate::sim::{envelope::array, ids, state::State};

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
    let draft = flat_draft(call, &body, key)?;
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
    let draft = flat_draft(call, &body, key)?;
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

/// Before `current`, `parts` is at the top of the body.
fn flat_draft<'a>(
    call: &'a Call,
    body: &'a Value,
    key: Option<&'a str>,
) -> Result<Draft<'a>, Refusal> {
    Ok(Draft {
        key,
        fingerprint: fingerprint(call, body),
        content: body,
        raw_parts: raw_field(&call.body, "parts")?,
    })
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
