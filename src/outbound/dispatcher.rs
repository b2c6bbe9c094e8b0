//! Sorts commands into one lane per conversation, and acknowledges each after its result.
//!
//! A lane has two stages, each for one command at a time: performing it at Relay, and storing its
//! result. So the broker's round trip need not add to Relay's, and results keep their order.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};

use super::Context;
use super::conclusion::Conclusion;
use super::finished::Finished;
use super::identity::Place;
use super::indicator::Indicators;
use super::intake::{Arrival, Arrivals};
use super::job::Job;
use crate::broker::{Commits, Receipt, Result};
use crate::command::{self, Command, Labels};
use crate::lanes::Lanes;
use crate::term::{Term, panicked};

/// Beside `outbound.window`, which counts commands.
const WINDOW_BYTES: usize = 64 * 1024 * 1024;
/// Results cost a broker far less together than one by one. Only those wait whose lane has moved on.
const GATHER_RESULTS_FOR: Duration = Duration::from_millis(20);

/// The agent, as a name if that is known, and the conversation.
pub type Lane = Arc<(String, String)>;

struct Performed {
    lane: Option<Lane>,
    job: Box<Job>,
    conclusion: Box<Conclusion>,
}

/// A stage that has ended.
enum Step {
    Performed(Performed),
    /// The term is ending. The command keeps its lane shut, so that nothing overtakes it.
    Interrupted,
    Stored {
        lane: Option<Lane>,
        job: Box<Job>,
        receipt: Result<Receipt>,
        may_be_overtaken: bool,
    },
}

pub struct Dispatcher<'a> {
    term: &'a Term,
    context: &'a Arc<Context>,
    commits: &'a Commits,
    finished: &'a Finished,
    indicators: Indicators,
    performing: Lanes<Lane, Box<Job>>,
    storing: Lanes<Lane, Performed>,
    gathered: Vec<Performed>,
    running: JoinSet<Step>,
    /// Since when each unfinished command has waited, in the broker's order.
    open: BTreeMap<u64, Timestamp>,
    open_bytes: usize,
}

impl<'a> Dispatcher<'a> {
    pub fn new(
        context: &'a Arc<Context>,
        commits: &'a Commits,
        finished: &'a Finished,
        indicators: Indicators,
    ) -> Self {
        Self {
            term: &context.term,
            context,
            commits,
            finished,
            indicators,
            performing: Lanes::default(),
            storing: Lanes::default(),
            gathered: Vec::new(),
            running: JoinSet::new(),
            open: BTreeMap::new(),
            open_bytes: 0,
        }
    }

