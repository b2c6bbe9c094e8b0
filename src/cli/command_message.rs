//! Makes the message that a tool publishes for a command.

use bytes::Bytes;
use serde::Serialize;

use super::CliError;
use crate::model::command::{self, Command, Labels, TICKET_HEADER};
use crate::model::message::Message;
use crate::telemetry::logging::OneLine;

/// The command that flags describe. An invalid one is a usage error, and leaves no dead letter.
pub fn body_from_flags(fields: &impl Serialize) -> Result<Bytes, CliError> {
    let mut fields = serde_json::to_value(fields)?;
    if let Some(fields) = fields.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    let body = crate::util::json::to_bytes(&fields);
    let (_, parsed) = command::parse(&body);
    parsed.map_err(|failure| CliError::Usage(OneLine(&failure.message).to_string()))?;
    Ok(body)
}

/// `ticket` is the message's id, and comes back on the result.
pub fn with_ticket(
    body: Bytes,
    labels: &Labels,
    command: Option<&Command>,
    ticket: String,
) -> Message {
    let message = Message {
        id: Some(ticket.clone()),
        order_key: command::conversation(labels, command),
        body,
        ..Message::default()
    };
    message.with(TICKET_HEADER, ticket)
}
