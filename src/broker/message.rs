//! What goes into a broker and what comes out, in no broker's spelling.

use std::borrow::Cow;

use bytes::Bytes;
use jiff::Timestamp;

use super::Position;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    Events,
    Commands,
    Results,
    DeadLetters,
    /// What replicas and command-line tools hand to the leader, the only writer of events.
    Inbox,
}

impl Destination {
    pub const ALL: [Self; 5] = [
        Self::Events,
        Self::Commands,
        Self::Results,
        Self::DeadLetters,
        Self::Inbox,
    ];
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// The dedupe key: Kafka's record key, `Nats-Msg-Id`, AMQP's `message_id`.
    /// The bridge sets it on all that it publishes.
    pub id: Option<String>,
    /// Picks the Kafka partition. Not stored.
    pub order_key: Option<String>,
    /// Set on events only.
    pub attributes: Option<Box<Attributes>>,
    /// Lower-case names. Values are any text, and come back unchanged.
    pub headers: Vec<(Cow<'static, str>, String)>,
    /// Stored untouched, with the content type `application/json`.
    pub body: Bytes,
}

impl Message {
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(key, _)| key == name)?;
        Some(value)
    }

    /// Adds a header, unless `value` is `None`.
    #[must_use]
    pub fn with(mut self, name: &'static str, value: impl Into<Option<String>>) -> Self {
        self.headers
            .extend(value.into().map(|value| (name.into(), value)));
        self
    }
}

/// An event's CloudEvents attributes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    pub id: String,
    pub event_type: String,
    pub source: String,
    pub subject: Option<String>,
    pub time: Option<String>,
    pub agent: String,
    pub sender_kind: Option<String>,
}

impl Attributes {
    /// Names and values, for an adapter to put its binding's prefix on.
    pub fn pairs(&self) -> impl Iterator<Item = (&'static str, &str)> {
        [
            ("specversion", Some("1.0")),
            ("id", Some(&self.id)),
            ("type", Some(&self.event_type)),
            ("source", Some(&self.source)),
            ("subject", self.subject.as_deref()),
            ("time", self.time.as_deref()),
            ("agent", Some(&self.agent)),
            ("senderkind", self.sender_kind.as_deref()),
        ]
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
    }

    /// The inverse of [`Self::pairs`], one pair at a time.
    pub fn set(&mut self, name: &str, value: String) {
        match name {
            "id" => self.id = value,
            "type" => self.event_type = value,
            "source" => self.source = value,
            "subject" => self.subject = Some(value),
            "time" => self.time = Some(value),
            "agent" => self.agent = value,
            "senderkind" => self.sender_kind = Some(value),
            _ => {}
        }
    }
}

/// A message as read from a broker. Anyone may have written it.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    pub message: Message,
    /// On brokers with a [`Log`](super::Log).
    pub position: Option<Position>,
    /// On brokers with a log, the same on every delivery.
    pub time: Option<Timestamp>,
    pub reply_to: Option<ReplyTo>,
}

/// Where a command's sender waits for the result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplyTo {
    pub address: String,
    pub correlation_id: Option<String>,
}

/// Proof that a broker holds a message. Every acknowledgement, to Relay or to a broker, takes one.
#[derive(Clone, Copy, Debug)]
pub struct Receipt(());

impl Receipt {
    /// For adapters, when the broker has confirmed a write.
    pub(super) fn confirmed() -> Self {
        Self(())
    }

    /// For a repeat of something that was confirmed earlier, or found by reading the broker back.
    pub fn already_stored() -> Self {
        Self(())
    }
}
