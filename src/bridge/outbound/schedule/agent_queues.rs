//! One agent's unfinished commands, by queue. It keeps a few bytes of each, and no body.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use jiff::Timestamp;

use super::sort_keys::{ActionKind, BatchId, Priority, QueueId, Selection};
use crate::bridge::outbound::command_record::{CommandNumber, CommandRecord};
use crate::util::linked_queues::LinkedQueues;

#[derive(Clone, Copy, Debug)]
pub struct QueuedCommand {
    pub number: CommandNumber,
    pub batch: BatchId,
    pub kind: ActionKind,
    pub stage: Stage,
    unix_seconds: u32,
    kib: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Behind an earlier command.
    Queued,
    /// The next of its queue, which waits in the lane of this priority.
    Next(Priority),
    Running,
    /// Its result is not stored yet, but its queue may go on.
    Released,
}

impl QueuedCommand {
    pub fn new(
        number: CommandNumber,
        record: &CommandRecord,
        kind: ActionKind,
        batch: Option<&str>,
    ) -> Self {
        Self {
            number,
            batch: batch.map(BatchId::of).unwrap_or_default(),
            kind,
            stage: Stage::Queued,
            unix_seconds: record.time.as_second().clamp(1, u32::MAX.into()) as u32,
            kib: (record.size() / 1024).try_into().unwrap_or(u16::MAX),
        }
    }

    pub fn time(&self) -> Timestamp {
        time_at(self.unix_seconds)
    }

    fn is_in(&self, selection: Selection) -> bool {
        self.number < selection.before && selection.batch.is_none_or(|batch| batch == self.batch)
    }

    pub fn is_large(&self) -> bool {
        self.kib >= 16
    }

    /// Its task, and its body as stored, as parsed and as sent.
    pub fn running_kib(&self) -> usize {
        5 + 3 * usize::from(self.kib)
    }
}

fn time_at(unix_seconds: u32) -> Timestamp {
    Timestamp::from_second(unix_seconds.into()).unwrap_or_default()
}

#[derive(Default)]
pub struct AgentQueues {
    queues: LinkedQueues<QueueId, QueuedCommand>,
    /// How many are from each second.
    by_time: BTreeMap<u32, usize>,
}

impl AgentQueues {
    pub fn len(&self) -> usize {
        self.queues.len()
    }

    pub fn oldest(&self) -> Option<Timestamp> {
        self.by_time.keys().next().copied().map(time_at)
    }

    pub fn has_queue(&self, queue: QueueId) -> bool {
        self.queues.contains(queue)
    }

    pub fn has_more_than(&self, queue: QueueId, count: usize) -> bool {
        self.queues.iter(queue..=queue).nth(count).is_some()
    }

    pub fn push(&mut self, queue: QueueId, command: QueuedCommand) {
        *self.by_time.entry(command.unix_seconds).or_default() += 1;
        self.queues.push(queue, command);
    }

    /// The command that the rest of its queue waits for.
    pub fn head(&mut self, queue: QueueId) -> Option<&mut QueuedCommand> {
        self.queues.find_mut(queue, |command| command.stage != Stage::Released)
    }

    /// Lets the queue go on without its head.
    pub fn release(&mut self, queue: QueueId, number: CommandNumber) {
        if let Some(head) = self.head(queue).filter(|head| head.number == number) {
            head.stage = Stage::Released;
        }
    }

    pub fn remove(&mut self, queue: QueueId, number: CommandNumber) {
        if let Some(command) = self.queues.remove(queue, |command| command.number == number) {
            uncount(&mut self.by_time, &command);
        }
    }

    /// In the order of queues, and within each in the broker's order.
    pub fn select(&self, selection: Selection) -> impl Iterator<Item = (QueueId, &QueuedCommand)> {
        let commands = self.queues.iter(QueueId::range(selection.conversation));
        commands.filter(move |(_, command)| command.is_in(selection))
    }

    /// Removes the selected commands that `may_remove`. Returns the queues that may have a new head.
    pub fn remove_selected(
        &mut self,
        selection: Selection,
        mut may_remove: impl FnMut(CommandNumber) -> bool,
    ) -> Vec<QueueId> {
        self.queues.remove_all(QueueId::range(selection.conversation), |command| {
            let is_removed = command.is_in(selection) && may_remove(command.number);
            is_removed.then(|| uncount(&mut self.by_time, command)).is_some()
        })
    }
}

fn uncount(by_time: &mut BTreeMap<u32, usize>, command: &QueuedCommand) {
    if let Entry::Occupied(mut count) = by_time.entry(command.unix_seconds) {
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
        }
    }
}
