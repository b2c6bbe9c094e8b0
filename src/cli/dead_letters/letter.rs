//! A dead letter as it was found, and how it is shown.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use serde::Serialize;
use serde_json::json;

use crate::admin::logging::OneLine;
use crate::broker::DeliveryTag;
use crate::cli::wording::{BOLD, DIM, RED, json_line, local_time};
use crate::dead_letter::{DeadLetter, Kind};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Whole,
    /// Some of its pieces are missing.
    Incomplete,
    /// Another program or a newer release wrote it.
    Unreadable,
}

pub struct Letter {
    pub id: String,
    pub state: State,
    /// What the headers say, unless it is unreadable.
    pub cover: Option<DeadLetter>,
    /// The pieces that were found, joined.
    pub body: Bytes,
    pub tags: Vec<DeliveryTag>,
}

impl Letter {
    pub fn flaw(&self) -> Option<&'static str> {
        match self.state {
            State::Whole => None,
            State::Incomplete => Some("incomplete: some of its pieces are missing"),
            State::Unreadable => Some("unreadable: not in a format that this release reads"),
        }
    }

    pub fn line(&self) -> String {
        let cover = self.cover.as_ref().map(|cover| {
            format!(
                "  {DIM}{}  {:<7}  {}{DIM:#}  {BOLD}{}{BOLD:#}: {}",
                local_time(cover.time),
                kind(cover),
                OneLine(cover.agent.as_deref().unwrap_or("-")),
                OneLine(&cover.code),
                OneLine(&cover.reason),
            )
        });
        let flaw = self.flaw().map(|flaw| format!("  {RED}({flaw}){RED:#}"));
        let (cover, flaw) = (cover.unwrap_or_default(), flaw.unwrap_or_default());
        format!("{}{cover}{flaw}", OneLine(&self.id))
    }

    pub fn page(&self) -> String {
        let cover = self.cover.as_ref();
        let rows = [
            ("id", Some(self.id.clone())),
            ("state", self.flaw().map(str::to_owned)),
            ("time", cover.map(|cover| cover.time.to_string())),
            ("kind", cover.map(|cover| kind(cover).to_owned())),
            ("agent", cover.and_then(|cover| cover.agent.clone())),
            ("code", cover.map(|cover| cover.code.clone())),
            ("reason", cover.map(|cover| cover.reason.clone())),
            ("key", cover.and_then(|cover| cover.idempotency_key.clone())),
            ("bytes", Some(self.body.len().to_string())),
            ("body", Some(String::from_utf8_lossy(&self.body).into())),
        ];
        let row = |(name, value): (&str, Option<String>)| {
            Some(format!("{DIM}{name:<7}{DIM:#}{}\n", OneLine(&value?)))
        };
        rows.into_iter().filter_map(row).collect()
    }

    pub fn json(&self, with_body: bool) -> String {
        let cover = self.cover.as_ref();
        let mut json = cover.map_or_else(|| json!({"id": self.id}), |cover| json!(cover));
        json["state"] = json!(self.state);
        json["bytes"] = self.body.len().into();
        match with_body.then(|| std::str::from_utf8(&self.body)) {
            Some(Ok(text)) => json["body"] = text.into(),
            Some(Err(_)) => json["body_base64"] = STANDARD.encode(&self.body).into(),
            None => {}
        }
        json_line(json.to_string().as_bytes()).unwrap_or_default()
    }
}

fn kind(cover: &DeadLetter) -> &'static str {
    match cover.kind {
        Kind::Command => "command",
        Kind::Event => "event",
    }
}
