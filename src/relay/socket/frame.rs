//! Parses and writes the socket's frames.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio_tungstenite::tungstenite::{Message, Utf8Bytes};

use crate::model::dead_letter::truncate_for_header;
use crate::relay::error::RelayError;
use crate::util::json::Loose;

#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    Ready {
        acked_through: u64,
        heartbeat_ms: u64,
        window: usize,
    },
    Event {
        sequence: u64,
        body: Bytes,
    },
    FullSync {
        through: u64,
    },
    Ping,
    Error {
        code: String,
        retryable: bool,
    },
    Disconnect {
        reason: String,
    },
    /// A pong, or a type that this release does not know.
    Other,
}

/// Each field is read loosely, because a new type of frame may use these names in other ways.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct FrameFields<'a> {
    #[serde(rename = "type")]
    kind: Loose<'a>,
    sequence: Loose<'a>,
    event: Option<&'a RawValue>,
    acked_through: Loose<'a>,
    through_sequence: Loose<'a>,
    heartbeat_interval_ms: Loose<'a>,
    max_in_flight: Loose<'a>,
    retryable: Loose<'a>,
    code: Loose<'a>,
    reason: Loose<'a>,
}

impl Frame {
    pub fn parse(text: &Utf8Bytes) -> Result<Self, RelayError> {
        Self::read(text).ok_or_else(|| RelayError::Protocol("a frame is malformed".into()))
    }

    fn read(text: &Utf8Bytes) -> Option<Self> {
        let fields: FrameFields = serde_json::from_str(text).ok()?;
        let sequence = |field: Loose| field.scalar()?.parse().ok();
        let word = |field: Loose| truncate_for_header(&field.scalar().unwrap_or_default());
        Some(match fields.kind.text()?.as_str() {
            "event" => Self::Event {
                sequence: sequence(fields.sequence)?,
                body: AsRef::<Bytes>::as_ref(text).slice_ref(fields.event?.get().as_bytes()),
            },
            "ready" => Self::Ready {
                acked_through: sequence(fields.acked_through)?,
                heartbeat_ms: fields.heartbeat_interval_ms.read()?,
                window: fields.max_in_flight.read()?,
            },
            "full_sync" => Self::FullSync { through: sequence(fields.through_sequence)? },
            "ping" => Self::Ping,
            "error" => Self::Error {
                code: word(fields.code),
                retryable: fields.retryable.read().unwrap_or(false),
            },
            "disconnect" => Self::Disconnect { reason: word(fields.reason) },
            _ => Self::Other,
        })
    }
}

/// Relay's edge answers only these exact bytes.
pub fn ping() -> Message {
    Message::Text(Utf8Bytes::from_static(r#"{"type":"ping"}"#))
}

pub fn pong() -> Message {
    Message::Text(Utf8Bytes::from_static(r#"{"type":"pong"}"#))
}

pub fn ack(through: u64) -> Message {
    Message::text(format!(r#"{{"type":"ack","through_sequence":"{through}"}}"#))
}

pub fn full_sync_complete(through: u64) -> Message {
    Message::text(format!(r#"{{"type":"full_sync_complete","through_sequence":"{through}"}}"#))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_keeps_its_bytes() {
        let body = r#"{ "b":1.10, "a":"\u00e9" }"#;
        let text = format!(r#"{{"type":"event","sequence":"42","event":{body}}}"#);
        let expected = Frame::Event { sequence: 42, body: body.into() };
        assert_eq!(Frame::parse(&text.into()).unwrap(), expected);
    }

    #[test]
    fn an_unknown_frame_is_passed_over_and_a_broken_one_is_not() {
        assert_eq!(
            Frame::parse(&r#"{"type":"new","sequence":[],"retryable":1}"#.into()).unwrap(),
            Frame::Other
        );
        assert!(Frame::parse(&r#"{"type":"event","sequence":"x","event":{}}"#.into()).is_err());
    }
}
