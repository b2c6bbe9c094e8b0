//! Relay's envelope: the few fields that routing needs, beside the untouched bytes.

use bytes::Bytes;
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::util::json::{Loose, Object};

pub const MESSAGE_RECEIVED: &str = "message.received";
pub const GAP: &str = "bridge.gap";
pub const BACKFILLED: &str = "bridge.message.backfilled";

#[derive(Clone, Debug)]
pub struct Event {
    pub id: String,
    pub event_type: String,
    /// `/relay/agents/<agent_id>`. An event's identity is this and its id.
    pub source: String,
    pub conversation: Option<String>,
    /// As written, and parsed. `None` unless it is RFC 3339.
    pub created_at: Option<(String, Timestamp)>,
    pub sender_kind: Option<String>,
    /// For a received or backfilled message, the id that it has in Relay's history.
    pub message_id: Option<String>,
    pub trace_id: Option<String>,
    pub body: Bytes,
}

/// Says where a body went wrong, and quotes none of it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotAnEvent {
    #[error("the body is not a JSON object (line {0}, column {1})")]
    Malformed(usize, usize),
    #[error("the body is not UTF-8")]
    NotText,
    #[error("the body has no `{0}`")]
    Missing(&'static str),
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Envelope<'a> {
    event_id: Loose<'a>,
    event_type: Loose<'a>,
    agent_id: Loose<'a>,
    created_at: Loose<'a>,
    trace_id: Loose<'a>,
    chat_id: Loose<'a>,
    conversation_id: Loose<'a>,
    data: Object<Data<'a>>,
}

/// `data`, or an object inside it: each API version nests the same few names differently.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Data<'a> {
    id: Loose<'a>,
    kind: Loose<'a>,
    chat_id: Loose<'a>,
    conversation_id: Loose<'a>,
    chat: Loose<'a>,
    message: Loose<'a>,
    call: Loose<'a>,
    reaction: Loose<'a>,
    from_handle: Loose<'a>,
    sender_handle: Loose<'a>,
    sender: Loose<'a>,
    actor: Loose<'a>,
}

impl Data<'_> {
    fn conversation(&self) -> Option<String> {
        self.chat_id
            .text()
            .or_else(|| self.conversation_id.text())
            .or_else(|| self.chat.object::<Data>().id.text())
    }

    fn sender_kind(&self) -> Option<String> {
        [self.from_handle, self.sender_handle, self.sender, self.actor]
            .into_iter()
            .find_map(|sender| sender.object::<Data>().kind.text())
    }
}

impl Event {
    /// Only `event_id` and `event_type` are required, so that no new shape is ever refused.
    pub fn parse(body: Bytes) -> Result<Self, NotAnEvent> {
        if !body.trim_ascii_start().starts_with(b"{") {
            return Err(NotAnEvent::Malformed(1, 1));
        }
        // One check of the whole is quicker than serde_json's, field by field.
        let text = str::from_utf8(&body).map_err(|_| NotAnEvent::NotText)?;
        let envelope: Envelope = serde_json::from_str(text)
            .map_err(|error| NotAnEvent::Malformed(error.line(), error.column()))?;
        let required = |field: Loose, name| field.text().ok_or(NotAnEvent::Missing(name));
        let id = required(envelope.event_id, "event_id")?;
        let event_type = required(envelope.event_type, "event_type")?;

        let Object(data) = envelope.data;
        let message: Data = data.message.object();
        let (call, reaction) = (data.call.object(), data.reaction.object());
        let places = [&data, &message, &call, &reaction];
        let conversation = envelope
            .chat_id
            .text()
            .or_else(|| envelope.conversation_id.text())
            .or_else(|| places.iter().find_map(|place| place.conversation()))
            .or_else(|| data.id.text().filter(|_| event_type == "chat.created"));
        let message_id = matches!(event_type.as_str(), MESSAGE_RECEIVED | BACKFILLED)
            .then(|| message.id.text().or_else(|| data.id.text()))
            .flatten();
        let created_at = envelope.created_at.text();

        Ok(Self {
            source: source_of(envelope.agent_id.text().as_deref().unwrap_or("unknown")),
            created_at: created_at.and_then(|text| text.parse().ok().map(|time| (text, time))),
            sender_kind: places.iter().find_map(|place| place.sender_kind()),
            trace_id: envelope.trace_id.text(),
            id,
            event_type,
            conversation,
            message_id,
            body,
        })
    }

    pub fn time(&self) -> Option<Timestamp> {
        self.created_at.as_ref().map(|(_, time)| *time)
    }

