//! Who a token stands for.

use serde_json::json;

use super::{Answer, Call, reply};
use crate::sim::state::State;

const DISPLAY_NAME: &str = "Simulated agent";

pub fn me(state: &mut State, _: &Call) -> Answer {
    let me = json!({
        "id": state.id, "handle": state.handle, "kind": "agent", "display_name": DISPLAY_NAME,
        "owner": null, "owner_people": [], "calls_enabled": false,
    });
    Ok(reply(200, me.to_string()))
}

pub fn contact_card(state: &mut State, _: &Call) -> Answer {
    let card = json!({"handle": state.handle, "first_name": DISPLAY_NAME, "kind": "agent", "is_active": true});
    Ok(reply(200, json!({"contact_cards": [card]}).to_string()))
}

pub fn agent(state: &mut State, _: &Call) -> Answer {
    let agent = json!({
        "id": state.id, "handle": state.handle, "display_name": DISPLAY_NAME, "tagline": null,
        "avatar_url": null, "visibility": "private", "owner_user_id": null,
        "created_at": "2026-07-01T00:00:00.000Z",
    });
    Ok(reply(200, json!({"agent": agent}).to_string()))
}
