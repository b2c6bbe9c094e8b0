//! The API until August 2026: a long poll whose cursor is the acknowledgement.

use serde::Serialize;
use serde_json::json;

use super::adapter::{Api, ApiProfile, Rate, Rates, WriteRoute};
use super::body::{MessageBody, Parts, TextPart, react, without_nulls};
use super::key::IdempotencyKey;
use crate::model::api::{ApiVersion, Transport};
use crate::model::command::{Action, Failure, Reaction, SendMessage, SendTarget};
use crate::relay::call::Call;
use crate::relay::text_splitting::TextLimit;

pub const PROFILE: ApiProfile = ApiProfile {
    version: ApiVersion::Cursor,
    transport: Transport::Poll,
    webhook_stops_pull: true,
    chats: "conversations",
    subscriptions: "webhooks",
};

/// Relay documents "8 KB". This is the smaller reading of that.
pub const TEXT_LIMIT: TextLimit = TextLimit::Bytes(8000);

pub struct CursorApi;

impl Api for CursorApi {
    fn profile(&self) -> ApiProfile {
        PROFILE
    }

    fn send(&self, send: &SendMessage, key: &IdempotencyKey) -> Result<Vec<Call>, Failure> {
        #[derive(Serialize)]
        struct CursorSend<'a> {
            conversation_id: &'a str,
            #[serde(flatten)]
            message: MessageBody<'a>,
        }

        let conversation_id = existing_conversation(send)?;
        // Each part becomes a message, and a group's `invocation_id` is good for one request.
        let requests = Parts::of(&send.content, TEXT_LIMIT, 30, |text| TextPart::Text { text })?;
        let calls = requests.into_iter().enumerate().map(|(number, parts)| {
            let body =
                CursorSend { conversation_id, message: MessageBody::new(send, number, parts) };
            Call::post(&["v1", "messages"], &body).keyed(key.header(number, 8))
        });
        Ok(calls.collect())
    }

    fn react(&self, reaction: &Reaction) -> Result<Call, Failure> {
        let (emoji, part_index) = (&reaction.emoji, reaction.part_index);
        react(reaction, json!({"type": "emoji", "emoji": emoji, "part_index": part_index}))
    }

    fn typing(&self, conversation: &str, started: bool, invocation_id: Option<&str>) -> Call {
        let body = without_nulls(json!({"started": started, "invocation_id": invocation_id}));
        Call::post(&["v1", PROFILE.chats, conversation, "typing"], &body)
    }

    fn read(&self, conversation: &str, message: Option<&str>) -> Result<Call, Failure> {
        read(PROFILE.chats, conversation, message)
    }

    fn rates(&self, action: &Action) -> Rates {
        let (per_conversation, per_agent) = match action {
            Action::Send(_) => (Some(Rate::new("send", 30, 10)), None),
            Action::React(_) => (None, Some(Rate::new("react", 120, 60))),
            Action::Typing { .. } => (None, Some(Rate::new("typing", 120, 60))),
            Action::Read { .. } => (None, Some(Rate::new("read", 240, 60))),
            Action::Request(_) | Action::Control(_) => (None, None),
        };
        Rates { per_conversation, per_agent }
    }

    fn write_route(&self, method: &str, path: &[&str]) -> WriteRoute {
        match (method, path) {
            ("POST", ["v1", "messages"]) => WriteRoute::Keyed,
            ("POST", ["v1", "messages", _, "reactions"]) => WriteRoute::Repeatable,
            (
                "POST",
                [
                    "v1",
                    "chats" | "conversations",
                    _,
                    "typing" | "read" | "delivered" | "responding",
                ],
            ) => WriteRoute::Repeatable,
            ("POST", ["v1", "attachments"]) => WriteRoute::Upload,
            _ => WriteRoute::Unkeyed,
        }
    }

    fn messages(&self, conversation: &str, from: Option<&str>) -> Call {
        messages(PROFILE.chats, conversation, from)
    }
}

// The `after` version uses the functions below too.

pub fn existing_conversation(send: &SendMessage) -> Result<&str, Failure> {
    match &send.recipient {
        SendTarget::Conversation(conversation) => Ok(conversation.as_str()),
        SendTarget::Handles(_) => Err(Failure::unsupported(
            "`to` needs the `current` API; on this API version an agent cannot start a conversation",
        )),
    }
}

pub fn read(chats: &str, conversation: &str, message: Option<&str>) -> Result<Call, Failure> {
    let needed = || Failure::invalid("`read` needs `message_id` on this API version");
    let body = json!({"message_id": message.ok_or_else(needed)?});
    Ok(Call::post(&["v1", chats, conversation, "read"], &body))
}

pub fn messages(chats: &str, conversation: &str, from: Option<&str>) -> Call {
    Call::get(&["v1", chats, conversation, "messages"]).query("before_sequence", from)
}
