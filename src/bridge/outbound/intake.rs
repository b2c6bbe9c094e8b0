//! Takes commands in: skips those that an earlier leader has dealt with, and sorts the others.

use std::sync::Arc;
use std::time::Duration;

use super::backlog::{Progress, Recovered, Recovery};
use super::command_identity::LogPosition;
use super::command_reader::Arrival;
use super::command_record::{CommandNumber, CommandRecord};
use super::executor::Executor;
use super::schedule::{QueueId, QueueKey, Schedule};
use crate::bridge::recent_writers::name_hash;
use crate::bridge::registry::AgentRegistry;
use crate::model::command::{self, Command, Labels};
use crate::util::clock;
use crate::util::elapsed::elapsed;

/// A command that has yet to be performed.
pub struct Accepted {
    pub number: CommandNumber,
    pub record: Arc<CommandRecord>,
    /// How long it has waited already, as far as that is known.
    pub age: Duration,
}

/// `None` for a copy of a command that is finished or parked. It is acknowledged.
pub fn accept_delivery(
    executor: &Executor,
    recovery: &Recovery,
    arrival: Arrival,
    age: Duration,
) -> Option<Accepted> {
    let Executor { term, backlog, journal, commits, in_flight, finished, .. } = executor;
    let Arrival { delivery, identity, is_unnamed, handle, result } = arrival;
    let log_position = LogPosition::of(&delivery);
    let may_be_repeat = delivery.redelivered || log_position.is_some();
    let record = CommandRecord {
        identity,
        is_unnamed,
        log_position,
        time: delivery.stored.time.unwrap_or_else(clock::now),
        may_be_finished: log_position.is_some_and(|at| finished.may_have_had_result(at)),
        reply_to: delivery.stored.reply_to.map(Box::new),
        headers: delivery.stored.message.headers,
        body: delivery.stored.message.body,
    };
    let parked = recovery.is_parked(&record, may_be_repeat).then(|| term.state.receipt());
    let stored = log_position.and_then(|at| finished.result_of(at, identity));
    if let Some(receipt) = parked.or(result).or(stored) {
        journal.finish(commits, handle, receipt);
        return None;
    }
    let record = Arc::new(record);
    let number = backlog.add(record.clone(), handle);
    if may_be_repeat && in_flight.inherit(number, identity) {
        backlog.start(number);
    }
    Some(Accepted { number, record, age })
}

/// `None` for a command that is finished or cancelled.
pub fn accept_parked(executor: &Executor, parked: Recovered) -> Option<Accepted> {
    let Executor { backlog, in_flight, finished, .. } = executor;
    let Recovered { number, record } = parked;
    if in_flight.inherit(number, record.identity) {
        backlog.start(number);
    }
    if finished.take_result(record.identity) {
        backlog.finish(number);
    }
    match backlog.progress(number) {
        Progress::Waiting | Progress::Started => {
            Some(Accepted { number, age: elapsed(record.time, clock::now()), record })
        }
        Progress::Cancelled | Progress::Finished => {
            in_flight.finish(number);
            None
        }
    }
}

pub fn queue_of(
    registry: &AgentRegistry,
    schedule: &Schedule,
    number: CommandNumber,
    (labels, command): (&Labels, Option<&Command>),
) -> QueueKey {
    let is_batch = labels.batch.is_some();
    let id = match command::conversation(labels, command) {
        Some(conversation) => QueueId::of_conversation(name_hash(&conversation), is_batch),
        None => QueueId::alone(number, is_batch),
    };
    if let Some(only) = registry.default_agent() {
        return schedule.key(&only.config.name, id);
    }
    let written = labels.agent.as_deref().unwrap_or_default();
    let has_queue = |name: &str| schedule.agents().get(name).is_some_and(|it| it.has_queue(id));
    // Each agent has one id, so any more names than that are mistakes. They share their lanes.
    let may_be_id = || {
        let has_room = schedule.agents().len() < 2 * registry.agents().len();
        schedule.agents().contains_key(written) || !registry.knows_every_id() && has_room
    };
    match registry.find(written) {
        // Commands that named an id before Relay had confirmed it keep their queue.
        _ if has_queue(written) => schedule.key(written, id),
        Some(registered) => schedule.key(&registered.config.name, id),
        None if may_be_id() => schedule.key(written, id),
        None => schedule.key("", id),
    }
}

/// What waiting commands call their agents, where the registry does not know that yet.
pub fn unconfirmed_ids(registry: &AgentRegistry, schedule: &Schedule) -> Vec<Arc<str>> {
    let names = schedule.agents().keys().filter(|_| !registry.knows_every_id());
    names.filter(|name| registry.find(name).is_none()).cloned().collect()
}
