//! Reactions, typing and receipts.

use serde_json::{Value, json};

use super::error::{ApiError, HandlerResult, INVALID, NOT_FOUND, require, required, respond};
use super::request::ApiRequest;
use super::response::no_content;
use crate::sim::ids;
use crate::sim::options::Generation;
use crate::sim::record::{Action, Route, What};
use crate::sim::state::AgentState;

const TAPBACKS: [&str; 6] = ["love", "like", "dislike", "laugh", "emphasize", "question"];

pub fn react(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let body = request.json()?;
    let name = match body["operation"].as_str() {
        Some("add") => "react",
        Some("remove") => "unreact",
        _ => return Err(INVALID.because("operation must be add or remove.")),
    };
    let reaction = match (body["type"].as_str(), state.options().says_chat()) {
        (Some("emoji"), false) => body["emoji"].as_str(),
        (Some("custom"), true) => body["custom_emoji"].as_str(),
        (Some(tapback), true) if TAPBACKS.contains(&tapback) => Some(tapback),
        _ => return Err(INVALID.because("Unknown reaction type.")),
    };
    let reaction = reaction.filter(|emoji| !emoji.is_empty());
    let reaction = required(reaction, "The emoji is missing.")?;
    let location = state.find_message(&request.id)?;
    if let Some(index) = body.get("part_index").filter(|index| !index.is_null()) {
        let parts: Vec<Value> =
            serde_json::from_str(&state.chats.at(location).1.parts).unwrap_or_default();
        let exists = index.as_u64().is_some_and(|at| at < parts.len() as u64);
        require(exists, "The message has no such part.")?;
    }
    let (id, reaction) = (Some(&*request.id), Some(reaction));
    state.record_action(Route::React, name, location.chat, id, reaction)?;

    let mut echoed = body.clone();
    echoed["message_id"] = request.id.as_str().into();
    let answer = match state.generation() {
        Generation::Current => {
            let accepted = json!({"status": "accepted", "trace_id": ids::trace_id(), "message": "Reaction accepted."});
            return respond(202, accepted);
        }
        Generation::Cursor => json!({"reaction": echoed}),
        Generation::After => json!({"reaction": echoed, "changed": true}),
    };
    respond(200, answer)
}

pub fn typing(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let started = match state.generation() {
        Generation::Current => Some(request.head.method == http::Method::POST),
        _ => request.json()?["started"].as_bool(),
    };
    let started = required(started, "started must be a boolean.")?;
    let chat = state.find_chat(&request.id)?;
    let name = if started { "typing" } else { "stop_typing" };
    state.record_action(Route::Typing, name, chat, None, None)?;
    Ok(no_content())
}

pub fn receipt(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let chat = state.find_chat(&request.id)?;
    if state.generation() == Generation::Current {
        state.record_action(Route::Read, "read", chat, None, None)?;
        return Ok(no_content());
    }
    let body = request.json()?;
    let id = required(body["message_id"].as_str(), "message_id is required.")?;
    let location = state.find_message(id)?;
    if location.chat != chat {
        return Err(NOT_FOUND.because("That message is in another conversation."));
    }
    let name = ["delivered", "responding"]
        .into_iter()
        .find(|name| request.head.uri.path().ends_with(name))
        .unwrap_or("read");
    state.record_action(Route::Read, name, chat, Some(id), None)?;
    let receipt = json!({"message_id": id, state.options().id_field(): request.id, "through_sequence": location.message + 1});
    respond(200, json!({"receipt": receipt, "advanced": true}))
}

impl AgentState {
    fn record_action(
        &mut self,
        route: Route,
        name: &'static str,
        chat: usize,
        message_id: Option<&str>,
        reaction: Option<&str>,
    ) -> Result<(), ApiError> {
        self.check_rate_limits(route, chat)?;
        let conversation_id = self.chats.all[chat].id.clone();
        let action = Action {
            name,
            conversation_id,
            message_id: message_id.map(Into::into),
            reaction: reaction.map(Into::into),
        };
        self.announce(|| What::Acted(action.clone()));
        self.actions.push(action);
        self.counts.actions += 1;
        Ok(())
    }
}
