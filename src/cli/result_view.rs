//! Reads a command's result from the broker, and formats it as one line.

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::CliError;
use super::format::{counted, json_line};
use super::style::{GREEN, RED};
use crate::model::command::{Cancelled, Failure, Listing, Status};
use crate::telemetry::logging::OneLine;

/// The fields of a result that the tools use.
#[derive(Deserialize)]
pub struct ResultView {
    pub status: Status,
    pub action: Option<String>,
    pub agent: Option<String>,
    pub conversation_id: Option<String>,
    pub batch: Option<String>,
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

    pub fn response_as<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_str(self.response.as_ref()?.get()).ok()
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
            self.batch.as_ref().map(|name| format!("batch {name}")),
            (!self.message_ids.is_empty()).then(|| self.message_ids.join(" ")),
            self.response_text(),
            error.map(|error| format!("{}: {}", error.code, error.message)),
        ];
        let details: Vec<_> = details.into_iter().flatten().collect();
        format!("{status}  {}", OneLine(&details.join("  ")))
    }

    fn response_text(&self) -> Option<String> {
        let summary = match self.action.as_deref() {
            Some("cancel") => self.response_as().map(|Cancelled { cancelled, .. }| {
                format!("{} cancelled", counted(cancelled as usize, "command"))
            }),
            Some("list") => self.response_as().as_ref().map(listing_summary),
            _ => None,
        };
        summary.or_else(|| json_line(self.response.as_ref()?.get().as_bytes()))
    }
}

pub fn listing_summary(listing: &Listing) -> String {
    let waiting = counted(listing.waiting as usize, "command");
    format!("{waiting} waiting, {} not started", listing.cancellable)
}

/// Whether another command's result restarts a tool's timeout. A cancel may store millions of
/// results at once, and the one that the tool waits for may come after them.
pub fn extends_the_wait(result: &[u8]) -> bool {
    let failure = ResultView::parse(result).and_then(|result| result.error);
    failure.is_some_and(|failure| failure.code == Failure::CANCELLED)
}

pub fn unreadable_result() -> CliError {
    CliError::Running("a result is in a format that this release does not read".to_owned())
}
