//! A broker message, in a form that every adapter translates from and to.

use std::borrow::Cow;

use bytes::Bytes;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// The dedupe key: Kafka's record key, `Nats-Msg-Id`, AMQP's `message_id`.
    /// The bridge sets it on all that it publishes.
    pub id: Option<String>,
    /// Messages with one key stay in order. On Kafka it picks the partition. Not stored.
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
        self.headers.extend(value.into().map(|value| (name.into(), value)));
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
