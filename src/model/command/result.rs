//! The outcome of a command. The JSON Schema in `config/` is generated from these types.

use bytes::Bytes;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::model::dead_letter::truncate_for_header;

/// What became of a command.
#[derive(Debug, Serialize, JsonSchema)]
#[schemars(title = "Result")]
pub struct CommandResult {
    pub status: Status,
    #[serde(flatten)]
    pub labels: Labels,
    /// The messages that a `send` made. A long text that failed half way lists those that went.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub message_ids: Vec<String>,
    /// Relay's answer to a `request`, or the bridge's to a `cancel` or `list`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<serde_json::Value>")]
    pub response: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Failure>,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub time: Timestamp,
}

impl CommandResult {
    /// Allocates once: a buffer that grew to fit would double, and a response may be megabytes.
    pub fn to_bytes(&self) -> Bytes {
        let response = self.response.as_ref().map_or(0, |json| json.get().len());
        let mut json = Vec::with_capacity(response + 512);
        serde_json::to_writer(&mut json, self).expect("a result is valid JSON");
        json.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Sent,
    Failed,
}

/// What identifies a command to its author, as far as it could be read.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct Labels {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
    /// The agent's configured name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    /// After a send with `to`, the conversation that Relay chose.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conversation_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch: Option<String>,
    /// The command's own key, or the one that the bridge made for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idempotency_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub correlation_id: Option<String>,
}

impl Labels {
    /// Whether it is a `cancel` or a `list`, valid or not.
    pub fn is_control(&self) -> bool {
        matches!(self.action.as_deref(), Some("cancel" | "list"))
    }
}

/// Why a command failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    /// One of the bridge's codes, or Relay's own. After `in_doubt` or `expired`, Relay may have
    /// performed the command.
    pub code: String,
    /// For a person. It may quote the command, so the bridge never logs it.
    pub message: String,
}

impl Failure {
    pub const CANCELLED: &str = "cancelled";
    pub const EXPIRED: &str = "expired";
    pub const SUPERSEDED: &str = "superseded";

    /// Whether it says only that a best-effort `action` was no longer wanted, which is no fault.
    pub fn is_dropped(&self, action: Option<&str>) -> bool {
        matches!(action, Some("typing" | "stop_typing" | "read" | "list"))
            && [Self::EXPIRED, Self::SUPERSEDED].contains(&self.code.as_str())
    }

    /// Cuts the message short: one that quotes a large command could make a result too large to store.
    pub fn new(code: impl Into<String>, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: truncate_for_header(&message.into()) }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new("invalid_command", message)
    }

    /// For a request that must not be repeated.
    pub fn in_doubt(cause: impl std::fmt::Display) -> Self {
        let message = format!("Relay may have performed it, and its route takes no key: {cause}");
        Self::new("in_doubt", message)
    }

    pub fn cancel_without_backlog() -> Self {
        Self::unsupported(
            "`cancel` needs the backlog's destination: `relay-bridge check` says how to add it",
        )
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new("unsupported", message)
    }
}
