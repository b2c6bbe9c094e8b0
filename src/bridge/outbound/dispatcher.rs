//! Runs each command whose turn has come, and then stores its result.
//!
//! A queue has two stages, each for one command at a time: performing it at Relay, and storing its
//! result. So the broker's round trip need not add to Relay's, and results keep their order.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::task::JoinSet;
use tokio::task::coop::consume_budget;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval};

use super::backlog::{Recovered, Recovery};
use super::backlog_metrics::BacklogMetrics;
use super::cancel_and_list::ControlCommand;
use super::cancelled_results::CancelledResults;
use super::command_reader::Arrivals;
use super::control_queue::ControlQueue;
use super::executor::Executor;
use super::indicator_tracker::IndicatorTracker;
use super::intake::{self, Accepted};
use super::job::Job;
use super::outcome::CommandOutcome;
use super::schedule::{ActionKind, QueueId, QueueKey, QueuedCommand, Schedule, Ticket};
use crate::bridge::recent_writers::name_hash;
use crate::bridge::term::{Term, panicked};
use crate::broker::Result;
use crate::model::command;
use crate::util::keyed_queue::KeyedQueue;

/// Results cost a broker far less in batches. A result waits for a batch only if its queue has
/// already gone on to the next command.
const BATCH_RESULTS_FOR: Duration = Duration::from_millis(20);
const REVIEW_EVERY: Duration = Duration::from_millis(100);

struct Running {
    ticket: Ticket,
    /// False for an indicator that will not reach Relay. Its queue need not wait for its result.
    is_ordered: bool,
}

struct Performed {
    running: Running,
    job: Job,
    outcome: Box<CommandOutcome>,
}

/// A stage that has ended.
enum Step {
    Performed(Performed),
    /// The command was cancelled, or the term is ending.
    Abandoned(Ticket),
    Stored(Running),
    /// A `cancel` or `list` whose agent is known now.
    ControlResolved(Box<ControlCommand>),
    /// It has its results, or the term is ending.
    ControlEnded,
    /// The commands that an earlier leader cancelled have their results.
    InheritedCancellationsEnded,
}

pub struct Dispatcher<'a> {
    term: &'a Term,
    executor: &'a Arc<Executor>,
    recovery: &'a Recovery<'a>,
    schedule: Schedule<'a>,
    indicators: IndicatorTracker,
    controls: ControlQueue,
    storing: KeyedQueue<QueueKey, Performed>,
    result_batch: Vec<Performed>,
    tasks: JoinSet<Result<Step>>,
    cancelled_results: Arc<CancelledResults>,
    report: BacklogMetrics<'a>,
}

impl<'a> Dispatcher<'a> {
    pub fn new(
        executor: &'a Arc<Executor>,
        recovery: &'a Recovery<'a>,
        indicators: IndicatorTracker,
    ) -> Self {
        Self {
            term: &executor.term,
            executor,
            recovery,
            schedule: Schedule::new(&executor.term.recent_writers),
            indicators,
            controls: ControlQueue::default(),
            storing: KeyedQueue::default(),
            result_batch: Vec::new(),
            tasks: JoinSet::new(),
            cancelled_results: Arc::default(),
            report: BacklogMetrics::new(&executor.term),
        }
    }

    /// Call it for every parked command, before [`Self::run`].
    pub fn recover(&mut self, parked: Recovered) {
        if let Some(accepted) = intake::accept_parked(self.executor, parked) {
            self.admit(accepted);
        }
    }

    /// Runs until the term is stopped and the requests in flight have their results.
    pub async fn run(mut self, mut arrivals: Arrivals<'_>) -> Result<()> {
        let (term, executor) = (self.term, self.executor);
        let mut stopped = pin!(term.stop.cancelled());
        let (mut batch_ticks, mut review_ticks) = (ticks(BATCH_RESULTS_FOR), ticks(REVIEW_EVERY));
        let mut needs_review = true;
        self.store_inherited_cancellations();
        loop {
            self.start_controls();
            self.start_turns();
            let has_room = executor.backlog.has_room();
            self.indicators.note_window(!has_room);
            let may_promote = !needs_review && !self.schedule.agents().is_empty();
            tokio::select! {
                biased;
                () = &mut stopped => break,
                _ = review_ticks.tick(), if needs_review => {
                    self.review();
                    needs_review = false;
                    continue;
                }
                Some(control) = self.controls.next_resolved() => self.apply(control),
                Some(step) = self.tasks.join_next() => self.advance(step.map_err(panicked)??),
                () = self.schedule.line_moved() => {}
                _ = batch_ticks.tick(), if !self.result_batch.is_empty() => self.store_batch(),
                Some(arrival) = arrivals.next(), if has_room => {
                    let arrival = arrival?;
                    let age = self.indicators.age(&arrival);
                    let accepted = intake::accept_delivery(executor, self.recovery, arrival, age);
                    accepted.into_iter().for_each(|accepted| self.admit(accepted));
                    // Reading ahead must leave time for sending, and for the lease.
                    consume_budget().await;
                }
                () = executor.backlog.room_made(), if !has_room || !needs_review => {}
                () = term.recent_writers.noted(), if may_promote => {}
            }
            needs_review = true;
        }
        self.store_batch();
        while let Some(step) = self.tasks.join_next().await {
            self.advance(step.map_err(panicked)??);
            self.store_batch();
        }
        Ok(())
    }

