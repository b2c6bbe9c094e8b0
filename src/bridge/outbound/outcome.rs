//! Stores a command's outcome: its result, a copy for a waiting sender, and any dead letter.

use std::sync::Arc;

use tracing::warn;

use super::command_identity::LogPosition;
use super::finished_commands::POSITION_HEADER;
use super::job::Job;
use crate::bridge::dead_letters;
use crate::bridge::registry::RegisteredAgent;
use crate::bridge::term::Term;
use crate::broker::{BrokerError, Receipt, Result};
use crate::model::command::{CommandResult, Failure, Labels, Status, TICKET_HEADER};
use crate::model::dead_letter::{self, DeadLetter, truncate_for_header};
use crate::model::message::Message;
use crate::relay::{CommandResponse, ResponsePermit};
use crate::telemetry::traces::Span;
use crate::util::clock;

pub struct CommandOutcome {
    pub result: CommandResult,
    pub registered: Option<Arc<RegisteredAgent>>,
    pub span: Span,
    /// Whether the queue's next command may start before this is stored. After a crash this command
    /// would then be repeated out of order, which is harmless only for a send that Relay has accepted,
    /// and for a cancelled command.
    pub frees_queue_early: bool,
    /// Held for as long as Relay's answer to a `request` is in memory.
    pub response_permit: Option<ResponsePermit>,
}

impl CommandOutcome {
    pub fn new(
        job: &Job,
        labels: Labels,
        registered: Option<Arc<RegisteredAgent>>,
        progress: CommandResponse,
        error: Option<Failure>,
        mut span: Span,
    ) -> Box<Self> {
        if let Some(failure) = &error {
            span.fail(&failure.code);
        }
        let labels = Labels {
            idempotency_key: Some(job.idempotency_key(&labels)),
            agent: registered.as_ref().map(|it| it.config.name.clone()).or(labels.agent),
            conversation_id: labels.conversation_id.or(progress.conversation_id),
            ..labels
        };
        let result = CommandResult {
            status: error.as_ref().map_or(Status::Sent, |_| Status::Failed),
            labels,
            message_ids: progress.message_ids,
            response: progress.response,
            error,
            time: clock::now(),
        };
        let response_permit = progress.response_permit;
        Box::new(Self { result, registered, span, frees_queue_early: false, response_permit })
    }

    /// The dead letter goes first: a command with a result is never looked at again.
    pub async fn store(mut self: Box<Self>, term: &Term, job: &Job) -> Result<Receipt> {
        let registered = self.registered.take();
        let metrics =
            registered.as_ref().map_or(&term.metrics.no_agent, |registered| &registered.metrics);
        let action = self.result.labels.action.as_deref();
        let is_dropped = self.result.error.as_ref().is_some_and(|it| it.is_dropped(action));
        let is_cancelled =
            self.result.error.as_ref().is_some_and(|it| it.code == Failure::CANCELLED);
        let is_control = self.result.labels.is_control();
        // Redriven later, these would do something else than their author meant.
        let is_fleeting = is_control || matches!(action, Some("typing" | "stop_typing"));
        let is_kept = !is_dropped && !is_cancelled && !is_fleeting;
        let (receipt, copy) = loop {
            if let Some(failure) = self.result.error.as_ref().filter(|_| is_kept) {
                Box::pin(self.dead_letter(term, job, failure)).await?;
                metrics.commands_dead_lettered.inc();
            }
            let message = self.message(job);
            let had_response = self.result.response.take().is_some();
            let copy = job.record.reply_to.clone().map(|to| (to, message.clone()));
            match term.session.publish(&term.destinations().results, message).await {
                Ok(receipt) => break (receipt, copy),
                Err(BrokerError::Refused(reason)) if had_response => {
                    let message = format!("Relay's answer does not fit in a result: {reason}");
                    self.result.error = Some(Failure::new("too_large", message));
                    self.result.status = Status::Failed;
                }
                Err(error) => return Err(error),
            }
        };
        let counter = match self.result.status {
            Status::Sent if is_control => None,
            Status::Sent => Some(&metrics.commands_sent),
            Status::Failed if is_cancelled => Some(&metrics.commands_cancelled),
            Status::Failed if is_dropped => None,
            Status::Failed => Some(&metrics.commands_failed),
        };
        counter.inspect(|counter| _ = counter.inc());
        if let Some((to, copy)) = copy {
            // The sender chose the address, and one that is slow must not hold up the queue.
            let (session, room) = (term.session.clone(), self.response_permit.take());
            tokio::spawn(async move {
                session.publisher().reply(&to, copy).await;
                drop(room);
            });
        }
        Ok(receipt)
    }

    fn message(&self, job: &Job) -> Message {
        Message {
            id: Some(job.record.identity.id()),
            order_key: self.result.labels.conversation_id.clone(),
            body: self.result.to_bytes(),
            ..Message::default()
        }
        .with(POSITION_HEADER, job.record.log_position.map(LogPosition::to_header))
        .with(TICKET_HEADER, job.record.header(TICKET_HEADER).map(str::to_owned))
        .with("traceparent", self.span.traceparent())
    }

    async fn dead_letter(&self, term: &Term, job: &Job, failure: &Failure) -> Result<Receipt> {
        let letter = DeadLetter {
            id: job.record.identity.id(),
            kind: dead_letter::DeadLetterKind::Command,
            agent: self.result.labels.agent.clone(),
            code: failure.code.clone(),
            reason: failure.message.clone(),
            idempotency_key: self.result.labels.idempotency_key.clone(),
            time: self.result.time,
            body: job.record.body.clone(),
        };
        let receipt =
            dead_letters::publish(&term.session, &term.destinations().dead_letters, &letter)
                .await?;
        warn!(
            code = truncate_for_header(&letter.code),
            id = letter.id,
            "a command became a dead letter"
        );
        Ok(receipt)
    }
}
