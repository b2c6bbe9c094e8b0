//! One command's life: find its agent, perform it, and store its result.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::Outbound;
use super::finished::PLACE_HEADER;
use super::identity::{Identity, Place};
use super::sender::{BLOCKED_FOR_AT_MOST, Task, Unsent};
use crate::admin::traces::{Kind, Parent};
use crate::broker::{BrokerError, Delivery, Destination, Message, Receipt, Result};
use crate::command::{self, Action, Command, CommandResult, Failure, Labels, Status};
use crate::command::{Request, TICKET_HEADER};
use crate::config::AllowedRoute;
use crate::dead_letter::{self, DeadLetter, KEY_HEADER, brief};
use crate::json;
use crate::relay::Outcome;
use crate::roster::Member;
use crate::term::Term;

pub struct Job {
    pub delivery: Delivery,
    pub identity: Identity,
    pub labels: Labels,
    command: std::result::Result<Command, Failure>,
    /// When it was published, or else received.
    pub since: Timestamp,
}

impl Job {
    pub fn new(delivery: Delivery, identity: Identity) -> Self {
        let (labels, command) = command::parse(&delivery.stored.message.body);
        Self {
            since: delivery.stored.time.unwrap_or_else(Timestamp::now),
            delivery,
            identity,
            labels,
            command,
        }
    }

    pub fn conversation(&self) -> Option<String> {
        command::conversation(&self.labels, self.command.as_ref().ok())
    }

    fn header(&self, name: &str) -> Option<&str> {
        // Anyone may have written it, and it goes into the result's own headers.
        (self.delivery.stored.message.header(name)).filter(|value| value.len() <= 1000)
    }

    /// Returns the receipt of the result, or `None` if the term ended first.
    pub async fn run(&self, term: &Term, outbound: &Outbound) -> Result<Option<Receipt>> {
        let parent = self
            .header("traceparent")
            .map_or(Parent::None, Parent::Traceparent);
        let mut span = term.span(Kind::Consumer, Destination::Commands, parent);
        let traceparent = span.traceparent();
        let mut labels = self.labels.clone();
        if let Some(conversation) = &labels.conversation_id {
            span.set("messaging.message.conversation_id", conversation);
        }
        let key = (labels.idempotency_key.take())
            .or_else(|| self.header(KEY_HEADER).map(str::to_owned))
            .unwrap_or_else(|| self.identity.key());

        let (member, mut outcome) = (self.member(term).await, Outcome::default());
        let performed = match (&self.command, &member) {
            (_, Err(Unsent::Interrupted)) => Err(Unsent::Interrupted),
            (Err(failure), _) | (_, Err(Unsent::Failed(failure))) => Err(failure.clone().into()),
            (Ok(command), Ok(member)) => {
                let conversation = self.conversation().unwrap_or_default();
                let task = Task {
                    term,
                    command,
                    key: &key,
                    conversation: &conversation,
                    traceparent: traceparent.as_deref(),
                };
                match check_allowed(&command.action, &term.config.outbound.allow) {
                    Ok(()) => outbound.sender(member).perform(&task, &mut outcome).await,
                    Err(failure) => Err(failure.into()),
                }
            }
        };
        let error = match performed {
            Ok(()) => None,
            Err(Unsent::Failed(failure)) => Some(failure),
            Err(Unsent::Interrupted) => return Ok(None),
        };
        if let Some(failure) = &error {
            span.fail(&failure.code);
        }

        let member = member.ok();
        labels.agent = member
            .as_ref()
            .map(|member| member.config.name.clone())
            .or(labels.agent);
        labels.conversation_id = labels.conversation_id.or(outcome.conversation_id);
        labels.idempotency_key = Some(key);
        let result = CommandResult {
            status: if error.is_none() {
                Status::Sent
            } else {
                Status::Failed
            },
            labels,
            message_ids: outcome.message_ids,
            response: outcome.response,
            error,
            time: Timestamp::now(),
        };
        self.conclude(term, member.as_deref(), result, traceparent)
            .await
            .map(Some)
    }

    async fn member(&self, term: &Term) -> std::result::Result<Arc<Member>, Unsent> {
        let (roster, started) = (&term.roster, Instant::now());
        let name = match (&self.labels.agent, roster.members.as_slice()) {
            (Some(name), _) => name,
            (None, [only]) => return Ok(only.clone()),
            (None, _) => {
                let message = "this bridge serves several agents: name one in `agent`";
                return Err(Failure::new("unknown_agent", message).into());
            }
        };
        loop {
            if let Some(member) = roster.find(name) {
                return Ok(member);
            }
            // It may be the id of an agent that Relay has not named yet.
            let waited_out = roster.members.len() > 1 && started.elapsed() >= BLOCKED_FOR_AT_MOST;
            if roster.knows_every_id() || waited_out {
                let message = format!("no agent of this bridge has the name or id `{name}`");
                return Err(Failure::new("unknown_agent", message).into());
            }
            let pause = term
                .stop
                .run_until_cancelled(sleep(Duration::from_millis(250)));
            pause.await.ok_or(Unsent::Interrupted)?;
        }
    }

    /// The dead letter goes first: a command with a result is never looked at again.
    async fn conclude(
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
            let copy = self
                .delivery
                .stored
                .reply_to
                .as_ref()
                .map(|to| (to, message.clone()));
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
            let reply = term.session.broker().reply(to, copy);
            term.session.call(reply.map(Ok)).await?;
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

fn check_allowed(action: &Action, allowed: &[AllowedRoute]) -> std::result::Result<(), Failure> {
    let Action::Request(Request { method, path, .. }) = action else {
        return Ok(());
    };
    let fits = |route: &AllowedRoute| {
        let mut segments = route.segments.iter().zip(path);
        route.method == *method
            && route.segments.len() == path.len()
            && segments.all(|(pattern, segment)| pattern == "*" || pattern == segment.as_str())
    };
    let message = "this method and path match no entry of `outbound.allow`";
    (allowed.iter().any(fits).then_some(())).ok_or_else(|| Failure::new("not_allowed", message))
}