    fn admit(&mut self, Accepted { number, record, age }: Accepted) {
        let (labels, command) = command::parse(&record.body);
        let command = command.ok();
        let action = command.as_ref().map(|command| &command.action);
        if labels.is_control() {
            return self.controls.push(number);
        }
        let parsed = (&labels, command.as_ref());
        let queue = intake::queue_of(&self.term.registry, &self.schedule, number, parsed);
        if let Some(action) = action {
            self.indicators.admit(number, &queue, action, age);
        }
        let queued =
            QueuedCommand::new(number, &record, ActionKind::of(action), labels.batch.as_deref());
        self.schedule.add(&queue, queued);
    }

    fn start_controls(&mut self) {
        while let Some(number) = self.controls.start() {
            let executor = self.executor.clone();
            let unconfirmed = intake::unconfirmed_ids(&self.term.registry, &self.schedule);
            self.tasks.spawn(async move {
                let resolved = ControlCommand::resolve(&executor, number, &unconfirmed).await?;
                Ok(resolved.map_or(Step::ControlEnded, Step::ControlResolved))
            });
        }
    }

    fn apply(&mut self, control: Box<ControlCommand>) {
        let (began_at, indicators) = (Instant::now(), &mut self.indicators);
        let shared = (self.executor.clone(), self.cancelled_results.clone());
        let rest = control.apply(shared, &mut self.schedule, |number| indicators.finish(number));
        self.tasks.spawn(async { rest.await.map(|()| Step::ControlEnded) });
        self.controls.note_applied(began_at);
    }

    fn start_turns(&mut self) {
        while let Some(ticket) = self.schedule.next() {
            let indicator = self.indicators.start_turn(&ticket);
            let is_ordered = !indicator.as_ref().is_some_and(|it| it.is_obsolete());
            if !is_ordered {
                self.schedule.release(&ticket);
            }
            let executor = self.executor.clone();
            self.tasks.spawn(async move {
                let Some(record) = executor.backlog.record(ticket.number).await? else {
                    return Ok(Step::Abandoned(ticket));
                };
                let job = Job::new(ticket.number, record).with_indicator(indicator);
                let outcome = executor.perform(&job, &ticket.turn).await;
                ticket.turn.leave_line();
                Ok(match outcome {
                    Some(outcome) => {
                        let running = Running { ticket, is_ordered };
                        Step::Performed(Performed { running, job, outcome })
                    }
                    None => Step::Abandoned(ticket),
                })
            });
        }
    }

    fn advance(&mut self, step: Step) {
        match step {
            Step::Performed(performed) if !performed.running.is_ordered => self.store(performed),
            Step::Performed(performed) => {
                let queue = performed.running.ticket.queue.clone();
                let status = performed.outcome.result.status;
                self.indicators.note_performed(&queue, &performed.job, status);
                match self.storing.enter(queue, performed) {
                    Some(performed) => self.store_or_batch(performed),
                    // The queue now waits for its last result.
                    None => self.store_batch(),
                }
            }
            Step::Abandoned(ticket) => self.schedule.end_turn(ticket),
            Step::Stored(Running { ticket, is_ordered }) => {
                let next = is_ordered.then(|| self.storing.leave(&ticket.queue)).flatten();
                self.indicators.finish(ticket.number);
                self.schedule.finish(ticket);
                next.into_iter().for_each(|next| self.store_or_batch(next));
            }
            Step::ControlResolved(control) => self.controls.push_resolved(control),
            Step::ControlEnded => self.controls.end(),
            Step::InheritedCancellationsEnded => {}
        }
    }

    fn store_or_batch(&mut self, performed: Performed) {
        let ticket = &performed.running.ticket;
        match performed.outcome.frees_queue_early && self.schedule.release(ticket) {
            true => self.result_batch.push(performed),
            false => self.store(performed),
        }
    }

    fn store_batch(&mut self) {
        for performed in std::mem::take(&mut self.result_batch) {
            self.store(performed);
        }
    }

    fn store(&mut self, Performed { running, job, outcome }: Performed) {
        let executor = self.executor.clone();
        self.tasks.spawn(async move {
            executor.finish(&job, outcome).await?;
            Ok(Step::Stored(running))
        });
    }

    fn store_inherited_cancellations(&mut self) {
        let (results, executor) = (self.cancelled_results.clone(), self.executor.clone());
        let numbers = executor.backlog.take_cancelled();
        self.tasks.spawn(async move {
            results.store(&executor, &numbers).await?;
            Ok(Step::InheritedCancellationsEnded)
        });
    }

    /// Promotes the conversations whose people have just written, and updates the gauges.
    fn review(&mut self) {
        let (registry, writers) = (&self.term.registry, &self.term.recent_writers);
        let (written, mut queues) = (writers.take_unread(), Vec::new());
        for agent in self.schedule.agents().keys().filter(|_| !written.is_empty()) {
            let Some(name) = registry.find(agent).map(|it| name_hash(&it.config.name)) else {
                continue;
            };
            let from = written.partition_point(|&(agent, _)| agent < name);
            for &(_, conversation) in written[from..].iter().take_while(|(to, _)| *to == name) {
                let id = QueueId::of_conversation(conversation, false);
                queues.push(QueueKey { agent: agent.clone(), id });
            }
        }
        queues.iter().for_each(|queue| _ = self.schedule.review(queue));
        if self.schedule.has_normal_waiting() {
            writers.save_soon();
        }
        self.report.update(&self.schedule, self.executor.backlog.count_parked());
    }
}

fn ticks(period: Duration) -> Interval {
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}
