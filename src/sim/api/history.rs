//! Paged conversations and messages.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::header::DATE;
use jiff::fmt::rfc2822::DateTimePrinter;
use serde_json::Value;

use super::{
    Answer, Call,
    refusal::{FORBIDDEN, INVALID, Refusal, require},
    reply,
};
use crate::sim::{Generation, chat::Place, envelope::array, state::State};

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
        state: &State,
        call: &Call,
        scope: &'a str,
        default_limit: usize,
    ) -> Result<Self, Refusal> {
        let decode = |cursor: String| {
            let text = String::from_utf8(STANDARD.decode(cursor).ok()?).ok()?;
            text.strip_prefix(scope)?.strip_prefix('>')?.parse().ok()
        };
        let invalid = || INVALID.because("The cursor does not belong to this list and order.");
        let after = call
            .parameter("cursor")
            .map(|cursor| decode(cursor).ok_or_else(invalid))
            .transpose()?;
        let stuck = state.switches.repeat_history_cursor;
        let limit = call.number("limit", 1..=100)?.unwrap_or(default_limit);
        Ok(Self {
            scope,
            after: after.filter(|_| !stuck),
            limit,
            stuck,
        })
    }

    /// The page's rows as a JSON array, and its `next_cursor`.
    fn page(&self, rest: impl Iterator<Item = (i64, impl std::fmt::Display)>) -> (String, Value) {
        let mut rows: Vec<_> = rest.take(self.limit + 1).collect();
        let more = rows.len() > self.limit || self.stuck;
        rows.truncate(self.limit);
        let next = rows
            .last()
            .filter(|_| more)
            .map(|(key, _)| STANDARD.encode(format!("{}>{key}", self.scope)));
        (array(rows.iter().map(|(_, row)| row)), next.into())
    }
}

pub fn chats(state: &mut State, call: &Call) -> Answer {
    let current = state.generation() == Generation::Current;
    let mut pager = Pager::new(state, call, "chats", if current { 20 } else { 50 })?;
    // A list that fits one page stays readable, so that the repeat can be met among messages.
    pager.stuck &= state.chats.all.len() > pager.limit;
    // `current` states no order. Before it, the most recently active come first.
    let key = |index: usize, active: i64| {
        if current {
            index as i64
        } else {
            (index as i64 & 0xfffff) - (active << 20)
        }
    };
    let keyed = state
        .chats
        .all
        .iter()
        .enumerate()
        .map(|(index, chat)| (key(index, chat.updated_at().0), chat));
    let mut rest: Vec<_> = keyed.filter(|(key, _)| Some(*key) > pager.after).collect();
    rest.sort_unstable_by_key(|(key, _)| *key);
    let (rows, next) = pager.page(
        rest.into_iter()
            .map(|(key, chat)| (key, state.chat_row(chat))),
    );
    let mut answer = reply(
        200,
        match (current, next) {
            (true, next) => format!(r#"{{"chats":{rows},"next_cursor":{next}}}"#),
            (false, Value::Null) => format!(r#"{{"conversations":{rows}}}"#),
            (false, next) => format!(r#"{{"conversations":{rows},"next_cursor":{next}}}"#),
        },
    );
    // No message may be later than the clock that the client is shown.
    let date = DateTimePrinter::new().timestamp_to_rfc9110_string(&state.now().timestamp());
    let date = date.ok().and_then(|date| date.parse().ok());
    answer.headers_mut().extend(date.map(|date| (DATE, date)));
    Ok(answer)
}

pub fn chat(state: &mut State, call: &Call) -> Answer {
    let row = state.chat_row(&state.chats.all[state.find_chat(&call.id)?]);
    Ok(reply(
        200,
        match state.generation() {
            Generation::Current => row.to_string(),
            _ => format!(r#"{{"conversation":{row}}}"#),
        },
    ))
}

pub fn message(state: &mut State, call: &Call) -> Answer {
    Ok(reply(
        200,
        state.row(state.find_message(&call.id)?).to_string(),
    ))
}

pub fn messages(state: &mut State, call: &Call) -> Answer {
    let chat = state.find_chat(&call.id)?;
    if state.chats.all[chat].unreadable {
        return Err(FORBIDDEN.because("The agent may not read this conversation."));
    }
    let page = if state.generation() == Generation::Current {
        by_cursor(state, call, chat)?
    } else {
        by_sequence(state, call, chat)?
    };
    state.counts.history_pages += 1;
    Ok(reply(200, page))
}

fn by_cursor(state: &State, call: &Call, chat: usize) -> Result<String, Refusal> {
    let order = call.parameter("order").unwrap_or_else(|| "asc".into());
    require(
        matches!(&*order, "asc" | "desc"),
        "order must be asc or desc.",
    )?;
    let scope = format!("{order} {}", call.id);
    let pager = Pager::new(state, call, &scope, 50)?;
    // A message's key is its place in the conversation, negated for `desc`.
    let count = state.chats.all[chat].messages.len() as i64;
    let keys = if order == "asc" {
        0..count
    } else {
        1 - count..1
    };
    let first = pager
        .after
        .map_or(keys.start, |after| after.saturating_add(1).max(keys.start));
    let (rows, next) = pager.page((first..keys.end).map(|key| {
        (
            key,
            state.row(Place {
                chat,
                message: key.unsigned_abs() as usize,
            }),
        )
    }));
    Ok(format!(r#"{{"messages":{rows},"next_cursor":{next}}}"#))
}

fn by_sequence(state: &State, call: &Call, chat: usize) -> Result<String, Refusal> {
    let limit = call.number("limit", 1..=100)?.unwrap_or(50);
    let before = call
        .number("before_sequence", 1..=usize::MAX >> 1)?
        .filter(|_| !state.switches.repeat_history_cursor);
    let end = state.chats.all[chat]
        .messages
        .len()
        .min(before.unwrap_or(usize::MAX) - 1);
    let rows = (0..end)
        .rev()
        .take(limit)
        .map(|message| state.row(Place { chat, message }));
    Ok(format!(r#"{{"messages":{}}}"#, array(rows)))
}
