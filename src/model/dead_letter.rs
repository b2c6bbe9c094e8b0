//! A dead letter: an event or command that failed for good, with the reason in its headers.

use bytes::Bytes;
use jiff::Timestamp;
use serde::Serialize;

use super::message::Message;

const VERSION: &str = "1";

/// The command's idempotency key. A redriven command keeps it, so that Relay can tell a repeat.
pub const KEY_HEADER: &str = "bridge-key";
pub const AGENT_HEADER: &str = "bridge-agent";

/// Room in each piece for the headers, which [`truncate_for_header`] keeps short.
const HEADER_ROOM: usize = 16 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DeadLetterKind {
    Command,
    Event,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DeadLetter {
    /// The same when a crash makes the bridge write the letter again.
    pub id: String,
    pub kind: DeadLetterKind,
    pub agent: Option<String>,
    pub code: String,
    pub reason: String,
    pub idempotency_key: Option<String>,
    pub time: Timestamp,
    #[serde(skip)]
    pub body: Bytes,
}

/// One broker message of a dead letter. `letter.body` is this piece's share.
#[derive(Debug)]
pub struct Piece {
    pub letter: DeadLetter,
    /// From 1.
    pub number: usize,
    pub of: usize,
}

impl DeadLetter {
    /// The letter as one message or more, each within a broker's `size_limit`.
    pub fn split(&self, size_limit: usize) -> Vec<Message> {
        let size = (size_limit - HEADER_ROOM.min(size_limit / 2)).max(1);
        let of = self.body.len().div_ceil(size).max(1);
        let mut rest = self.body.clone();
        let piece = |number| self.piece(number, of, rest.split_to(size.min(rest.len())));
        (1..=of).map(piece).collect()
    }

    fn piece(&self, number: usize, of: usize, body: Bytes) -> Message {
        let kind = match self.kind {
            DeadLetterKind::Command => "command",
            DeadLetterKind::Event => "event",
        };
        let piece = format!("{number}/{of}");
        let id = match of {
            1 => self.id.clone(),
            _ => format!("{}:{piece}", self.id),
        };
        Message { id: Some(id), order_key: Some(self.id.clone()), body, ..Message::default() }
            .with("bridge-format", VERSION.to_owned())
            .with("bridge-letter", self.id.clone())
            .with("bridge-piece", piece)
            .with("bridge-kind", kind.to_owned())
            .with("bridge-code", truncate_for_header(&self.code))
            .with("bridge-reason", truncate_for_header(&self.reason))
            .with("bridge-time", self.time.to_string())
            .with(AGENT_HEADER, self.agent.as_deref().map(truncate_for_header))
            .with(KEY_HEADER, self.idempotency_key.clone())
    }
}

impl Piece {
    /// `None` for a message that is no dead letter in a format that this release reads.
    pub fn read(message: &Message) -> Option<Self> {
        let text = |name| message.header(name).map(str::to_owned);
        (message.header("bridge-format") == Some(VERSION)).then_some(())?;
        let (number, of) = message.header("bridge-piece")?.split_once('/')?;
        let letter = DeadLetter {
            id: text("bridge-letter")?,
            kind: match message.header("bridge-kind")? {
                "command" => DeadLetterKind::Command,
                "event" => DeadLetterKind::Event,
                _ => return None,
            },
            agent: text(AGENT_HEADER),
            code: text("bridge-code")?,
            reason: text("bridge-reason")?,
            idempotency_key: text(KEY_HEADER),
            time: message.header("bridge-time")?.parse().ok()?,
            body: message.body.clone(),
        };
        Some(Self { letter, number: number.parse().ok()?, of: of.parse().ok()? })
    }
}

/// Cuts text that came from outside to a length that fits in a header.
pub fn truncate_for_header(text: &str) -> String {
    text[..text.floor_char_boundary(1000)].to_owned()
}
