//! What a command leaves behind: its result, a copy for a waiting sender, and a dead letter.

use std::sync::Arc;

use tracing::warn;

use super::finished::PLACE_HEADER;
use super::identity::Place;
use super::job::Job;
use crate::admin::traces::Span;
use crate::broker::{BrokerError, Destination, Message, Receipt, Result};
use crate::command::{CommandResult, Failure, Status, TICKET_HEADER};
use crate::dead_letter::{self, DeadLetter, brief};
use crate::relay::AnswerRoom;
use crate::roster::Member;
use crate::term::Term;

pub struct Conclusion {
    pub result: CommandResult,
    pub member: Option<Arc<Member>>,
    pub span: Span,
    /// Whether the lane's next command may start before this is stored. A successor would perform
    /// this one again, after that: harmless only for a send that Relay has, under the same key.
    pub may_be_overtaken: bool,
    /// Held for as long as Relay's answer to a `request` is in memory.
    pub answer_room: Option<AnswerRoom>,
}

impl Conclusion {
    /// The dead letter goes first: a command with a result is never looked at again.
    pub async fn store(mut self: Box<Self>, term: &Term, job: &Job) -> Result<Receipt> {
        let member = self.member.take();
        let metrics = (member.as_ref()).map_or(&term.metrics.no_agent, |member| &member.metrics);
        let action = self.result.labels.action.as_deref();
        let is_dropped = (self.result.error.as_ref()).is_some_and(|it| it.is_dropped(action));
        let is_kept = !is_dropped && !matches!(action, Some("typing" | "stop_typing"));
        let (receipt, copy) = loop {
            if let Some(failure) = self.result.error.as_ref().filter(|_| is_kept) {
                Box::pin(self.bury(term, job, failure)).await?;
                metrics.commands_dead_lettered.inc();
            }
            let message = self.message(job);
            let had_response = self.result.response.take().is_some();
            let copy = job.reply_to.clone().map(|to| (to, message.clone()));
            match term.session.publish(Destination::Results, message).await {
                Ok(receipt) => break (receipt, copy),
                Err(BrokerError::Refused(reason)) if had_response => {
                    let message = format!("Relay's answer does not fit in a result: {reason}");
                    self.result.error = Some(Failure::new("too_large", message));
                    self.result.status = Status::Failed;
                }
                Err(error) => return Err(error),
            }
        };
        if self.result.status == Status::Sent {
            metrics.commands_sent.inc();
        } else if !is_dropped {
            metrics.commands_failed.inc();
        }
        if let Some((to, copy)) = copy {
            // The sender chose the address, and one that is slow must not hold up the lane.
            let (session, room) = (term.session.clone(), self.answer_room.take());
            tokio::spawn(async move {
                session.broker().reply(&to, copy).await;
                drop(room);
            });
        }
        Ok(receipt)
    }

    fn message(&self, job: &Job) -> Message {
        Message {
            id: Some(job.identity.id()),
            order_key: self.result.labels.conversation_id.clone(),
            body: self.result.to_bytes(),
            ..Message::default()
        }
        .with(PLACE_HEADER, job.place.map(Place::write))
        .with(TICKET_HEADER, job.header(TICKET_HEADER).map(str::to_owned))
        .with("traceparent", self.span.traceparent())
    }

    async fn bury(&self, term: &Term, job: &Job, failure: &Failure) -> Result<Receipt> {
        let letter = DeadLetter {
            id: job.identity.id(),
            kind: dead_letter::Kind::Command,
            agent: self.result.labels.agent.clone(),
            code: failure.code.clone(),
            reason: failure.message.clone(),
            idempotency_key: self.result.labels.idempotency_key.clone(),
            time: self.result.time,
            body: job.body.clone(),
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
