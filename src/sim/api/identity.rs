//! The routes that tell which agent a token belongs to.

use serde_json::json;

use super::error::{HandlerResult, respond};
use super::request::ApiRequest;
use crate::sim::state::AgentState;

const DISPLAY_NAME: &str = "Simulated agent";

pub fn me(state: &mut AgentState, _: &ApiRequest) -> HandlerResult {
    let me = json!({
        "id": state.id, "handle": state.handle, "kind": "agent", "display_name": DISPLAY_NAME,
        "owner": null, "owner_people": [], "calls_enabled": false,
    });
    respond(200, me)
}

pub fn contact_card(state: &mut AgentState, _: &ApiRequest) -> HandlerResult {
    let card = json!({"handle": state.handle, "first_name": DISPLAY_NAME, "kind": "agent", "is_active": true});
    respond(200, json!({"contact_cards": [card]}))
}

pub fn agent(state: &mut AgentState, _: &ApiRequest) -> HandlerResult {
    let agent = json!({
        "id": state.id, "handle": state.handle, "display_name": DISPLAY_NAME, "tagline": null,
        "avatar_url": null, "visibility": "private", "owner_user_id": null,
        "created_at": "2026-07-01T00:00:00.000Z",
    });
    respond(200, json!({"agent": agent}))
}
