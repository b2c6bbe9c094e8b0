//! The API since 29 August 2026: a WebSocket, chats, and UUIDs.

use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Api, Identity, Key, MessageBody, Parts, Rate, Rates, TextPart, Traits, WriteRoute, react,
    tapback,
};
use crate::command::{Action, Failure, Reaction, Recipient, Send};
use crate::config::{Generation, Transport};
use crate::relay::RelayError;
use crate::relay::client::{Call, Client};
use crate::relay::text::TextLimit;

pub const TRAITS: Traits = Traits {
    generation: Generation::Current,
    pull: Transport::Websocket,
    webhook_stops_pull: true,
    chats: "chats",
    subscriptions: "webhook-subscriptions",
};

pub struct Current;

impl Api for Current {
    fn traits(&self) -> Traits {
        TRAITS
    }

    fn send(&self, send: &Send, key: &Key) -> Result<Vec<Call>, Failure> {
        #[derive(Serialize)]
        struct Body<'a> {
            #[serde(skip_serializing_if = "Option::is_none")]
            to: Option<&'a [String]>,
            message: MessageBody<'a>,
        }

        let (path, to): (&[&str], _) = match &send.recipient {
            Recipient::Conversation(chat) => (&["v1", "chats", chat.as_str(), "messages"], None),
            Recipient::Handles(handles) => (&["v1", "messages"], Some(handles.as_slice())),
        };
        let limit = TextLimit::Utf16Units(10_000);
        let messages = Parts::of(&send.content, limit, 1, |value| TextPart::Value { value })?;
        let calls = messages.into_iter().enumerate().map(|(number, parts)| {
            let message = MessageBody::new(send, number, parts);
            Call::post(path, &Body { to, message }).keyed(key.header(number, 1))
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
        let method = if started {
            Method::POST
        } else {
            Method::DELETE
        };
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
        Call::get(&["v1", "chats", chat, "messages"])
            .query("order", "desc")
            .query("cursor", from)
    }
}

pub async fn identity(client: &Client) -> Result<Identity, RelayError> {
    #[derive(Deserialize)]
    struct Cards {
        contact_cards: [Card; 1],
    }
    #[derive(Deserialize)]
    struct Card {
        handle: String,
    }

    match client.call(&Call::get(&["v1", "me"])).await {
        // Early revisions tell an agent only its handle.
        Err(error) if error.is_not_found() => {
            let cards: Cards = client
                .call(&Call::get(&["v1", "contact_card"]))
                .await?
                .json()?;
            let [Card { handle }] = cards.contact_cards;
            Ok(Identity {
                id: handle.clone(),
                handle: Some(handle),
            })
        }
        answer => answer?.json(),
    }
}
