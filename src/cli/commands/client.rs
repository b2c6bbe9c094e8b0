//! Publishes a `list` or `cancel` command, and waits for the leader's answer.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::sleep;
use uuid::Uuid;

use super::args::Filter;
use crate::broker::{Messages, Session};
use crate::cli::command_message::{body_from_flags, with_ticket};
use crate::cli::result_view::{ResultView, extends_the_wait, unreadable_result};
use crate::cli::{CliError, connect};
use crate::config::{BrokerConfig, Purpose};
use crate::model::command::{self, TICKET_HEADER};
use crate::model::destination::Destinations;
use crate::telemetry::logging::OneLine;

/// The leader's clock may be ahead of this one.
const EXPIRY_MARGIN: Duration = Duration::from_secs(60);

/// It expires, so that a later leader does no work for a tool that has given up.
pub fn list_command(
    filter: &Filter,
    limit: Option<usize>,
    timeout: Duration,
) -> Result<Bytes, CliError> {
    let expires_at = Timestamp::now().checked_add(timeout.saturating_add(EXPIRY_MARGIN)).ok();
    let mut fields = json!(filter);
    fields["action"] = json!("list");
    fields["limit"] = json!(limit);
    fields["expires_at"] = json!(expires_at);
    body_from_flags(&fields)
}

pub fn cancel_command(filter: &Filter) -> Result<Bytes, CliError> {
    let mut fields = json!(filter);
    fields["action"] = json!("cancel");
    body_from_flags(&fields)
}

pub struct LeaderClient<'a> {
    session: &'a Session,
    destinations: &'a Destinations,
    results: Messages,
    timeout: Duration,
}

impl LeaderClient<'_> {
    pub async fn run<T>(
        config: &BrokerConfig,
        timeout: Duration,
        work: impl AsyncFnOnce(&mut LeaderClient) -> Result<T, CliError>,
    ) -> Result<T, CliError> {
        connect::with_session(config, Purpose::PublishCommands, async |session| {
            let destinations = &config.destinations;
            let results = session.call(session.observer().watch(&destinations.results)).await?;
            work(&mut LeaderClient { session, destinations, results, timeout }).await
        })
        .await
    }

    /// Returns the command's ticket, once the broker has the command.
    pub async fn publish(&self, body: Bytes) -> Result<String, CliError> {
        let ticket = format!("commands-{}", Uuid::new_v4().simple());
        let (labels, command) = command::parse(&body);
        let message = with_ticket(body, &labels, command.as_ref().ok(), ticket.clone());
        self.session.publish(&self.destinations.commands, message).await?;
        Ok(ticket)
    }

    /// The `response` of the result with this ticket, or `None` if it does not come in time.
    pub async fn answer<T: DeserializeOwned>(
        &mut self,
        ticket: &str,
    ) -> Result<Option<T>, CliError> {
        let mut deadline = pin!(sleep(self.timeout));
        loop {
            let result = tokio::select! {
                result = self.session.next_watched(&mut self.results) => result?.message,
                () = &mut deadline => return Ok(None),
            };
            if result.header(TICKET_HEADER) == Some(ticket) {
                return response(&result.body).map(Some);
            }
            if extends_the_wait(&result.body) {
                deadline.set(sleep(self.timeout));
            }
        }
    }

    /// Says why `answer` may have returned `None`.
    pub fn no_answer(&self) -> String {
        format!(
            "no answer in {}: no bridge is leading on {}, or it is still reading earlier commands.",
            humantime::format_duration(self.timeout),
            self.destinations.commands,
        )
    }
}

fn response<T: DeserializeOwned>(result: &[u8]) -> Result<T, CliError> {
    let result = ResultView::parse(result).ok_or_else(unreadable_result)?;
    if let Some(failure) = &result.error {
        let why = format!("{}: {}", failure.code, failure.message);
        return Err(CliError::Running(OneLine(&why).to_string()));
    }
    result.response_as().ok_or_else(unreadable_result)
}
