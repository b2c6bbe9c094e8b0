//! One agent's unfinished commands, by queue. It keeps a few bytes of each, and no body.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::RangeInclusive;

use jiff::Timestamp;

use super::keys::{ActionKind, BatchId, Priority, QueueId, Selection};
use crate::bridge::outbound::command_record::{CommandNumber, CommandRecord};

pub type Place = (QueueId, CommandNumber);

#[derive(Clone, Copy, Debug)]
pub struct QueuedCommand {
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
    pub fn new(record: &CommandRecord, kind: ActionKind, batch: Option<&str>) -> Self {
        Self {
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
    commands: BTreeMap<Place, QueuedCommand>,
    /// How many are from each second.
    by_time: BTreeMap<u32, usize>,
}

impl AgentQueues {
    pub fn len(&self) -> usize {
        self.commands.len()
    }

    pub fn oldest(&self) -> Option<Timestamp> {
        self.by_time.keys().next().copied().map(time_at)
    }

    pub fn insert(&mut self, place: Place, command: QueuedCommand) {
        *self.by_time.entry(command.unix_seconds).or_default() += 1;
        self.commands.insert(place, command);
    }

    pub fn get_mut(&mut self, place: Place) -> Option<&mut QueuedCommand> {
        self.commands.get_mut(&place)
    }

    pub fn remove(&mut self, place: Place) -> Option<QueuedCommand> {
        let command = self.commands.remove(&place)?;
        if let Entry::Occupied(mut count) = self.by_time.entry(command.unix_seconds) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        Some(command)
    }

    pub fn has_queue(&self, queue: QueueId) -> bool {
        self.commands.range(places(queue..=queue)).next().is_some()
    }

    /// The command that the rest of its queue waits for.
    pub fn head(&mut self, queue: QueueId) -> Option<(CommandNumber, &mut QueuedCommand)> {
        let mut commands = self.commands.range_mut(places(queue..=queue));
        let (&(_, number), head) = commands.find(|(_, it)| it.stage != Stage::Released)?;
        Some((number, head))
    }

    /// In the order of queues, and within each in the broker's order.
    pub fn select(&self, selection: Selection) -> impl Iterator<Item = (Place, &QueuedCommand)> {
        let commands = self.commands.range(places(QueueId::range(selection.conversation)));
        commands.map(|(&place, command)| (place, command)).filter(move |((_, number), command)| {
            *number < selection.before && selection.batch.is_none_or(|it| it == command.batch)
        })
    }
}

fn places(queues: RangeInclusive<QueueId>) -> RangeInclusive<Place> {
    (*queues.start(), 0)..=(*queues.end(), CommandNumber::MAX)
}
