//! Performs one command: finds its agent, has it sent, and stores its result.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep};

use super::agent_sender::{AgentSender, is_given_up};
use super::backlog::Backlog;
use super::finished_commands::FinishedCommands;
use super::in_flight_requests::InFlightRequests;
use super::job::Job;
use super::journal::Journal;
use super::outcome::CommandOutcome;
use super::schedule::Turn;
use super::send_task::{SendTask, Unsent};
use crate::bridge::registry::RegisteredAgent;
use crate::bridge::term::Term;
use crate::broker::{self, Commits};
use crate::model::command::{self, Action, Failure, Labels};
use crate::relay::{CommandResponse, ResponseBudget};
use crate::telemetry::traces::{Parent, Span, SpanKind};

/// Each agent's sender. They outlast a term, as Relay's count of their requests does.
#[derive(Default)]
pub struct Senders {
    by_name: Mutex<HashMap<String, Arc<AgentSender>>>,
    responses: ResponseBudget,
}

impl Senders {
    fn of(&self, agent: &Arc<RegisteredAgent>) -> Arc<AgentSender> {
        let mut senders = self.by_name.lock();
        let sender = senders.entry(agent.config.name.clone());
        sender.or_insert_with(|| Arc::new(AgentSender::new(agent.clone()))).clone()
    }
}

pub struct Executor {
    pub term: Arc<Term>,
    pub senders: Arc<Senders>,
    pub backlog: Arc<Backlog>,
    pub journal: Arc<Journal>,
    pub commits: Commits,
    pub in_flight: Arc<InFlightRequests>,
    pub finished: FinishedCommands,
}

impl Executor {
    /// Returns `None` if the command was cancelled, or the term ended first.
    pub async fn perform(&self, job: &Job, turn: &Turn) -> Option<Box<CommandOutcome>> {
        let term = &*self.term;
        let (labels, command) = command::parse(&job.record.body);
        let span = self.span(job, &labels);

        let asked_at = Instant::now();
        let registered = tokio::select! {
            biased;
            registered = find_agent(term, labels.agent.as_deref()) => registered,
            () = turn.cancelled() => return None,
        };
        job.note_stall(asked_at);
        let mut progress = CommandResponse::default();
        let performed = match (&command, &registered) {
            _ if self.in_flight.is_in_doubt(job.number) => {
                Err(Failure::in_doubt("the bridge stopped before the answer").into())
            }
            (Err(failure), _) => Err(failure.clone().into()),
            (_, Err(unsent)) => Err(unsent.clone()),
            (Ok(command), Ok(registered)) => {
                let traceparent = span.traceparent();
                let task = SendTask {
                    term,
                    backlog: &self.backlog,
                    in_flight: &self.in_flight,
                    responses: &self.senders.responses,
                    job,
                    turn,
                    command,
                    key: &job.idempotency_key(&labels),
                    conversation: &command::conversation(&labels, Some(command))
                        .unwrap_or_default(),
                    traceparent: traceparent.as_deref(),
                };
                self.senders.of(registered).perform(&task, &mut progress).await
            }
        };
        let error = match performed {
            Ok(()) => None,
            Err(Unsent::Failed(failure)) => Some(failure),
            Err(Unsent::Interrupted) => return None,
        };
        // One that fails without a request may have been cancelled meanwhile.
        if !self.backlog.start(job.number) {
            return None;
        }
        let is_send = command.is_ok_and(|command| matches!(command.action, Action::Send(_)));
        let mut outcome = CommandOutcome::new(job, labels, registered.ok(), progress, error, span);
        outcome.frees_queue_early = is_send && outcome.result.error.is_none();
        Some(outcome)
    }

    pub fn cancelled(&self, job: &Job) -> Box<CommandOutcome> {
        let (registry, (labels, _)) = (&self.term.registry, command::parse(&job.record.body));
        let registered = match &labels.agent {
            Some(written) => registry.find(written),
            None => registry.default_agent().cloned(),
        };
        let failure = Failure::new(Failure::CANCELLED, "a `cancel` ended it before it started");
        let mut outcome = self.conclude(job, labels, registered, Err(failure));
        outcome.frees_queue_early = true;
        outcome
    }

    /// The outcome of a command that the bridge answers itself.
    pub fn conclude(
        &self,
        job: &Job,
        labels: Labels,
        registered: Option<Arc<RegisteredAgent>>,
        response: Result<Option<Box<RawValue>>, Failure>,
    ) -> Box<CommandOutcome> {
        let (response, error) = response.map_or_else(|error| (None, Some(error)), |it| (it, None));
        let progress = CommandResponse { response, ..CommandResponse::default() };
        let span = self.span(job, &labels);
        CommandOutcome::new(job, labels, registered, progress, error, span)
    }

    /// Stores the result, and then acknowledges the command or marks it in its page.
    pub async fn finish(&self, job: &Job, outcome: Box<CommandOutcome>) -> broker::Result<()> {
        let (_storing, frees_queue_early) = (self.finished.storing(), outcome.frees_queue_early);
        let receipt = outcome.store(&self.term, job).await?;
        let handle = self.backlog.finish(job.number);
        self.in_flight.finish(job.number);
        match handle {
            Some(handle) => self.journal.finish(&self.commits, handle, receipt),
            // A successor cannot read its result back, and would repeat it after later commands.
            None if !frees_queue_early && !self.term.session.has_log() => {
                Box::pin(self.backlog.save_parked(job.number)).await;
            }
            None => {}
        }
        Ok(())
    }

    fn span(&self, job: &Job, labels: &Labels) -> Span {
        let parent = job.record.header("traceparent").map_or(Parent::None, Parent::Traceparent);
        let commands = &self.term.destinations().commands;
        let mut span = self.term.span(SpanKind::Consumer, commands, parent);
        if let Some(conversation) = &labels.conversation_id {
            span.set("messaging.message.conversation_id", conversation);
        }
        span
    }
}

pub async fn find_agent(term: &Term, name: Option<&str>) -> Result<Arc<RegisteredAgent>, Unsent> {
    let registry = &term.registry;
    let name = match (name, registry.default_agent()) {
        (Some(name), _) => name,
        (None, Some(default)) => return Ok(default.clone()),
        (None, None) => {
            let message = "this bridge serves several agents: name one in `agent`";
            return Err(Failure::new("unknown_agent", message).into());
        }
    };
    // It may be the id of an agent that Relay has not named yet, however long Relay is down.
    let may_be_named = |registered: &Arc<RegisteredAgent>| {
        registered.identified.borrow().is_none() && !is_given_up(term, registered)
    };
    loop {
        if let Some(registered) = registry.find(name) {
            return Ok(registered);
        }
        if registry.knows_every_id() || !registry.agents().any(may_be_named) {
            let message = format!("no agent of this bridge has the name or id `{name}`");
            return Err(Failure::new("unknown_agent", message).into());
        }
        let pause = term.stop.run_until_cancelled(sleep(Duration::from_millis(250)));
        pause.await.ok_or(Unsent::Interrupted)?;
    }
}
