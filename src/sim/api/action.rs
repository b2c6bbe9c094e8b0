//! Reactions, typing and receipts.

use serde_json::{Value, json};

use super::{
    Answer, Call, no_content,
    refusal::{INVALID, NOT_FOUND, Refusal, require},
    reply,
};
use crate::sim::{Action, Generation, Route, What, ids, state::State};

const TAPBACKS: [&str; 6] = ["love", "like", "dislike", "laugh", "emphasize", "question"];

pub fn react(state: &mut State, call: &Call) -> Answer {
    let body = call.json()?;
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
    let reaction = reaction
        .filter(|emoji| !emoji.is_empty())
        .ok_or_else(|| INVALID.because("The emoji is missing."))?;
    let place = state.find_message(&call.id)?;
    if let Some(index) = body.get("part_index").filter(|index| !index.is_null()) {
        let parts: Vec<Value> =
            serde_json::from_str(&state.chats.at(place).1.parts).unwrap_or_default();
        require(
            index
                .as_u64()
                .is_some_and(|index| index < parts.len() as u64),
            "The message has no such part.",
        )?;
    }
    state.act(
        Route::React,
        name,
        place.chat,
        Some(&call.id),
        Some(reaction),
    )?;

    let mut echoed = body.clone();
    echoed["message_id"] = call.id.as_str().into();
    let (status, answer) = match state.generation() {
        Generation::Current => (
            202,
            json!({"status": "accepted", "trace_id": ids::trace_id(), "message": "Reaction accepted."}),
        ),
        Generation::Cursor => (200, json!({"reaction": echoed})),
        Generation::After => (200, json!({"reaction": echoed, "changed": true})),
    };
    Ok(reply(status, answer.to_string()))
}

pub fn typing(state: &mut State, call: &Call) -> Answer {
    let started = match state.generation() {
        Generation::Current => call.head.method == http::Method::POST,
        _ => call.json()?["started"]
            .as_bool()
            .ok_or_else(|| INVALID.because("started must be a boolean."))?,
    };
    let chat = state.find_chat(&call.id)?;
    state.act(
        Route::Typing,
        if started { "typing" } else { "stop_typing" },
        chat,
        None,
        None,
    )?;
    no_content()
}

pub fn receipt(state: &mut State, call: &Call) -> Answer {
    let chat = state.find_chat(&call.id)?;
    if state.generation() == Generation::Current {
        state.act(Route::Read, "read", chat, None, None)?;
        return no_content();
    }
    let body = call.json()?;
    let id = body["message_id"]
        .as_str()
        .ok_or_else(|| INVALID.because("message_id is required."))?;
    let place = state.find_message(id)?;
    if place.chat != chat {
        return Err(NOT_FOUND.because("That message is in another conversation."));
    }
    let name = ["delivered", "responding"]
        .into_iter()
        .find(|name| call.head.uri.path().ends_with(name))
        .unwrap_or("read");
    state.act(Route::Read, name, chat, Some(id), None)?;
    let receipt = json!({"message_id": id, state.options().id_field(): call.id, "through_sequence": place.message + 1});
    Ok(reply(
        200,
        json!({"receipt": receipt, "advanced": true}).to_string(),
    ))
}

impl State {
    fn act(
        &mut self,
        route: Route,
        name: &'static str,
        chat: usize,
        message_id: Option<&str>,
        reaction: Option<&str>,
    ) -> Result<(), Refusal> {
        self.spend(route, chat)?;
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
