//! Sorts commands into one queue per conversation, and acknowledges each after its result.
//!
//! A queue has two stages, each for one command at a time: performing it at Relay, and storing its
//! result. So the broker's round trip need not add to Relay's, and results keep their order.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};

use super::command_identity::LogPosition;
use super::command_reader::{Arrival, Arrivals};
use super::executor::Executor;
use super::finished_commands::FinishedCommands;
use super::indicator_tracker::IndicatorTracker;
use super::job::Job;
use super::journal::Journal;
use super::outcome::CommandOutcome;
use super::queue_key::QueueKey;
use crate::bridge::term::{Term, panicked};
use crate::broker::{Commits, Receipt, Result};
use crate::model::command::{self, Command, Labels};
use crate::util::clock;
use crate::util::keyed_queue::KeyedQueue;

/// Bounds the open commands by size, as `outbound.window` does by number.
const WINDOW_BYTES: usize = 64 * 1024 * 1024;
/// Results cost a broker far less in batches. A result waits for a batch only if its queue has
/// already started the next command.
const BATCH_RESULTS_FOR: Duration = Duration::from_millis(20);

struct Performed {
    queue: Option<QueueKey>,
    job: Box<Job>,
    outcome: Box<CommandOutcome>,
}

/// A stage that has ended.
enum Step {
    Performed(Performed),
    /// The term is ending. The command keeps its queue blocked, so that nothing overtakes it.
    Interrupted,
    Stored {
        queue: Option<QueueKey>,
        job: Box<Job>,
        receipt: Result<Receipt>,
        may_be_overtaken: bool,
    },
}

pub struct Dispatcher<'a> {
    term: &'a Term,
    executor: &'a Arc<Executor>,
    journal: &'a Journal,
    commits: &'a Commits,
    finished: &'a FinishedCommands,
    indicators: IndicatorTracker,
    performing: KeyedQueue<QueueKey, Box<Job>>,
    storing: KeyedQueue<QueueKey, Performed>,
    result_batch: Vec<Performed>,
    running: JoinSet<Step>,
    /// Since when each unfinished command has waited, in the broker's order.
    open: BTreeMap<u64, Timestamp>,
    open_bytes: usize,
}

impl<'a> Dispatcher<'a> {
    pub fn new(
        executor: &'a Arc<Executor>,
        journal: &'a Journal,
        commits: &'a Commits,
        finished: &'a FinishedCommands,
        indicators: IndicatorTracker,
    ) -> Self {
        Self {
            term: &executor.term,
            executor,
            journal,
            commits,
            finished,
            indicators,
            performing: KeyedQueue::default(),
            storing: KeyedQueue::default(),
            result_batch: Vec::new(),
            running: JoinSet::new(),
            open: BTreeMap::new(),
            open_bytes: 0,
        }
    }

