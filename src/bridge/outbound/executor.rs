//! Performs one command: finds its agent, has it sent, and makes its result.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::agent_sender::{AgentSender, is_given_up};
use super::in_flight_requests::InFlightRequests;
use super::job::Job;
use super::outcome::CommandOutcome;
use super::send_task::{SendTask, Unsent};
use crate::bridge::registry::RegisteredAgent;
use crate::bridge::term::Term;
use crate::model::command::{self, Action, CommandResult, Failure, Labels, Status};
use crate::model::dead_letter::KEY_HEADER;
use crate::relay::{CommandResponse, ResponseBudget};
use crate::telemetry::traces::{Parent, SpanKind};
use crate::util::clock;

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
    pub in_flight: InFlightRequests,
}

impl Executor {
    /// Returns `None` if the term ended first.
    pub async fn perform(&self, job: &Job) -> Option<Box<CommandOutcome>> {
        let term = &*self.term;
        let (labels, command) = command::parse(&job.body);
        let parent = job.header("traceparent").map_or(Parent::None, Parent::Traceparent);
        let mut span = term.span(SpanKind::Consumer, &term.destinations().commands, parent);
        if let Some(conversation) = &labels.conversation_id {
            span.set("messaging.message.conversation_id", conversation);
        }
        let given_key = labels.idempotency_key.as_deref().or_else(|| job.header(KEY_HEADER));
        let key = given_key.map_or_else(|| job.identity.key(), str::to_owned);

        let asked_at = Instant::now();
        let registered = find_agent(term, labels.agent.as_deref()).await;
        job.note_stall(asked_at);
        let mut progress = CommandResponse::default();
        let performed = match (&command, &registered) {
            _ if job.is_in_doubt => {
                Err(Failure::in_doubt("the bridge stopped before the answer").into())
            }
            (Err(failure), _) => Err(failure.clone().into()),
            (_, Err(unsent)) => Err(unsent.clone()),
            (Ok(command), Ok(registered)) => {
                let traceparent = span.traceparent();
                let task = SendTask {
                    term,
                    in_flight: &self.in_flight,
                    responses: &self.senders.responses,
                    job,
                    command,
                    key: &key,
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
        if let Some(failure) = &error {
            span.fail(&failure.code);
        }

        let registered = registered.ok();
        let is_send = command.is_ok_and(|command| matches!(command.action, Action::Send(_)));
        Some(Box::new(CommandOutcome {
            may_be_overtaken: is_send && error.is_none(),
            response_permit: progress.response_permit,
            result: CommandResult {
                status: error.as_ref().map_or(Status::Sent, |_| Status::Failed),
                labels: Labels {
                    agent: registered
                        .as_ref()
                        .map(|registered| registered.config.name.clone())
                        .or(labels.agent),
                    conversation_id: labels.conversation_id.or(progress.conversation_id),
                    idempotency_key: Some(key),
                    ..labels
                },
                message_ids: progress.message_ids,
                response: progress.response,
                error,
                time: clock::now(),
            },
            registered,
            span,
        }))
    }
}

async fn find_agent(term: &Term, name: Option<&str>) -> Result<Arc<RegisteredAgent>, Unsent> {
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
