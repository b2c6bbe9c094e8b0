//! One command's life: find its agent, perform it, and store its result.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::sleep;

use super::Outbound;
use super::identity::Identity;
use super::sender::is_given_up;
use super::task::{Task, Unsent};
use crate::admin::traces::{Kind, Parent};
use crate::broker::{Delivery, Destination, Receipt, Result};
use crate::command::{self, Command, CommandResult, Failure, Labels, Status};
use crate::dead_letter::KEY_HEADER;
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

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        // Anyone may have written it, and it goes into the result's own headers.
        (self.delivery.stored.message.header(name))
            .filter(|value| (1..=1000).contains(&value.len()))
    }

    fn given_key(&self) -> Option<&str> {
        (self.labels.idempotency_key.as_deref()).or_else(|| self.header(KEY_HEADER))
    }

    fn key(&self) -> String {
        self.given_key()
            .map_or_else(|| self.identity.key(), str::to_owned)
    }

    /// Returns the receipt of the result, or `None` if the term ended first.
    pub async fn run(&self, term: &Term, outbound: &Outbound) -> Result<Option<Receipt>> {
        let parent = self
            .header("traceparent")
            .map_or(Parent::None, Parent::Traceparent);
        let mut span = term.span(Kind::Consumer, Destination::Commands, parent);
        if let Some(conversation) = &self.labels.conversation_id {
            span.set("messaging.message.conversation_id", conversation);
        }
        let traceparent = span.traceparent();

        let (member, mut outcome) = (self.member(term).await, Outcome::default());
        let performed = match (&self.command, &member) {
            (Err(failure), _) => Err(failure.clone().into()),
            (_, Err(unsent)) => Err(unsent.clone()),
            (Ok(command), Ok(member)) => {
                let task = Task {
                    term,
                    command,
                    key: &self.key(),
                    key_lasts: self.given_key().is_some()
                        || !outbound.identities.is_random(self.identity),
                    conversation: &self.conversation().unwrap_or_default(),
                    traceparent: traceparent.as_deref(),
                };
                outbound.sender(member).perform(&task, &mut outcome).await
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

        let member = member.as_deref().ok();
        let result = self.result(member, outcome, error);
        let receipt = self.conclude(term, member, result, traceparent).await?;
        Ok(Some(receipt))
    }

    async fn member(&self, term: &Term) -> std::result::Result<Arc<Member>, Unsent> {
        let roster = &term.roster;
        let name = match (&self.labels.agent, roster.members.as_slice()) {
            (Some(name), _) => name,
            (None, [only]) => return Ok(only.clone()),
            (None, _) => {
                let message = "this bridge serves several agents: name one in `agent`";
                return Err(Failure::new("unknown_agent", message).into());
            }
        };
        // It may be the id of an agent that Relay has not named yet, however long Relay is down.
        let may_be_named =
            |member: &Arc<Member>| member.agent.borrow().is_none() && !is_given_up(term, member);
        loop {
            if let Some(member) = roster.find(name) {
                return Ok(member);
            }
            if roster.knows_every_id() || !roster.members.iter().any(may_be_named) {
                let message = format!("no agent of this bridge has the name or id `{name}`");
                return Err(Failure::new("unknown_agent", message).into());
            }
            let pause = term
                .stop
                .run_until_cancelled(sleep(Duration::from_millis(250)));
            pause.await.ok_or(Unsent::Interrupted)?;
        }
    }

    fn result(
        &self,
        member: Option<&Member>,
        outcome: Outcome,
        error: Option<Failure>,
    ) -> CommandResult {
        let written = self.labels.clone();
        CommandResult {
            status: error.as_ref().map_or(Status::Sent, |_| Status::Failed),
            labels: Labels {
                agent: (member.map(|member| member.config.name.clone())).or(written.agent),
                conversation_id: written.conversation_id.or(outcome.conversation_id),
                idempotency_key: Some(self.key()),
                ..written
            },
            message_ids: outcome.message_ids,
            response: outcome.response,
            error,
            time: Timestamp::now(),
        }
    }
}
