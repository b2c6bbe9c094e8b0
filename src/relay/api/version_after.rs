//! The API of late August 2026: a log that is never acknowledged, and sends keyed by message id.

use serde::Serialize;
use serde_json::json;

use super::adapter::{Api, ApiProfile, Rates, WriteRoute};
use super::body::{MessageBody, Parts, TextPart, react, tapback};
use super::key::IdempotencyKey;
use super::version_cursor::{self, CursorApi};
use crate::model::api::ApiVersion;
use crate::model::command::{Action, Failure, Reaction, SendMessage};
use crate::relay::call::Call;

/// Revisions of this version call a conversation by one of two names, in routes and fields.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AfterApi {
    Conversations,
    Chats,
}

impl Api for AfterApi {
    fn profile(&self) -> ApiProfile {
        ApiProfile {
            version: ApiVersion::After,
            webhook_stops_pull: false,
            chats: match self {
                Self::Conversations => "conversations",
                Self::Chats => "chats",
            },
            ..version_cursor::PROFILE
        }
    }

    fn send(&self, send: &SendMessage, key: &IdempotencyKey) -> Result<Vec<Call>, Failure> {
        #[derive(Serialize)]
        struct AfterSend<'a> {
            message_id: String,
            #[serde(flatten)]
            message: MessageBody<'a>,
            #[serde(skip_serializing_if = "Option::is_none")]
            text: Option<&'a str>,
        }

        // Unlike /v1, this route refuses a send that it cannot deduplicate.
        let conversation = version_cursor::existing_conversation(send)?;
        let path = ["v2", self.profile().chats, conversation, "messages"];
        let part = |text| TextPart::Text { text };
        let messages = Parts::of(&send.content, version_cursor::TEXT_LIMIT, 1, part)?;
        let calls = messages.into_iter().enumerate().map(|(number, parts)| {
            let mut message = MessageBody::new(send, number, parts);
            let body = AfterSend {
                message_id: key.fit(number, is_message_id, message_id),
                text: message.fallback_text.take_if(|_| *self == Self::Chats),
                message,
            };
            Call::post(&path, &body)
        });
        Ok(calls.collect())
    }

    fn react(&self, reaction: &Reaction) -> Result<Call, Failure> {
        let (emoji, part) = (&reaction.emoji, &reaction.part_id);
        let fields = match self {
            Self::Conversations => json!({"type": "emoji", "emoji": emoji, "target_part_id": part}),
            Self::Chats => {
                let (kind, custom) = tapback(emoji);
                json!({"type": kind, "custom_emoji": custom, "target_part_id": part})
            }
        };
        react(reaction, fields)
    }

    fn typing(&self, conversation: &str, started: bool, _: Option<&str>) -> Call {
        let path = ["v1", self.profile().chats, conversation, "typing"];
        Call::post(&path, &json!({"started": started}))
    }

    fn read(&self, conversation: &str, message: Option<&str>) -> Result<Call, Failure> {
        version_cursor::read(self.profile().chats, conversation, message)
    }

    fn rates(&self, action: &Action) -> Rates {
        CursorApi.rates(action)
    }

    fn write_route(&self, method: &str, path: &[&str]) -> WriteRoute {
        match (method, path) {
            ("POST", ["v1", "messages"] | [_, "chats" | "conversations", _, "messages"]) => {
                WriteRoute::KeyedByMessageId
            }
            _ => CursorApi.write_route(method, path),
        }
    }

    fn messages(&self, conversation: &str, from: Option<&str>) -> Call {
        version_cursor::messages(self.profile().chats, conversation, from)
    }
}

const CROCKFORD: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";

fn is_message_id(key: &str) -> bool {
    let is_ulid = |id: &str| id.len() == 26 && id.bytes().all(|digit| CROCKFORD.contains(&digit));
    key.strip_prefix("msg_").is_some_and(is_ulid)
}

/// The hash as a ULID. Its time part means nothing, because it must not change between retries.
fn message_id(hash: u128) -> String {
    let digit = |place: u32| char::from(CROCKFORD[(hash >> (5 * place)) as usize % 32]);
    "msg_".chars().chain((0..26).rev().map(digit)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_spelt_as_a_ulid() {
        assert_eq!(message_id(u128::MAX), "msg_7zzzzzzzzzzzzzzzzzzzzzzzzz");
        assert_eq!(message_id(33), "msg_00000000000000000000000011");
    }

    #[test]
    fn two_agents_with_one_key_get_different_message_ids() {
        let id = |agent_id| {
            IdempotencyKey { base: "reply-1", agent_id }.fit(0, is_message_id, message_id)
        };
        assert!(is_message_id(&id("a")));
        assert_ne!(id("a"), id("b"));
    }
}
