//! The `cancel` and `list` commands. They act on earlier commands, so they wait in no queue.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde_json::value::to_raw_value;

use super::command_record::CommandNumber;
use super::executor::{Executor, find_agent};
use super::job::Job;
use super::listing::Survey;
use super::schedule::{BatchId, Schedule, Selection};
use super::send_task::Unsent;
use crate::bridge::recent_writers::name_hash;
use crate::bridge::registry::RegisteredAgent;
use crate::broker::Result;
use crate::model::command::{self, Cancelled, Control, Failure, Labels};
use crate::util::clock;

pub struct ControlCommand {
    job: Job,
    labels: Labels,
    control: Control,
    agent: std::result::Result<Agents, Failure>,
}

/// Whose commands it is about.
enum Agents {
    All,
    Registered(Arc<RegisteredAgent>),
    /// An id that Relay has not confirmed, and that waiting commands name too.
    Unconfirmed,
}

impl ControlCommand {
    pub fn new(job: Job, labels: Labels, control: Control) -> Box<Self> {
        Box::new(Self { job, labels, control, agent: Ok(Agents::All) })
    }

    /// Finds its agent. Gives `None` if the term ended first.
    pub fn resolve(
        mut self: Box<Self>,
        executor: Arc<Executor>,
        schedule: &Schedule,
    ) -> impl Future<Output = Option<Box<Self>>> + use<> {
        let is_in_use = self.labels.agent.as_deref().is_some_and(|written| {
            schedule.agents().contains_key(written)
                && executor.term.registry.find(written).is_none()
        });
        async move {
            self.agent = match (self.labels.agent.as_deref(), self.control) {
                (None, Control::List { .. }) => Ok(Agents::All),
                _ if is_in_use => Ok(Agents::Unconfirmed),
                (written, _) => match find_agent(&executor.term, written).await {
                    Ok(registered) => Ok(Agents::Registered(registered)),
                    Err(Unsent::Failed(failure)) => Err(failure),
                    Err(Unsent::Interrupted) => return None,
                },
            };
            Some(self)
        }
    }

    /// Acts on the schedule now. The future stores the result.
    pub fn apply(
        self: Box<Self>,
        executor: Arc<Executor>,
        schedule: &mut Schedule,
        mut on_cancel: impl FnMut(CommandNumber),
    ) -> BoxFuture<'static, Result<()>> {
        let agents = match self.agents(&executor, schedule) {
            Ok(agents) => agents,
            Err(failure) => {
                return async move { self.finish::<()>(&executor, Err(failure)).await }.boxed();
            }
        };
        let selection = Selection {
            conversation: self.labels.conversation_id.as_deref().map(name_hash),
            batch: self.labels.batch.as_deref().map(BatchId::of),
            before: self.job.number,
        };
        if let Control::List { limit } = self.control {
            let survey = Survey::take(&executor, schedule, &agents, selection, limit);
            return async move {
                let listing = survey.with_names(&executor.backlog).await?;
                self.finish(&executor, Ok(listing)).await
            }
            .boxed();
        }
        let mut cancel = |number| {
            let is_cancelled = executor.backlog.cancel(number);
            is_cancelled.then(|| on_cancel(number)).is_some()
        };
        let counts = agents.iter().map(|agent| schedule.cancel(agent, selection, &mut cancel));
        let cancelled = counts.sum();
        async move {
            executor.backlog.save_cancellations().await;
            self.finish(&executor, Ok(Cancelled { cancelled })).await
        }
        .boxed()
    }

    /// The names under which the schedule has its agent's commands.
    fn agents(
        &self,
        executor: &Executor,
        schedule: &Schedule,
    ) -> std::result::Result<Vec<Arc<str>>, Failure> {
        let agents = self.agent.as_ref().map_err(Failure::clone)?;
        let expires_at = command::parse(&self.job.record.body).1?.expires_at;
        if let Some(expires_at) = expires_at.filter(|&time| time <= clock::now()) {
            return Err(Failure::new(Failure::EXPIRED, format!("it was read after {expires_at}")));
        }
        if matches!(self.control, Control::Cancel) && !executor.backlog.can_park() {
            return Err(Failure::cancel_without_backlog());
        }
        let is_selected = |name: &&Arc<str>| match agents {
            Agents::All => true,
            Agents::Unconfirmed => self.labels.agent.as_deref() == Some(name),
            Agents::Registered(agent) => {
                executor.term.registry.find(name).is_some_and(|found| Arc::ptr_eq(&found, agent))
            }
        };
        Ok(schedule.agents().keys().filter(is_selected).cloned().collect())
    }

    async fn finish<T: Serialize>(
        self: Box<Self>,
        executor: &Executor,
        answer: std::result::Result<T, Failure>,
    ) -> Result<()> {
        let registered = match self.agent {
            Ok(Agents::Registered(registered)) => Some(registered),
            _ => None,
        };
        let response = answer.map(|answer| to_raw_value(&answer).ok());
        let outcome = executor.conclude(&self.job, self.labels, registered, response);
        executor.finish(&self.job, outcome).await
    }
}
