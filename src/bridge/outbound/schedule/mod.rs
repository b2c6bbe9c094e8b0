//! Which command runs next: the head of each queue, as its lane has room.

mod agent_queues;
mod lanes;
mod reply_allowance;
mod sort_keys;
mod turn;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::agent_queues::Stage;
pub use self::agent_queues::{AgentQueues, QueuedCommand};
use self::lanes::{LaneKey, Lanes};
use self::reply_allowance::{LONGEST_REPLY, ReplyAllowances};
pub use self::sort_keys::{ActionKind, BatchId, Priority, QueueId, QueueKey, Selection};
pub use self::turn::Turn;
use super::command_record::CommandNumber;
use crate::bridge::recent_writers::RecentWriters;
use crate::util::seeded_map::{SeededMap, seeded_map};

/// The right to run one command. It goes back to [`Schedule::finish`] or [`Schedule::end_turn`].
pub struct Ticket {
    pub queue: QueueKey,
    pub number: CommandNumber,
    pub command: QueuedCommand,
    pub turn: Arc<Turn>,
    lane: LaneKey,
}

pub struct Schedule<'a> {
    writers: &'a RecentWriters,
    /// Only those with commands.
    agents: BTreeMap<Arc<str>, AgentQueues>,
    lanes: Lanes,
    allowances: ReplyAllowances,
    turns: SeededMap<CommandNumber, Arc<Turn>>,
}

impl<'a> Schedule<'a> {
    pub fn new(writers: &'a RecentWriters) -> Self {
        Self {
            writers,
            agents: BTreeMap::new(),
            lanes: Lanes::default(),
            allowances: ReplyAllowances::default(),
            turns: seeded_map(),
        }
    }

    pub fn agents(&self) -> &BTreeMap<Arc<str>, AgentQueues> {
        &self.agents
    }

    /// Shares the name with the agent's other keys.
    pub fn key(&self, agent: &str, id: QueueId) -> QueueKey {
        let known = self.agents.get_key_value(agent).map(|(name, _)| name.clone());
        QueueKey { agent: known.unwrap_or_else(|| agent.into()), id }
    }

    /// Numbers must rise from call to call.
    pub fn add(&mut self, queue: &QueueKey, command: QueuedCommand) {
        self.agents.entry(queue.agent.clone()).or_default().push(queue.id, command);
        self.review(queue);
    }

    /// Puts the queue in the lane that fits its head, or promotes a head that is running.
    /// Returns whether it has one.
    pub fn review(&mut self, queue: &QueueKey) -> bool {
        let Some(queues) = self.agents.get_mut(&queue.agent) else { return false };
        let is_short = !queues.has_more_than(queue.id, LONGEST_REPLY);
        let Some(head) = queues.head(queue.id) else { return false };
        let turn = self.turns.get(&head.number);
        let current = match head.stage {
            Stage::Next(priority) => Some(priority),
            _ => turn.map(|turn| turn.priority()),
        };
        let priority = match queue.id.conversation() {
            _ if queue.id.is_batch() => Priority::Batch,
            _ if current == Some(Priority::Reply) => return true,
            Some(conversation) if self.writers.contains(conversation) => {
                let is_send = head.kind == ActionKind::Send;
                match !is_send || is_short && self.allowances.take(&queue.agent) {
                    true => Priority::Reply,
                    false => Priority::Recent,
                }
            }
            _ => Priority::Normal,
        };
        match turn {
            _ if current.is_some_and(|current| current <= priority) => {}
            Some(turn) => turn.promote(priority),
            // It was interrupted, and keeps its queue blocked.
            None if head.stage == Stage::Running => {}
            None => {
                head.stage = Stage::Next(priority);
                self.lanes.push(&lane_of(queue.agent.clone(), head, priority), queue.id);
            }
        }
        true
    }

    /// The next command that may run now.
    pub fn next(&mut self) -> Option<Ticket> {
        loop {
            let (lane, id) = self.lanes.pop()?;
            let queues = self.agents.get_mut(&lane.agent);
            let Some(head) = queues.and_then(|queues| queues.head(id)) else { continue };
            if head.stage != Stage::Next(lane.priority)
                || lane != lane_of(lane.agent.clone(), head, lane.priority)
            {
                continue;
            }
            head.stage = Stage::Running;
            let number = head.number;
            let place = self.lanes.begin(&lane, head.running_kib());
            let turn =
                Arc::new(Turn::new(lane.priority, Some(place), self.lanes.is_crowded(&lane)));
            self.turns.insert(number, turn.clone());
            let queue = QueueKey { agent: lane.agent.clone(), id };
            return Some(Ticket { queue, number, command: *head, turn, lane });
        }
    }

    /// Waits until [`Self::next`] may have more. Cancel-safe.
    pub async fn line_moved(&mut self) {
        self.lanes.line_moved().await;
    }

    /// Lets the queue go on before the command is finished. Returns whether it has another.
    pub fn release(&mut self, ticket: &Ticket) -> bool {
        if let Some(queues) = self.agents.get_mut(&ticket.queue.agent) {
            queues.release(ticket.queue.id, ticket.number);
        }
        self.review(&ticket.queue)
    }

    pub fn finish(&mut self, ticket: Ticket) {
        if let Some(queues) = self.agents.get_mut(&ticket.queue.agent) {
            queues.remove(ticket.queue.id, ticket.number);
            if queues.len() == 0 {
                self.agents.remove(&ticket.queue.agent);
            }
        }
        self.review(&ticket.queue);
        self.end_turn(ticket);
    }

    /// Frees what the command took to run. Unless it is finished or cancelled, its queue stays blocked.
    pub fn end_turn(&mut self, ticket: Ticket) {
        self.turns.remove(&ticket.number);
        self.lanes.end(&ticket.lane, ticket.command.running_kib());
    }

    /// Removes the selected commands for which `cancel` returns true.
    pub fn cancel(
        &mut self,
        agent: &Arc<str>,
        selection: Selection,
        mut cancel: impl FnMut(CommandNumber) -> bool,
    ) {
        let Some(queues) = self.agents.get_mut(agent) else { return };
        let shortened = queues.remove_selected(selection, |number| {
            let is_cancelled = cancel(number);
            self.turns.get(&number).filter(|_| is_cancelled).into_iter().for_each(|it| it.cancel());
            is_cancelled
        });
        if queues.len() == 0 {
            self.agents.remove(agent);
        }
        for id in shortened {
            self.review(&QueueKey { agent: agent.clone(), id });
        }
    }

    /// Whether a reply that was not known as one would have to wait for other conversations.
    pub fn has_normal_waiting(&self) -> bool {
        self.lanes.has_waiting(Priority::Normal)
    }
}

fn lane_of(agent: Arc<str>, command: &QueuedCommand, priority: Priority) -> LaneKey {
    LaneKey { agent, kind: command.kind, priority, is_large: command.is_large() }
}

#[cfg(test)]
mod tests;
