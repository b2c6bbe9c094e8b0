//! Lists conversations and messages, in pages.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use super::error::{ApiError, FORBIDDEN, HandlerResult, INVALID, require, respond};
use super::request::ApiRequest;
use super::response::{reply, with_date};
use crate::sim::envelope::array;
use crate::sim::options::Generation;
use crate::sim::state::AgentState;
use crate::sim::state::chats::MessageLocation;

/// Pages a list whose items have ascending keys. A cursor holds the last key served, and is good
/// only for the list and order that `scope` names.
struct Pager<'a> {
    scope: &'a str,
    after: Option<i64>,
    limit: usize,
    stuck: bool,
}

impl<'a> Pager<'a> {
    fn new(
        state: &AgentState,
        request: &ApiRequest,
        scope: &'a str,
        default_limit: usize,
    ) -> Result<Self, ApiError> {
        let decode = |cursor: String| {
            let text = String::from_utf8(STANDARD.decode(cursor).ok()?).ok()?;
            text.strip_prefix(scope)?.strip_prefix('>')?.parse().ok()
        };
        let invalid = || INVALID.because("The cursor does not belong to this list and order.");
        let after = request.parameter("cursor").map(decode);
        let after = after.map(|key| key.ok_or_else(invalid)).transpose()?;
        let stuck = state.disruptions.repeat_history_cursor;
        let limit = request.number("limit", 1..=100)?.unwrap_or(default_limit);
        Ok(Self { scope, after: after.filter(|_| !stuck), limit, stuck })
    }

    /// The page's rows as a JSON array, and its `next_cursor`.
    fn page(&self, rest: impl Iterator<Item = (i64, impl std::fmt::Display)>) -> (String, Value) {
        let mut rows: Vec<_> = rest.take(self.limit + 1).collect();
        let more = rows.len() > self.limit || self.stuck;
        rows.truncate(self.limit);
        let last = rows.last().filter(|_| more);
        let next = last.map(|(key, _)| STANDARD.encode(format!("{}>{key}", self.scope)));
        (array(rows.iter().map(|(_, row)| row)), next.into())
    }
}

pub fn chats(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let current = state.generation() == Generation::Current;
    let mut pager = Pager::new(state, request, "chats", if current { 20 } else { 50 })?;
    // A list that fits one page does not repeat, so that a client gets as far as the messages.
    pager.stuck &= state.chats.all.len() > pager.limit;
    // `current` states no order. Before it, the most recently active come first.
    let key = |index: usize, active: i64| {
        if current { index as i64 } else { (index as i64 & 0xfffff) - (active << 20) }
    };
    let chats = state.chats.all.iter().enumerate();
    let keyed = chats.map(|(index, chat)| (key(index, chat.updated_at().0), chat));
    let mut rest: Vec<_> = keyed.filter(|(key, _)| Some(*key) > pager.after).collect();
    rest.sort_unstable_by_key(|(key, _)| *key);
    let rest = rest.iter().map(|(key, chat)| (*key, state.chat_json(chat)));
    let page = match pager.page(rest) {
        (rows, next) if current => format!(r#"{{"chats":{rows},"next_cursor":{next}}}"#),
        (rows, Value::Null) => format!(r#"{{"conversations":{rows}}}"#),
        (rows, next) => format!(r#"{{"conversations":{rows},"next_cursor":{next}}}"#),
    };
    // No message may be later than the clock that the client is shown.
    Ok(with_date(reply(200, page), state.now()))
}

pub fn chat(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let row = state.chat_json(&state.chats.all[state.find_chat(&request.id)?]);
    match state.generation() {
        Generation::Current => respond(200, row),
        _ => respond(200, format_args!(r#"{{"conversation":{row}}}"#)),
    }
}

pub fn message(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    respond(200, state.message_json(state.find_message(&request.id)?))
}

pub fn messages(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let chat = state.find_chat(&request.id)?;
    if state.chats.all[chat].unreadable {
        return Err(FORBIDDEN.because("The agent may not read this conversation."));
    }
    let page = if state.generation() == Generation::Current {
        by_cursor(state, request, chat)?
    } else {
        by_sequence(state, request, chat)?
    };
    state.counts.history_pages += 1;
    Ok(reply(200, page))
}

fn by_cursor(state: &AgentState, request: &ApiRequest, chat: usize) -> Result<String, ApiError> {
    let order = request.parameter("order").unwrap_or_else(|| "asc".into());
    let is_known = matches!(&*order, "asc" | "desc");
    require(is_known, "order must be asc or desc.")?;
    let scope = format!("{order} {}", request.id);
    let pager = Pager::new(state, request, &scope, 50)?;
    // A message's key is its place in the conversation, negated for `desc`.
    let count = state.chats.all[chat].messages.len() as i64;
    let keys = if order == "asc" { 0..count } else { 1 - count..1 };
    let next_key = pager.after.map_or(i64::MIN, |key| key.saturating_add(1));
    let (rows, next) = pager.page((next_key.max(keys.start)..keys.end).map(|key| {
        let message = key.unsigned_abs() as usize;
        (key, state.message_json(MessageLocation { chat, message }))
    }));
    Ok(format!(r#"{{"messages":{rows},"next_cursor":{next}}}"#))
}

fn by_sequence(state: &AgentState, request: &ApiRequest, chat: usize) -> Result<String, ApiError> {
    let limit = request.number("limit", 1..=100)?.unwrap_or(50);
    let before = request
        .number("before_sequence", 1..=usize::MAX >> 1)?
        .filter(|_| !state.disruptions.repeat_history_cursor);
    let count = state.chats.all[chat].messages.len();
    let end = count.min(before.unwrap_or(usize::MAX) - 1);
    let newest = (0..end).rev().take(limit);
    let rows = newest.map(|message| state.message_json(MessageLocation { chat, message }));
    Ok(format!(r#"{{"messages":{}}}"#, array(rows)))
}
