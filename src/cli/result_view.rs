//! Reads a command's result from the broker, and formats it as one line.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::format::json_line;
use super::style::{GREEN, RED};
use crate::model::command::{Failure, Status};
use crate::telemetry::logging::OneLine;

/// The fields of a result that `send`, `tail` and `demo` use.
#[derive(Deserialize)]
pub struct ResultView {
    pub status: Status,
    pub action: Option<String>,
    pub agent: Option<String>,
    pub conversation_id: Option<String>,
    #[serde(default)]
    pub message_ids: Vec<String>,
    pub response: Option<Box<RawValue>>,
    pub error: Option<Failure>,
    pub time: Timestamp,
}

impl ResultView {
    pub fn parse(body: &[u8]) -> Option<Self> {
        serde_json::from_slice(body).ok()
    }

    pub fn line(&self) -> String {
        let status = match self.status {
            Status::Sent => format!("{GREEN}sent{GREEN:#}  "),
            Status::Failed => format!("{RED}failed{RED:#}"),
        };
        let error = self.error.as_ref();
        let details = [
            self.action.clone(),
            self.conversation_id.clone(),
            (!self.message_ids.is_empty()).then(|| self.message_ids.join(" ")),
            self.response.as_ref().and_then(|json| json_line(json.get().as_bytes())),
            error.map(|error| format!("{}: {}", error.code, error.message)),
        ];
        let details: Vec<_> = details.into_iter().flatten().collect();
        format!("{status}  {}", OneLine(&details.join("  ")))
    }
}
