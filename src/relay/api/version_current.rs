//! The API since 29 August 2026: a WebSocket, chats, and UUIDs.

use http::Method;
use serde::Serialize;
use serde_json::json;

use super::adapter::{Api, ApiProfile, Rate, Rates, WriteRoute};
use super::body::{MessageBody, Parts, TextPart, react, tapback};
use super::key::IdempotencyKey;
use crate::model::api::{ApiVersion, Transport};
use crate::model::command::{Action, Failure, Reaction, SendMessage, SendTarget};
use crate::relay::call::Call;
use crate::relay::text_splitting::TextLimit;

pub const PROFILE: ApiProfile = ApiProfile {
    version: ApiVersion::Current,
    transport: Transport::Websocket,
    webhook_stops_pull: true,
    chats: "chats",
    subscriptions: "webhook-subscriptions",
};

pub struct CurrentApi;

impl Api for CurrentApi {
    fn profile(&self) -> ApiProfile {
        PROFILE
    }

    fn send(&self, send: &SendMessage, key: &IdempotencyKey) -> Result<Vec<Call>, Failure> {
        #[derive(Serialize)]
        struct CurrentSend<'a> {
            #[serde(skip_serializing_if = "Option::is_none")]
            to: Option<&'a [String]>,
            message: MessageBody<'a>,
        }

        let (path, to): (&[&str], _) = match &send.recipient {
            SendTarget::Conversation(chat) => (&["v1", "chats", chat.as_str(), "messages"], None),
            SendTarget::Handles(handles) => (&["v1", "messages"], Some(handles.as_slice())),
        };
        let limit = TextLimit::Utf16Units(10_000);
        let messages = Parts::of(&send.content, limit, 1, |value| TextPart::Value { value })?;
        let calls = messages.into_iter().enumerate().map(|(number, parts)| {
            let message = MessageBody::new(send, number, parts);
            Call::post(path, &CurrentSend { to, message }).keyed(key.header(number, 1))
        });
        Ok(calls.collect())
    }

    fn react(&self, reaction: &Reaction) -> Result<Call, Failure> {
        let (kind, custom_emoji) = tapback(&reaction.emoji);
        let fields = json!({
            "type": kind,
            "custom_emoji": custom_emoji,
            "part_index": reaction.part_index,
        });
        react(reaction, fields)
    }

    fn typing(&self, chat: &str, started: bool, _: Option<&str>) -> Call {
        let method = if started { Method::POST } else { Method::DELETE };
        Call::new(method, &["v1", "chats", chat, "typing"])
    }

    fn read(&self, chat: &str, _: Option<&str>) -> Result<Call, Failure> {
        Ok(Call::new(Method::POST, &["v1", "chats", chat, "read"]))
    }

    fn rates(&self, action: &Action) -> Rates {
        match action {
            Action::Send(_) => Rates {
                per_conversation: Some(Rate::new("send", 10, 10)),
                per_agent: Some(Rate::new("send", 300, 10)),
            },
            _ => Rates::default(),
        }
    }

    fn write_route(&self, method: &str, path: &[&str]) -> WriteRoute {
        match (method, path) {
            ("POST", ["v1", "messages" | "chats"])
            | ("POST", ["v1", "chats", _, "messages" | "share_contact_card"]) => WriteRoute::Keyed,
            ("PUT" | "DELETE", ["v1", "chats", _, "activity"])
            | ("POST" | "DELETE", ["v1", "chats", _, "typing"])
            | ("POST", ["v1", "chats", _, "read"] | ["v1", "messages", _, "reactions"]) => {
                WriteRoute::Repeatable
            }
            // A repeat only leaves an upload URL unused.
            ("POST", ["v1", "attachments"]) => WriteRoute::Repeatable,
            _ => WriteRoute::Unkeyed,
        }
    }

    fn messages(&self, chat: &str, from: Option<&str>) -> Call {
        Call::get(&["v1", "chats", chat, "messages"]).query("order", "desc").query("cursor", from)
    }
}
