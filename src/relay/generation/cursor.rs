//! The API until August 2026: a long poll whose cursor is the acknowledgement.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Api, Identity, Key, MessageBody, Parts, Rate, Rates, TextPart, Traits, WriteRoute};
use super::{react, without_nulls};
use crate::command::{Action, Failure, Reaction, Recipient, Send};
use crate::config::{Generation, Transport};
use crate::relay::RelayError;
use crate::relay::client::{Call, Client};
use crate::relay::text::TextLimit;

pub const TRAITS: Traits = Traits {
    generation: Generation::Cursor,
    pull: Transport::Poll,
    webhook_stops_pull: true,
    chats: "conversations",
    subscriptions: "webhooks",
};

/// "8 KB", read the smaller way.
pub const TEXT_LIMIT: TextLimit = TextLimit::Bytes(8000);

pub struct Cursor;

impl Api for Cursor {
    fn traits(&self) -> Traits {
        TRAITS
    }

    fn send(&self, send: &Send, key: &Key) -> Result<Vec<Call>, Failure> {
        #[derive(Serialize)]
        struct Body<'a> {
            conversation_id: &'a str,
            #[serde(flatten)]
            message: MessageBody<'a>,
        }

        let conversation_id = existing_conversation(send)?;
        // Each part becomes a message, and a group's `invocation_id` is good for one request.
        let requests = Parts::of(&send.content, TEXT_LIMIT, 30, |text| TextPart::Text {
            text,
        })?;
        let calls = requests.into_iter().enumerate().map(|(number, parts)| {
            let body = Body {
                conversation_id,
                message: MessageBody::new(send, number, parts),
            };
            Call::post(&["v1", "messages"], &body).keyed(key.header(number, 8))
        });
        Ok(calls.collect())
    }

    fn react(&self, reaction: &Reaction) -> Result<Call, Failure> {
        let (emoji, part_index) = (&reaction.emoji, reaction.part_index);
        react(
            reaction,
            json!({"type": "emoji", "emoji": emoji, "part_index": part_index}),
        )
    }

    fn typing(&self, conversation: &str, started: bool, invocation_id: Option<&str>) -> Call {
        let body = without_nulls(json!({"started": started, "invocation_id": invocation_id}));
        Call::post(&["v1", TRAITS.chats, conversation, "typing"], &body)
    }

    fn read(&self, conversation: &str, message: Option<&str>) -> Result<Call, Failure> {
        read(TRAITS.chats, conversation, message)
    }

    fn rates(&self, action: &Action) -> Rates {
        rates(action)
    }

    fn write_route(&self, method: &str, path: &[&str]) -> WriteRoute {
        match (method, path) {
            ("POST", ["v1", "messages"]) => WriteRoute::Keyed,
            _ => write_route(method, path),
        }
    }

    fn messages(&self, conversation: &str, from: Option<&str>) -> Call {
        messages(TRAITS.chats, conversation, from)
    }
}

// The rest is also the `after` generation's.

/// For any route but a send's.
pub fn write_route(method: &str, path: &[&str]) -> WriteRoute {
    match (method, path) {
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

pub fn existing_conversation(send: &Send) -> Result<&str, Failure> {
    match &send.recipient {
        Recipient::Conversation(conversation) => Ok(conversation.as_str()),
        Recipient::Handles(_) => Err(Failure::unsupported(
            "`to` needs the `current` API; on this generation an agent cannot start a conversation",
        )),
    }
}

pub fn read(chats: &str, conversation: &str, message: Option<&str>) -> Result<Call, Failure> {
    let needed = || Failure::invalid("`read` needs `message_id` on this generation of the API");
    let body = json!({"message_id": message.ok_or_else(needed)?});
    Ok(Call::post(&["v1", chats, conversation, "read"], &body))
}

pub fn rates(action: &Action) -> Rates {
    let per_agent = match action {
        Action::React(_) => Some(Rate::new("react", 120, 60)),
        Action::Typing { .. } => Some(Rate::new("typing", 120, 60)),
        Action::Read { .. } => Some(Rate::new("read", 240, 60)),
        Action::Send(_) | Action::Request(_) => None,
    };
    Rates {
        per_conversation: matches!(action, Action::Send(_)).then_some(Rate::new("send", 30, 10)),
        per_agent,
    }
}

pub fn messages(chats: &str, conversation: &str, from: Option<&str>) -> Call {
    Call::get(&["v1", chats, conversation, "messages"]).query("before_sequence", from)
}

pub async fn identity(client: &Client) -> Result<Identity, RelayError> {
    #[derive(Deserialize)]
    struct Me {
        agent: Identity,
    }

    let me: Me = client
        .call(&Call::get(&["v1", "agents", "me"]))
        .await?
        .json()?;
    Ok(me.agent)
}
