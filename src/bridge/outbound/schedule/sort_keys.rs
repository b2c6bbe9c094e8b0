//! What the schedule sorts commands by.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::bridge::outbound::command_record::CommandNumber;
use crate::bridge::recent_writers::name_hash;
use crate::model::command::Action;

/// Who goes first within an agent's rate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// A person has written in the conversation lately.
    Reply,
    /// The same, but it is one of too many to go at once: in its conversation, or in its agent.
    Recent,
    #[default]
    Normal,
    Batch,
}

impl Priority {
    pub const ALL: [Self; 4] = [Self::Reply, Self::Recent, Self::Normal, Self::Batch];
}

/// Relay limits each kind's rate separately, so none waits for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ActionKind {
    Send,
    React,
    Typing,
    Read,
    /// A `request`, or a command that will be refused.
    Other,
}

impl ActionKind {
    pub fn of(action: Option<&Action>) -> Self {
        match action {
            Some(Action::Send(_)) => Self::Send,
            Some(Action::React(_)) => Self::React,
            Some(Action::Typing { .. }) => Self::Typing,
            Some(Action::Read { .. }) => Self::Read,
            Some(Action::Request(_) | Action::Control(_)) | None => Self::Other,
        }
    }
}

/// One of an agent's queues. A conversation has two: for unmarked commands, and for batches.
///
/// The top bit is set if the rest is a command's number and not a conversation's hash. The lowest
/// bit is set for batches. There may be millions, so this is all that is kept of the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueId(u64);

impl QueueId {
    const ALONE: u64 = 1 << 63;

    pub fn of_conversation(hash: u64, is_batch: bool) -> Self {
        Self(hash << 1 & !Self::ALONE | u64::from(is_batch))
    }

    /// A command without a conversation waits for no other.
    pub fn alone(number: CommandNumber, is_batch: bool) -> Self {
        Self(Self::ALONE | number << 1 | u64::from(is_batch))
    }

    /// Both queues of one conversation, or else every queue.
    pub fn range(conversation: Option<u64>) -> RangeInclusive<Self> {
        match conversation {
            Some(hash) => Self::of_conversation(hash, false)..=Self::of_conversation(hash, true),
            None => Self(0)..=Self(u64::MAX),
        }
    }

    pub fn is_batch(self) -> bool {
        self.0 & 1 == 1
    }

    /// The low 62 bits of its conversation's hash.
    pub fn conversation(self) -> Option<u64> {
        (self.0 & Self::ALONE == 0).then_some(self.0 >> 1)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct QueueKey {
    /// The agent's name if that is known, and otherwise what the command calls it.
    pub agent: Arc<str>,
    pub id: QueueId,
}

/// The hash of a batch's name, in any letter case. Zero stands for no batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchId(u64);

impl BatchId {
    pub fn of(name: &str) -> Self {
        Self(name_hash(name.trim()).max(1))
    }
}

/// Which of an agent's commands a `cancel` or a `list` is about.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    pub conversation: Option<u64>,
    pub batch: Option<BatchId>,
    pub before: CommandNumber,
}
