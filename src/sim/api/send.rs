//! Reads a send and answers it, in each API version's shape.

use std::collections::HashMap;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::accept_send::{NewSend, fingerprint};
use super::error::{ApiError, FORBIDDEN, HandlerResult, INVALID, TOO_LARGE, key_reused, require};
use super::request::ApiRequest;
use crate::sim::ids;
use crate::sim::state::AgentState;

pub fn current(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let mut body = request.json()?;
    let message = body["message"].as_object_mut();
    let in_body = message.and_then(|message| message.remove("idempotency_key"));
    let is_text = in_body.as_ref().is_none_or(Value::is_string);
    require(is_text, "idempotency_key must be a string.")?;
    let in_body = in_body.as_ref().and_then(Value::as_str);
    let key = request.header("idempotency-key").or(in_body);
    let agree = in_body.is_none() || in_body == key;
    require(agree, "The two idempotency keys differ.")?;
    let fits = key.is_none_or(|key| (1..=255).contains(&key.chars().count()));
    require(fits, "An idempotency key has 1 to 255 characters.")?;
    let message = &body["message"];
    let is_flag = message.get("silent").is_none_or(Value::is_boolean);
    require(is_flag, "silent must be a boolean.")?;

    let raw_message = raw_field(&request.body, "message")?;
    let raw_parts = raw_field(raw_message.get().as_bytes(), "parts")?;
    let send =
        NewSend { key, fingerprint: fingerprint(request, &body), content: message, raw_parts };
    if let Some(replay) = state.replay(&send)? {
        return Ok(replay);
    }
    let creates_chat = request.head.uri.path() == "/v1/chats";
    if creates_chat && body["from"] != *state.handle {
        return Err(FORBIDDEN.because("from must be the agent's own handle."));
    }
    let (chat, is_new) = if request.id.is_empty() {
        state.chat_with(&body["to"], message)?
    } else {
        (state.find_chat(&request.id)?, false)
    };
    let locations = state.accept(chat, &send)?;
    let message = state.messages_json(&locations);
    let message = message.trim_matches(['[', ']']);

    let chat = &state.chats.all[chat];
    let (id, is_group, from) = (&chat.id, chat.is_group(), &state.handle);
    let handles = state.handles(chat);
    let rest = format_args!(r#""is_group":{is_group},"handles":{handles},"message":{message}"#);
    let answer = if creates_chat {
        format!(r#"{{"chat":{{"id":"{id}","display_name":null,{rest}}}}}"#)
    } else if request.id.is_empty() {
        format!(r#"{{"chat_id":"{id}","created_new_chat":{is_new},"from":"{from}",{rest}}}"#)
    } else {
        format!(r#"{{"chat_id":"{id}","message":{message}}}"#)
    };
    drop(handles);
    Ok(state.cache_response(&send, if creates_chat { 201 } else { 202 }, answer))
}

pub fn cursor(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let key = Some(request.required_key()?);
    let body = request.json()?;
    let send = flat_send(request, &body, key)?;
    if let Some(replay) = state.replay(&send)? {
        return Ok(replay);
    }
    let chat = state.chat_in(&body)?;
    let invocation = body["invocation_id"].as_str().unwrap_or_default();
    if state.chats.all[chat].is_group() && !state.chats.all[chat].invocations.contains(invocation) {
        return Err(FORBIDDEN.because("A group send needs an unused invocation_id."));
    }
    let locations = state.accept(chat, &send)?;
    state.chats.all[chat].invocations.remove(invocation);
    let answer = match locations.first() {
        Some(&first) if state.options().early_revision => state.one_message(first),
        _ => format!(r#"{{"messages":{}}}"#, state.messages_json(&locations)),
    };
    Ok(state.cache_response(&send, 202, answer))
}

pub fn after(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    if request.body.len() > 512 << 10 {
        return Err(TOO_LARGE.because("A message has 512 KB at most."));
    }
    let body = request.json()?;
    let chosen_id = body.get("message_id").map(|id| id.as_str().unwrap_or_default());
    let is_ulid = chosen_id.is_none_or(ids::is_message_ulid);
    require(is_ulid, "message_id must be msg_ and a lower-case ULID.")?;
    let v2 = request.head.uri.path().starts_with("/v2");
    if v2 {
        require(chosen_id.is_some(), "message_id is required.")?;
        let text = if state.options().says_chat() { "text" } else { "fallback_text" };
        only_fields(&body, &["message_id", "parts", "reply_to", text])?;
        only_fields(&body["reply_to"], &["message_id", "part_id"])?;
    }
    // Any other Idempotency-Key is ignored, so a retry is sent twice.
    let in_header = request.header("idempotency-key");
    let key = chosen_id.or(in_header.filter(|key| ids::is_message_ulid(key)));
    let send = flat_send(request, &body, key)?;
    if let Some(replay) = state.replay(&send)? {
        return Ok(replay);
    }
    if key.is_some_and(|id| {
        state.shared.client_ids.lock().contains(id) || state.chats.locate(id).is_some()
    }) {
        return Err(key_reused());
    }
    let chat =
        if request.id.is_empty() { state.chat_in(&body)? } else { state.find_chat(&request.id)? };
    let locations = state.accept(chat, &send)?;
    state.shared.client_ids.lock().extend(key.map(String::from));
    let answer = match locations.first() {
        Some(&location) if request.id.is_empty() => state.one_message(location),
        Some(&location) if v2 => format!(r#"{{"message":{}}}"#, state.message_json(location)),
        _ => format!(r#"{{"messages":{}}}"#, state.messages_json(&locations)),
    };
    let status = if request.id.is_empty() { 202 } else { 201 };
    Ok(state.cache_response(&send, status, answer))
}

/// Before `current`, `parts` is at the top of the body.
fn flat_send<'a>(
    request: &'a ApiRequest,
    body: &'a Value,
    key: Option<&'a str>,
) -> Result<NewSend<'a>, ApiError> {
    Ok(NewSend {
        key,
        fingerprint: fingerprint(request, body),
        content: body,
        raw_parts: raw_field(&request.body, "parts")?,
    })
}

fn only_fields(object: &Value, known: &[&str]) -> Result<(), ApiError> {
    let mut names = object.as_object().into_iter().flat_map(Map::keys);
    match names.find(|name| !known.contains(&name.as_str())) {
        Some(name) => Err(INVALID.because(format!("Unknown field {name}."))),
        None => Ok(()),
    }
}

fn raw_field<'a>(object: &'a [u8], name: &str) -> Result<&'a RawValue, ApiError> {
    let mut fields: HashMap<String, &RawValue> = serde_json::from_slice(object).unwrap_or_default();
    let missing = || INVALID.because(format!("{name} is required."));
    fields.remove(name).ok_or_else(missing)
}