    /// When the event's message was written, which is a little before the event. Parses the body
    /// again.
    pub fn message_time(&self) -> Option<Timestamp> {
        #[derive(Default, Deserialize)]
        #[serde(default, bound(deserialize = "'de: 'a"))]
        struct Timed<'a> {
            data: Loose<'a>,
            message: Loose<'a>,
            created_at: Loose<'a>,
            sent_at: Loose<'a>,
        }

        self.message_id.as_ref()?;
        let data: Timed = serde_json::from_slice::<Timed>(&self.body).ok()?.data.object();
        let times = [data.message.object::<Timed>().created_at, data.sent_at];
        times.into_iter().find_map(Loose::read)
    }
}

/// The CloudEvents `source` of an agent's events.
pub fn source_of(agent_id: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    let mut source = String::with_capacity(agent_id.len() + 14);
    source.push_str("/relay/agents/");
    source.extend(utf8_percent_encode(agent_id, RESERVED));
    source
}

/// An event that the bridge makes itself, in Relay's envelope.
#[derive(Serialize)]
pub struct OwnEvent<'a, D> {
    pub event_id: String,
    pub event_type: &'static str,
    pub agent_id: &'a str,
    pub created_at: Timestamp,
    pub data: D,
}

impl<D: Serialize> OwnEvent<'_, D> {
    pub fn into_body(self) -> Bytes {
        crate::util::json::to_bytes(&self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn event(event_type: &str, data: &Value) -> Event {
        let body =
            json!({"event_id": "e", "event_type": event_type, "agent_id": "a", "data": data});
        Event::parse(body.to_string().into()).unwrap()
    }

    #[test]
    fn the_conversation_is_found_wherever_an_api_version_keeps_it() {
        for (event_type, data) in [
            ("message.received", json!({"id": "m", "chat_id": "c"})),
            ("message.received", json!({"id": "m", "chat": {"id": "c"}})),
            ("message.received", json!({"message": {"conversation_id": "c"}})),
            ("message.unsent", json!({"conversation_id": "c"})),
            ("call.created", json!({"call": {"id": "x", "chat_id": "c"}})),
            ("chat.created", json!({"id": "c"})),
        ] {
            let found = event(event_type, &data).conversation;
            assert_eq!(found.as_deref(), Some("c"), "{data}");
        }
    }

    #[test]
    fn a_payment_id_is_not_taken_for_a_conversation() {
        let payment = event("payment.succeeded", &json!({"id": "p"}));
        assert_eq!((payment.conversation, payment.message_id), (None, None));
    }

    #[test]
    fn the_sender_and_the_message_are_found_in_both_shapes() {
        for data in [
            json!({"id": "m", "from_handle": {"kind": "user"}}),
            json!({"message": {"id": "m", "sender": {"kind": "user"}}}),
        ] {
            let event = event("message.received", &data);
            assert_eq!(event.sender_kind.as_deref(), Some("user"));
            assert_eq!(event.message_id.as_deref(), Some("m"));
        }
    }

    #[test]
    fn data_of_an_unexpected_shape_passes() {
        for data in [
            json!(["x", "y", "z"]),
            json!("text"),
            json!(null),
            json!(true),
            json!(-1.5),
            json!({"message": "text", "chat": 7, "chat_id": {}, "sender": []}),
        ] {
            assert_eq!(event("new.thing", &data).conversation, None);
        }
    }

    #[test]
    fn deep_nesting_passes_without_recursion() {
        let nested = "[".repeat(200_000) + &"]".repeat(200_000);
        let body = format!(r#"{{"event_id":"e","event_type":"t","data":{{"message":{nested}}}}}"#);
        assert_eq!(Event::parse(body.clone().into()).unwrap().body, body);
    }

    #[test]
    fn a_body_without_an_id_says_so() {
        let error = Event::parse(r#"{"event_type":"t"}"#.into()).unwrap_err();
        assert_eq!(error, NotAnEvent::Missing("event_id"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_in_a_field_comes_out_as_it_went_in(id in ".+", kind in ".+", chat in ".+") {
            let body = json!({"event_id": id, "event_type": kind, "data": {"chat_id": chat}});
            let event = Event::parse(body.to_string().into()).unwrap();
            prop_assert_eq!((event.id, event.event_type, event.conversation), (id, kind, Some(chat)));
        }

        #[test]
        fn a_damaged_body_is_refused_or_kept_whole(at in 0..60_usize, byte: u8) {
            let mut body = br#"{"event_id":"e1","event_type":"t","data":{"chat":{"id":"c"}}}"#.to_vec();
            body[at] = byte;
            if let Ok(event) = Event::parse(body.clone().into()) {
                prop_assert_eq!(event.body, body);
            }
        }
    }
}