    /// Runs until the term is stopped and the requests in flight have their results.
    pub async fn run(mut self, mut arrivals: Arrivals<'_>) -> Result<()> {
        let mut stopped = pin!(self.term.stop.cancelled());
        let mut gatherings = interval(GATHER_RESULTS_FOR);
        gatherings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let window = self.term.config.outbound.window;
            let has_room = self.open.len() < window && self.open_bytes < WINDOW_BYTES;
            tokio::select! {
                biased;
                Some(step) = self.running.join_next() => self.advance(step.map_err(panicked)?)?,
                () = &mut stopped => break,
                _ = gatherings.tick(), if !self.gathered.is_empty() => self.store_gathered(),
                Some(arrival) = arrivals.next(), if has_room => self.admit(arrival?),
            }
            if !has_room {
                self.indicators.note_full_window();
            }
            self.report();
        }
        self.store_gathered();
        while let Some(step) = self.running.join_next().await {
            self.advance(step.map_err(panicked)?)?;
        }
        Ok(())
    }

    fn admit(&mut self, arrival: Arrival) {
        let (delivery, handle) = (&arrival.delivery, arrival.handle);
        let place = Place::of(delivery);
        let is_finished = |place| self.finished.has_result(place, arrival.identity);
        if arrival.has_result || place.is_some_and(is_finished) {
            return (self.context.journal).finish(self.commits, handle, Receipt::already_stored());
        }
        let since = delivery.stored.time.unwrap_or_else(Timestamp::now);
        self.open.insert(handle.number, since);
        let may_be_repeat = delivery.redelivered || place.is_some();
        let (labels, command) = command::parse(&delivery.stored.message.body);
        let lane = self.lane_of(labels, command.as_ref().ok());
        let indicator = (lane.as_ref().zip(command.ok()))
            .and_then(|(lane, command)| self.indicators.admit(lane, &command.action, &arrival));

        let mut job = Box::new(Job::new(arrival, indicator));
        job.is_in_doubt = may_be_repeat && self.context.attempts.inherit(&job);
        job.may_be_finished = place.is_some_and(|place| self.finished.may_have_had_result(place));
        self.open_bytes += job.body.len();
        if let Some(job) = enter(&mut self.performing, lane.as_ref(), job) {
            self.perform(lane, job);
        }
    }

    fn lane_of(&self, labels: Labels, command: Option<&Command>) -> Option<Lane> {
        let (roster, conversation) = (&self.term.roster, command::conversation(&labels, command)?);
        let written = labels.agent.filter(|_| roster.members.len() > 1);
        let member = written.as_ref().and_then(|agent| roster.find(agent));
        let mut lane = Arc::new((written.unwrap_or_default(), conversation));
        // Commands that named an id before Relay had confirmed it keep their lane.
        if let Some(member) = member
            && !self.performing.is_busy(&lane)
            && !self.storing.is_busy(&lane)
        {
            Arc::make_mut(&mut lane).0.clone_from(&member.config.name);
        }
        Some(lane)
    }

    fn advance(&mut self, step: Step) -> Result<()> {
        match step {
            Step::Performed(performed) => {
                let lane = performed.lane.clone();
                if let Some(lane) = &lane {
                    let status = performed.conclusion.result.status;
                    (self.indicators).note_performed(lane, &performed.job, status);
                }
                match enter(&mut self.storing, lane.as_ref(), performed) {
                    Some(performed) => self.conclude(performed),
                    // The lane now waits for its last result.
                    None => self.store_gathered(),
                }
            }
            Step::Interrupted => {}
            Step::Stored {
                lane,
                job,
                receipt,
                may_be_overtaken,
            } => {
                self.acknowledge(&job, receipt?);
                if !may_be_overtaken {
                    self.perform_next(lane.as_ref());
                }
                if let Some(next) = lane.as_ref().and_then(|lane| self.storing.leave(lane)) {
                    self.conclude(next);
                }
            }
        }
        Ok(())
    }

    /// Says whether it has started.
    fn perform(&mut self, lane: Option<Lane>, job: Box<Job>) -> bool {
        if self.term.stop.is_cancelled() {
            return false;
        }
        let context = self.context.clone();
        self.running.spawn(async move {
            match job.perform(&context).await {
                Some(conclusion) => Step::Performed(Performed {
                    lane,
                    job,
                    conclusion,
                }),
                None => Step::Interrupted,
            }
        });
        true
    }

    fn perform_next(&mut self, lane: Option<&Lane>) -> bool {
        while let Some(mut next) = lane.and_then(|lane| self.performing.leave(lane)) {
            let is_obsolete = next.indicator.as_mut().is_some_and(|indicator| {
                self.indicators.start_turn(indicator);
                indicator.is_obsolete()
            });
            if !is_obsolete {
                return self.perform(lane.cloned(), next);
            }
            // It will not reach Relay, so the lane need not wait for its result.
            self.perform(None, next);
        }
        false
    }

    fn conclude(&mut self, performed: Performed) {
        match performed.conclusion.may_be_overtaken && self.perform_next(performed.lane.as_ref()) {
            true => self.gathered.push(performed),
            false => self.store(performed),
        }
    }

    fn store_gathered(&mut self) {
        for performed in std::mem::take(&mut self.gathered) {
            self.store(performed);
        }
    }

    fn store(
        &mut self,
        Performed {
            lane,
            job,
            conclusion,
        }: Performed,
    ) {
        let term = self.context.term.clone();
        self.running.spawn(async move {
            Step::Stored {
                may_be_overtaken: conclusion.may_be_overtaken,
                receipt: conclusion.store(&term, &job).await,
                lane,
                job,
            }
        });
    }

    fn acknowledge(&mut self, job: &Job, receipt: Receipt) {
        (self.context.journal).finish(self.commits, job.handle, receipt);
        self.context.attempts.finish(job);
        if let Some(indicator) = &job.indicator {
            self.indicators.finish(indicator);
        }
        self.open.remove(&job.handle.number);
        self.open_bytes -= job.body.len();
    }

    fn report(&self) {
        let oldest = self
            .open
            .first_key_value()
            .map(|(_, since)| since.as_duration());
        let metrics = &self.term.metrics;
        metrics.commands_waiting.set(self.open.len() as i64);
        metrics
            .oldest_command_at
            .set(oldest.unwrap_or_default().as_secs_f64());
    }
}

/// A command without a conversation waits for no other.
fn enter<T>(lanes: &mut Lanes<Lane, T>, lane: Option<&Lane>, item: T) -> Option<T> {
    match lane {
        Some(lane) => lanes.enter(lane.clone(), item),
        None => Some(item),
    }
}

impl Drop for Dispatcher<'_> {
    /// What is left waits for the next leader, which reports it.
    fn drop(&mut self) {
        self.open.clear();
        self.report();
    }
}
