//! A dead letter as read from the broker, and its formats for output.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use serde::Serialize;
use serde_json::json;

use crate::broker::DeliveryTag;
use crate::cli::format::{json_line, local_time};
use crate::cli::style::{BOLD, DIM, RED};
use crate::model::dead_letter::{DeadLetter, DeadLetterKind};
use crate::telemetry::logging::OneLine;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Integrity {
    Whole,
    /// Some of its pieces are missing.
    Incomplete,
    /// Another program or a newer release wrote it.
    Unreadable,
}

pub struct FoundLetter {
    pub id: String,
    pub integrity: Integrity,
    /// From the headers. `None` if the letter is unreadable.
    pub metadata: Option<DeadLetter>,
    /// The pieces that were found, joined.
    pub body: Bytes,
    /// The broker's messages that hold the pieces.
    pub tags: Vec<DeliveryTag>,
}

impl FoundLetter {
    /// Why the letter cannot be redriven, if it cannot.
    pub fn flaw(&self) -> Option<&'static str> {
        match self.integrity {
            Integrity::Whole => None,
            Integrity::Incomplete => Some("incomplete: some of its pieces are missing"),
            Integrity::Unreadable => Some("unreadable: not in a format that this release reads"),
        }
    }

    pub fn line(&self) -> String {
        let metadata = self.metadata.as_ref().map(|metadata| {
            format!(
                "  {DIM}{}  {:<7}  {}{DIM:#}  {BOLD}{}{BOLD:#}: {}",
                local_time(metadata.time),
                kind_name(metadata),
                OneLine(metadata.agent.as_deref().unwrap_or("-")),
                OneLine(&metadata.code),
                OneLine(&metadata.reason),
            )
        });
        let flaw = self.flaw().map(|flaw| format!("  {RED}({flaw}){RED:#}"));
        let (metadata, flaw) = (metadata.unwrap_or_default(), flaw.unwrap_or_default());
        format!("{}{metadata}{flaw}", OneLine(&self.id))
    }

    pub fn details(&self) -> String {
        let metadata = self.metadata.as_ref();
        let rows = [
            ("id", Some(self.id.clone())),
            ("state", self.flaw().map(str::to_owned)),
            ("time", metadata.map(|it| it.time.to_string())),
            ("kind", metadata.map(|metadata| kind_name(metadata).to_owned())),
            ("agent", metadata.and_then(|it| it.agent.clone())),
            ("code", metadata.map(|it| it.code.clone())),
            ("reason", metadata.map(|it| it.reason.clone())),
            ("key", metadata.and_then(|it| it.idempotency_key.clone())),
            ("bytes", Some(self.body.len().to_string())),
            ("body", Some(String::from_utf8_lossy(&self.body).into())),
        ];
        let row = |(name, value): (&str, Option<String>)| {
            Some(format!("{DIM}{name:<7}{DIM:#}{}\n", OneLine(&value?)))
        };
        rows.into_iter().filter_map(row).collect()
    }

    pub fn json(&self, with_body: bool) -> String {
        let metadata = self.metadata.as_ref();
        let mut json = metadata.map_or_else(|| json!({"id": self.id}), |metadata| json!(metadata));
        json["state"] = json!(self.integrity);
        json["bytes"] = self.body.len().into();
        match with_body.then(|| std::str::from_utf8(&self.body)) {
            Some(Ok(text)) => json["body"] = text.into(),
            Some(Err(_)) => json["body_base64"] = STANDARD.encode(&self.body).into(),
            None => {}
        }
        json_line(json.to_string().as_bytes()).unwrap_or_default()
    }
}

fn kind_name(metadata: &DeadLetter) -> &'static str {
    match metadata.kind {
        DeadLetterKind::Command => "command",
        DeadLetterKind::Event => "event",
    }
}
