//! What a command leaves behind: its result, a copy for a waiting sender, and a dead letter.

use tracing::warn;

use super::finished::PLACE_HEADER;
use super::identity::Place;
use super::job::Job;
use crate::broker::{BrokerError, Destination, Message, Receipt, Result};
use crate::command::{CommandResult, Failure, Status, TICKET_HEADER};
use crate::dead_letter::{self, DeadLetter, brief};
use crate::json;
use crate::roster::Member;
use crate::term::Term;

impl Job {
    /// The dead letter goes first: a command with a result is never looked at again.
    pub(super) async fn conclude(
        &self,
        term: &Term,
        member: Option<&Member>,
        mut result: CommandResult,
        traceparent: Option<String>,
    ) -> Result<Receipt> {
        let metrics = member.map_or(&term.metrics.no_agent, |member| &member.metrics);
        let is_typing = matches!(
            result.labels.action.as_deref(),
            Some("typing" | "stop_typing")
        );
        let (receipt, copy) = loop {
            if let Some(failure) = result.error.as_ref().filter(|_| !is_typing) {
                Box::pin(self.bury(term, &result, failure)).await?;
                metrics.commands_dead_lettered.inc();
            }
            let message = self
                .result_message(&result)
                .with("traceparent", traceparent.clone());
            let copy = (self.delivery.stored.reply_to.clone()).map(|to| (to, message.clone()));
            match term.session.publish(Destination::Results, message).await {
                Ok(receipt) => break (receipt, copy),
                Err(BrokerError::Refused(reason)) if result.response.take().is_some() => {
                    let message = format!("Relay's answer does not fit in a result: {reason}");
                    result.error = Some(Failure::new("too_large", message));
                    result.status = Status::Failed;
                }
                Err(error) => return Err(error),
            }
        };
        match result.status {
            Status::Sent => metrics.commands_sent.inc(),
            Status::Failed => metrics.commands_failed.inc(),
        };
        if let Some((to, copy)) = copy {
            // The sender chose the address, and one that is slow must not hold up the lane.
            let session = term.session.clone();
            tokio::spawn(async move { session.broker().reply(&to, copy).await });
        }
        Ok(receipt)
    }

    fn result_message(&self, result: &CommandResult) -> Message {
        Message {
            id: Some(self.identity.id()),
            order_key: result.labels.conversation_id.clone(),
            body: json::to_bytes(result),
            ..Message::default()
        }
        .with(PLACE_HEADER, Place::of(&self.delivery).map(Place::write))
        .with(TICKET_HEADER, self.header(TICKET_HEADER).map(str::to_owned))
    }

    async fn bury(
        &self,
        term: &Term,
        result: &CommandResult,
        failure: &Failure,
    ) -> Result<Receipt> {
        let letter = DeadLetter {
            id: self.identity.id(),
            kind: dead_letter::Kind::Command,
            agent: result.labels.agent.clone(),
            code: failure.code.clone(),
            reason: failure.message.clone(),
            idempotency_key: result.labels.idempotency_key.clone(),
            time: result.time,
            body: self.delivery.stored.message.body.clone(),
        };
        let receipt = letter.publish(&term.session).await?;
        warn!(
            code = brief(&letter.code),
            id = letter.id,
            "a command became a dead letter"
        );
        Ok(receipt)
    }
}
