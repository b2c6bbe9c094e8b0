//! One command in the window: find its agent, and perform it.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Context;
use super::conclusion::Conclusion;
use super::identity::{Identity, Place};
use super::indicator::Indicator;
use super::intake::Arrival;
use super::journal::Handle;
use super::sender::is_given_up;
use super::task::{Task, Unsent};
use crate::admin::traces::{Kind, Parent};
use crate::broker::{Destination, ReplyTo};
use crate::command::{self, Action, CommandResult, Failure, Labels, Status};
use crate::dead_letter::KEY_HEADER;
use crate::relay::Outcome;
use crate::roster::Member;
use crate::term::Term;

/// Small and unparsed, since a whole window of them waits.
pub struct Job {
    pub handle: Handle,
    pub identity: Identity,
    pub place: Option<Place>,
    pub indicator: Option<Box<Indicator>>,
    /// An earlier leader began its request, which must not be repeated.
    pub is_in_doubt: bool,
    /// An earlier leader may have finished it, though no result is left to say so.
    pub may_be_finished: bool,
    stalled_for: Mutex<Duration>,
    pub reply_to: Option<Box<ReplyTo>>,
    pub body: Bytes,
    headers: Box<[(Cow<'static, str>, String)]>,
}

impl Job {
    pub fn new(arrival: Arrival, indicator: Option<Indicator>) -> Self {
        let delivery = arrival.delivery;
        Self {
            handle: arrival.handle,
            identity: arrival.identity,
            place: Place::of(&delivery),
            indicator: indicator.map(Box::new),
            is_in_doubt: false,
            may_be_finished: false,
            stalled_for: Mutex::default(),
            reply_to: delivery.stored.reply_to.map(Box::new),
            body: delivery.stored.message.body,
            headers: delivery.stored.message.headers.into(),
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(key, _)| key == name)?;
        is_usable(value).then_some(value)
    }

    /// How long it has waited for Relay to work. Pacing and rate limits are no part of that.
    pub fn stalled_for(&self) -> Duration {
        *self.stalled_for.lock()
    }

    pub fn note_stall(&self, since: Instant) {
        *self.stalled_for.lock() += since.elapsed();
    }

    /// Returns `None` if the term ended first.
    pub async fn perform(&self, context: &Context) -> Option<Box<Conclusion>> {
        let term = &*context.term;
        let (labels, command) = command::parse(&self.body);
        let parent = self
            .header("traceparent")
            .map_or(Parent::None, Parent::Traceparent);
        let mut span = term.span(Kind::Consumer, Destination::Commands, parent);
        if let Some(conversation) = &labels.conversation_id {
            span.set("messaging.message.conversation_id", conversation);
        }
        let given_key = (labels.idempotency_key.as_deref()).or_else(|| self.header(KEY_HEADER));
        let key = given_key.map_or_else(|| self.identity.key(), str::to_owned);

        let asked_at = Instant::now();
        let member = member(term, labels.agent.as_deref()).await;
        self.note_stall(asked_at);
        let mut outcome = Outcome::default();
        let performed = match (&command, &member) {
            _ if self.is_in_doubt => {
                Err(Failure::in_doubt("the bridge stopped before the answer").into())
            }
            (Err(failure), _) => Err(failure.clone().into()),
            (_, Err(unsent)) => Err(unsent.clone()),
            (Ok(command), Ok(member)) => {
                let traceparent = span.traceparent();
                let task = Task {
                    context,
                    job: self,
                    command,
                    key: &key,
                    conversation: &command::conversation(&labels, Some(command))
                        .unwrap_or_default(),
                    traceparent: traceparent.as_deref(),
                };
                context
                    .outbound
                    .sender(member)
                    .perform(&task, &mut outcome)
                    .await
            }
        };
        let error = match performed {
            Ok(()) => None,
            Err(Unsent::Failed(failure)) => Some(failure),
            Err(Unsent::Interrupted) => return None,
        };
        if let Some(failure) = &error {
            span.fail(&failure.code);
        }

        let member = member.ok();
        let is_send = command.is_ok_and(|command| matches!(command.action, Action::Send(_)));
        Some(Box::new(Conclusion {
            may_be_overtaken: is_send && error.is_none(),
            answer_room: outcome.room,
            result: CommandResult {
                status: error.as_ref().map_or(Status::Sent, |_| Status::Failed),
                labels: Labels {
                    agent: (member.as_ref().map(|member| member.config.name.clone()))
                        .or(labels.agent),
                    conversation_id: labels.conversation_id.or(outcome.conversation_id),
                    idempotency_key: Some(key),
                    ..labels
                },
                message_ids: outcome.message_ids,
                response: outcome.response,
                error,
                time: Timestamp::now(),
            },
            member,
            span,
        }))
    }
}

/// Anyone may have written a command's header, and it goes into the result's own headers.
pub fn is_usable(value: &str) -> bool {
    (1..=1000).contains(&value.len())
}

async fn member(term: &Term, name: Option<&str>) -> Result<Arc<Member>, Unsent> {
    let roster = &term.roster;
    let name = match (name, roster.members.as_slice()) {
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
