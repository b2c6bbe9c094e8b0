//! The `cancel` and `list` commands. They act on earlier commands, and never reach Relay.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde_json::value::to_raw_value;

use super::backlog::Progress;
use super::cancelled_results::CancelledResults;
use super::command_record::CommandNumber;
use super::executor::{Executor, find_agent};
use super::job::Job;
use super::listing::Survey;
use super::schedule::{BatchId, Schedule, Selection};
use super::send_task::Unsent;
use crate::bridge::recent_writers::name_hash;
use crate::bridge::registry::RegisteredAgent;
use crate::broker;
use crate::model::command::{self, Action, Cancelled, Command, Control, Failure, Labels};
use crate::util::clock;

pub struct ControlCommand {
    job: Job,
    labels: Labels,
    request: Result<(Control, Agents), Failure>,
}

/// Whose commands it is about.
enum Agents {
    All,
    Registered(Arc<RegisteredAgent>),
    /// An id that Relay has not confirmed, and that waiting commands name too.
    Unconfirmed,
}

impl ControlCommand {
    /// Fetches the command, and finds its agent. `unconfirmed` are the ids that waiting commands
    /// name and Relay has not confirmed. Gives `None` if the term ended first.
    pub async fn resolve(
        executor: &Executor,
        number: CommandNumber,
        unconfirmed: &[Arc<str>],
    ) -> broker::Result<Option<Box<Self>>> {
        let Some(record) = executor.backlog.record(number).await? else {
            return Ok(None);
        };
        let ((labels, command), job) = (command::parse(&record.body), Job::new(number, record));
        let request = async {
            let control = check(executor, &job, command?)?;
            let is_unconfirmed = |id: &str| unconfirmed.iter().any(|other| **other == *id);
            let agents = match (labels.agent.as_deref(), control) {
                (None, Control::List { .. }) => Agents::All,
                (Some(written), _) if is_unconfirmed(written) => Agents::Unconfirmed,
                (written, _) => Agents::Registered(find_agent(&executor.term, written).await?),
            };
            Ok((control, agents))
        };
        let request = match request.await {
            Ok(request) => Ok(request),
            Err(Unsent::Failed(failure)) => Err(failure),
            Err(Unsent::Interrupted) => return Ok(None),
        };
        Ok(Some(Box::new(Self { job, labels, request })))
    }

    /// Acts on the schedule now. The future stores the results.
    pub fn apply(
        self: Box<Self>,
        (executor, results): (Arc<Executor>, Arc<CancelledResults>),
        schedule: &mut Schedule,
        mut on_cancel: impl FnMut(CommandNumber),
    ) -> BoxFuture<'static, broker::Result<()>> {
        let (control, agents) = match &self.request {
            Ok((control, agents)) => (*control, self.names_of(agents, &executor, schedule)),
            Err(_) => return async move { self.finish(&executor, ()).await }.boxed(),
        };
        let selection = Selection {
            conversation: self.labels.conversation_id.as_deref().map(name_hash),
            batch: self.labels.batch.as_deref().map(BatchId::of),
            before: self.job.number,
        };
        if let Control::List { limit } = control {
            let survey = Survey::take(&executor, schedule, &agents, selection, limit);
            return async move {
                let listing = survey.with_names(&executor.backlog);
                match executor.term.stop.run_until_cancelled(listing).await {
                    Some(listing) => self.finish(&executor, listing?).await,
                    None => Ok(()),
                }
            }
            .boxed();
        }
        let mut started = 0;
        for agent in agents {
            schedule.cancel(&agent, selection, |number| {
                let is_cancelled = executor.backlog.cancel(number);
                if is_cancelled {
                    on_cancel(number);
                } else if executor.backlog.progress(number) == Progress::Started {
                    started += 1;
                }
                is_cancelled
            });
        }
        let numbers = executor.backlog.take_cancelled();
        async move {
            executor.backlog.save_cancellations().await;
            self.finish(&executor, Cancelled { cancelled: numbers.len() as u64, started }).await?;
            results.store(&executor, &numbers).await
        }
        .boxed()
    }

    /// The names under which the schedule has their commands.
    fn names_of(&self, agents: &Agents, executor: &Executor, schedule: &Schedule) -> Vec<Arc<str>> {
        let is_selected = |name: &&Arc<str>| match agents {
            Agents::All => true,
            Agents::Unconfirmed => self.labels.agent.as_deref() == Some(name),
            Agents::Registered(agent) => {
                executor.term.registry.find(name).is_some_and(|found| Arc::ptr_eq(&found, agent))
            }
        };
        schedule.agents().keys().filter(is_selected).cloned().collect()
    }

    /// Stores its result: `answer`, or why it was refused.
    async fn finish(self, executor: &Executor, answer: impl Serialize) -> broker::Result<()> {
        let registered = match &self.request {
            Ok((_, Agents::Registered(registered))) => Some(registered.clone()),
            _ => None,
        };
        let response = self.request.map(|_| to_raw_value(&answer).ok());
        let outcome = executor.conclude(&self.job, self.labels, registered, response);
        executor.finish(&self.job, outcome).await
    }
}

fn check(executor: &Executor, job: &Job, command: Command) -> Result<Control, Failure> {
    if let Some(expires_at) = command.expires_at.filter(|&time| time <= clock::now()) {
        return Err(Failure::new(Failure::EXPIRED, format!("it was read after {expires_at}")));
    }
    match command.action {
        Action::Control(Control::Cancel) if !executor.backlog.can_park() => {
            Err(Failure::cancel_without_backlog())
        }
        // It would end parked commands that were published after it.
        Action::Control(Control::Cancel) if job.record.may_be_finished => Err(Failure::new(
            Failure::EXPIRED,
            "the commands' log has gone back, and this cancel may be an old one",
        )),
        Action::Control(control) => Ok(control),
        _ => Err(Failure::invalid("it is neither a `cancel` nor a `list`")),
    }
}
