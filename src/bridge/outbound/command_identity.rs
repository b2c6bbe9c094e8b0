//! The identity of a command, by which a redelivery is recognised.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::broker::{Delivery, Position};
use crate::util::digest::digest;

/// The same on every redelivery of a command, and different for two commands with equal bodies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct CommandIdentity(u128);

impl CommandIdentity {
    /// `None` for a delivery that has neither a position nor an id.
    pub fn of(delivery: &Delivery) -> Option<Self> {
        let message = &delivery.stored.message;
        let log_position = LogPosition::of(delivery).map(LogPosition::to_header);
        let name = log_position.as_ref().or(message.id.as_ref().filter(|id| !id.is_empty()))?;
        Some(Self::named(name, &message.body))
    }

    pub fn named(name: &str, body: &[u8]) -> Self {
        Self(digest(&[name.as_bytes(), body]))
    }

    pub fn random() -> Self {
        Self(Uuid::new_v4().as_u128())
    }

    /// Names the command's result and dead letter.
    pub fn id(self) -> String {
        format!("{:032x}", self.0)
    }

    /// The idempotency key of a command that brings none.
    pub fn key(self) -> String {
        format!("rb-{:032x}", self.0)
    }
}

impl From<CommandIdentity> for String {
    fn from(identity: CommandIdentity) -> Self {
        identity.id()
    }
}

impl TryFrom<String> for CommandIdentity {
    type Error = std::num::ParseIntError;

    fn try_from(id: String) -> Result<Self, Self::Error> {
        u128::from_str_radix(&id, 16).map(Self)
    }
}

/// A command's position in a broker's log. The time tells it from the same offset in a recreated log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct LogPosition {
    pub position: Position,
    pub unix_ms: i64,
}

impl LogPosition {
    pub fn of(delivery: &Delivery) -> Option<Self> {
        Some(Self {
            position: delivery.stored.position?,
            unix_ms: delivery.stored.time.map_or(0, |time| time.as_millisecond()),
        })
    }

    pub fn to_header(self) -> String {
        format!("{}:{}:{}", self.position.partition, self.position.offset, self.unix_ms)
    }

    pub fn from_header(text: &str) -> Option<Self> {
        let mut fields = text.split(':');
        let position = Position {
            partition: fields.next()?.parse().ok()?,
            offset: fields.next()?.parse().ok()?,
        };
        let unix_ms = fields.next()?.parse().ok()?;
        Some(Self { position, unix_ms })
    }
}

impl From<LogPosition> for String {
    fn from(position: LogPosition) -> Self {
        position.to_header()
    }
}

impl TryFrom<String> for LogPosition {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::from_header(&text).ok_or("not a position in a log")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::{DeliveryTag, Stored};

    #[test]
    fn the_position_decides_and_a_record_key_does_not() {
        let at = |offset, key: &str| {
            let mut stored = Stored::default();
            stored.message.id = Some(key.into());
            stored.position = Some(Position { partition: 0, offset });
            CommandIdentity::of(&Delivery { stored, tag: DeliveryTag(0), redelivered: false })
        };
        assert_eq!(at(1, "a"), at(1, "b"));
        assert_ne!(at(1, "a"), at(2, "a"));
    }
}
