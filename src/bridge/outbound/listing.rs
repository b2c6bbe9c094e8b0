//! Counts the waiting commands by agent, batch and conversation, for the `list` command.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use jiff::Timestamp;

use super::backlog::{Backlog, Progress};
use super::backlog_metrics::Tally;
use super::command_record::CommandNumber;
use super::executor::Executor;
use super::schedule::{BatchId, Schedule, Selection};
use crate::broker::Result;
use crate::model::command::{self, Command, Group, Groups, Labels, Listing};

/// A listing without the names of batches and conversations. Only their commands have those.
pub struct Survey {
    waiting: u64,
    cancellable: u64,
    agents: Largest,
    batches: Largest,
    conversations: Largest,
}

/// Some commands, and the newest of them, which is the last to finish.
#[derive(Clone, Copy, Default)]
struct Members {
    tally: Tally,
    newest: CommandNumber,
}

/// The larger and older ones come first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RankedGroup {
    count: Reverse<u64>,
    oldest: Timestamp,
    newest: CommandNumber,
    agent: Arc<str>,
}

/// Keeps the first few of many groups.
struct Largest {
    limit: usize,
    total: u64,
    kept: BinaryHeap<RankedGroup>,
}

impl Survey {
    pub fn take(
        executor: &Executor,
        schedule: &Schedule,
        agents: &[Arc<str>],
        selection: Selection,
        limit: usize,
    ) -> Self {
        let largest = || Largest { limit, total: 0, kept: BinaryHeap::new() };
        let (mut cancellable, mut conversations) = (0, largest());
        let mut by_agent: BTreeMap<Arc<str>, (Members, BTreeMap<BatchId, Members>)> =
            BTreeMap::new();
        for (written, queues) in agents.iter().filter_map(|it| schedule.agents().get_key_value(it))
        {
            let registered = executor.term.registry.find(written);
            let agent = registered.map_or(written.clone(), |it| it.config.name.as_str().into());
            let (all, batches) = by_agent.entry(agent.clone()).or_default();
            let (mut current, mut members) = (None, Members::default());
            for (queue, command) in queues.select(selection) {
                let (number, time) = (command.number, command.time());
                cancellable += u64::from(executor.backlog.progress(number) == Progress::Waiting);
                all.add(number, time);
                if queue.is_batch() {
                    batches.entry(command.batch).or_default().add(number, time);
                }
                // A conversation's queues are next to each other.
                if std::mem::replace(&mut current, queue.conversation()) != current {
                    conversations.offer(&agent, std::mem::take(&mut members));
                }
                if current.is_some() {
                    members.add(number, time);
                }
            }
            conversations.offer(&agent, members);
        }
        let (agents, batches) = (largest(), largest());
        let mut survey = Self { waiting: 0, cancellable, agents, batches, conversations };
        for (agent, (all, batches)) in by_agent {
            survey.waiting += all.tally.count;
            survey.agents.offer(&agent, all);
            batches.into_values().for_each(|batch| survey.batches.offer(&agent, batch));
        }
        survey
    }

    pub async fn with_names(self, backlog: &Backlog) -> Result<Listing> {
        let (total, agents) = (self.agents.total, self.agents.kept.into_sorted_vec());
        let conversation = |labels: Labels, command: Option<Command>| {
            labels.conversation_id.clone().or(command::conversation(&labels, command.as_ref()))
        };
        Ok(Listing {
            can_cancel: backlog.can_park(),
            waiting: self.waiting,
            cancellable: self.cancellable,
            agents: Groups { total, largest: agents.iter().map(|it| it.named(None)).collect() },
            batches: self.batches.with_names(backlog, |labels, _| labels.batch).await?,
            conversations: self.conversations.with_names(backlog, conversation).await?,
        })
    }
}

impl Members {
    fn add(&mut self, number: CommandNumber, time: Timestamp) {
        self.tally.add(1, Some(time));
        self.newest = self.newest.max(number);
    }
}

impl RankedGroup {
    fn named(&self, name: Option<String>) -> Group {
        Group { agent: self.agent.to_string(), name, waiting: self.count.0, oldest: self.oldest }
    }
}

impl Largest {
    fn offer(&mut self, agent: &Arc<str>, Members { tally, newest }: Members) {
        let Some(oldest) = tally.oldest else { return };
        self.total += 1;
        let (count, agent) = (Reverse(tally.count), agent.clone());
        self.kept.push(RankedGroup { count, oldest, newest, agent });
        if self.kept.len() > self.limit {
            self.kept.pop();
        }
    }

    /// Leaves out a group that has finished meanwhile.
    async fn with_names(
        self,
        backlog: &Backlog,
        name: impl Fn(Labels, Option<Command>) -> Option<String>,
    ) -> Result<Groups> {
        let mut largest = Vec::new();
        for group in self.kept.into_sorted_vec() {
            if let Some(record) = backlog.record(group.newest).await? {
                let (labels, command) = command::parse(&record.body);
                largest.push(group.named(name(labels, command.ok())));
            }
        }
        Ok(Groups { total: self.total, largest })
    }
}