    /// Runs until the term is stopped and the requests in flight have their results.
    pub async fn run(mut self, mut arrivals: Arrivals<'_>) -> Result<()> {
        let mut stopped = pin!(self.term.stop.cancelled());
        let mut batch_ticks = interval(BATCH_RESULTS_FOR);
        batch_ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let window = self.term.config.outbound.window;
            let has_room = self.open.len() < window && self.open_bytes < WINDOW_BYTES;
            tokio::select! {
                biased;
                Some(step) = self.running.join_next() => self.advance(step.map_err(panicked)?)?,
                () = &mut stopped => break,
                _ = batch_ticks.tick(), if !self.result_batch.is_empty() => self.store_batch(),
                Some(arrival) = arrivals.next(), if has_room => self.admit(arrival?),
            }
            if !has_room {
                self.indicators.note_full_window();
            }
            self.report();
        }
        self.store_batch();
        while let Some(step) = self.running.join_next().await {
            self.advance(step.map_err(panicked)?)?;
        }
        Ok(())
    }

    fn admit(&mut self, arrival: Arrival) {
        let (delivery, handle) = (&arrival.delivery, arrival.handle);
        let log_position = LogPosition::of(delivery);
        let stored_result = |position| self.finished.result_of(position, arrival.identity);
        if let Some(receipt) = arrival.result.or_else(|| log_position.and_then(stored_result)) {
            return self.journal.finish(self.commits, handle, receipt);
        }
        let since = delivery.stored.time.unwrap_or_else(clock::now);
        self.open.insert(handle.number, since);
        let may_be_repeat = delivery.redelivered || log_position.is_some();
        let (labels, command) = command::parse(&delivery.stored.message.body);
        let queue = self.queue_of(labels, command.as_ref().ok());
        let indicator = queue
            .as_ref()
            .zip(command.ok())
            .and_then(|(queue, command)| self.indicators.admit(queue, &command.action, &arrival));

        let mut job = Box::new(Job::new(arrival, indicator));
        job.is_in_doubt = may_be_repeat && self.executor.in_flight.inherit(&job);
        job.may_be_finished = log_position
            .is_some_and(|log_position| self.finished.may_have_had_result(log_position));
        self.open_bytes += job.body.len();
        if let Some(job) = enter(&mut self.performing, queue.as_ref(), job) {
            self.perform(queue, job);
        }
    }

    fn queue_of(&self, labels: Labels, command: Option<&Command>) -> Option<QueueKey> {
        let (registry, conversation) =
            (&self.term.registry, command::conversation(&labels, command)?);
        let written = labels.agent.filter(|_| registry.default_agent().is_none());
        let registered = written.as_ref().and_then(|agent| registry.find(agent));
        let mut queue = Arc::new((written.unwrap_or_default(), conversation));
        // Commands that named an id before Relay had confirmed it keep their queue.
        if let Some(registered) = registered
            && !self.performing.is_busy(&queue)
            && !self.storing.is_busy(&queue)
        {
            Arc::make_mut(&mut queue).0.clone_from(&registered.config.name);
        }
        Some(queue)
    }

    fn advance(&mut self, step: Step) -> Result<()> {
        match step {
            Step::Performed(performed) => {
                let queue = performed.queue.clone();
                if let Some(queue) = &queue {
                    let status = performed.outcome.result.status;
                    self.indicators.note_performed(queue, &performed.job, status);
                }
                match enter(&mut self.storing, queue.as_ref(), performed) {
                    Some(performed) => self.store_or_batch(performed),
                    // The queue now waits for its last result.
                    None => self.store_batch(),
                }
            }
            Step::Interrupted => {}
            Step::Stored { queue, job, receipt, may_be_overtaken } => {
                self.acknowledge(&job, receipt?);
                if !may_be_overtaken {
                    self.perform_next(queue.as_ref());
                }
                if let Some(next) = queue.as_ref().and_then(|queue| self.storing.leave(queue)) {
                    self.store_or_batch(next);
                }
            }
        }
        Ok(())
    }

    /// Returns false if the term is stopping.
    fn perform(&mut self, queue: Option<QueueKey>, job: Box<Job>) -> bool {
        if self.term.stop.is_cancelled() {
            return false;
        }
        let executor = self.executor.clone();
        self.running.spawn(async move {
            match executor.perform(&job).await {
                Some(outcome) => Step::Performed(Performed { queue, job, outcome }),
                None => Step::Interrupted,
            }
        });
        true
    }

    fn perform_next(&mut self, queue: Option<&QueueKey>) -> bool {
        while let Some(mut next) = queue.and_then(|queue| self.performing.leave(queue)) {
            let is_obsolete = next.indicator.as_mut().is_some_and(|indicator| {
                self.indicators.start_turn(indicator);
                indicator.is_obsolete()
            });
            if !is_obsolete {
                return self.perform(queue.cloned(), next);
            }
            // It will not reach Relay, so the queue need not wait for its result.
            self.perform(None, next);
        }
        false
    }

    fn store_or_batch(&mut self, performed: Performed) {
        match performed.outcome.may_be_overtaken && self.perform_next(performed.queue.as_ref()) {
            true => self.result_batch.push(performed),
            false => self.store(performed),
        }
    }

    fn store_batch(&mut self) {
        for performed in std::mem::take(&mut self.result_batch) {
            self.store(performed);
        }
    }

    fn store(&mut self, Performed { queue, job, outcome }: Performed) {
        let term = self.executor.term.clone();
        self.running.spawn(async move {
            Step::Stored {
                may_be_overtaken: outcome.may_be_overtaken,
                receipt: outcome.store(&term, &job).await,
                queue,
                job,
            }
        });
    }

    fn acknowledge(&mut self, job: &Job, receipt: Receipt) {
        self.journal.finish(self.commits, job.handle, receipt);
        self.executor.in_flight.finish(job);
        if let Some(indicator) = &job.indicator {
            self.indicators.finish(indicator);
        }
        self.open.remove(&job.handle.number);
        self.open_bytes -= job.body.len();
    }

    fn report(&self) {
        let oldest = self.open.first_key_value().map(|(_, since)| since.as_duration());
        let metrics = &self.term.metrics;
        metrics.commands_waiting.set(self.open.len() as i64);
        metrics.oldest_command_at.set(oldest.unwrap_or_default().as_secs_f64());
    }
}

/// A command without a conversation waits for no other.
fn enter<T>(queues: &mut KeyedQueue<QueueKey, T>, queue: Option<&QueueKey>, item: T) -> Option<T> {
    match queue {
        Some(queue) => queues.enter(queue.clone(), item),
        None => Some(item),
    }
}

impl Drop for Dispatcher<'_> {
    /// Resets the gauges: the next leader reports what is left.
    fn drop(&mut self) {
        self.open.clear();
        self.report();
    }
}
