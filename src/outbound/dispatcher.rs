//! Sorts commands into one lane per conversation, and acknowledges each after its result.
//!
//! A lane has two stages, each for one command at a time: performing it at Relay, and storing its
//! result. So the broker's round trip need not add to Relay's, and results keep their order.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};

use super::Outbound;
use super::conclusion::Conclusion;
use super::finished::Finished;
use super::identity::{Identity, Place};
use super::job::Job;
use crate::broker::{Commits, Deliveries, Delivery, Receipt, Result};
use crate::command;
use crate::lanes::Lanes;
use crate::term::{Term, panicked};

/// Beside `outbound.window`, which counts commands.
const WINDOW_BYTES: usize = 64 * 1024 * 1024;
/// Results cost a broker far less together than one by one. Only those wait whose lane has moved on.
const GATHER_RESULTS_FOR: Duration = Duration::from_millis(20);

/// The agent, as a name if that is known, and the conversation.
type Lane = Arc<(String, String)>;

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
    term: &'a Arc<Term>,
    outbound: &'a Arc<Outbound>,
    commits: &'a Commits,
    finished: &'a Finished,
    /// Acknowledged since the last commit began.
    acked: &'a Mutex<Vec<Identity>>,
    performing: Lanes<Lane, Box<Job>>,
    storing: Lanes<Lane, Performed>,
    gathered: Vec<Performed>,
    running: JoinSet<Step>,
    /// Since when each unfinished command has waited, in the broker's order.
    open: BTreeMap<u64, Timestamp>,
    open_bytes: usize,
    received: u64,
}

impl<'a> Dispatcher<'a> {
    pub fn new(
        term: &'a Arc<Term>,
        outbound: &'a Arc<Outbound>,
        commits: &'a Commits,
        finished: &'a Finished,
        acked: &'a Mutex<Vec<Identity>>,
    ) -> Self {
        Self {
            term,
            outbound,
            commits,
            finished,
            acked,
            performing: Lanes::default(),
            storing: Lanes::default(),
            gathered: Vec::new(),
            running: JoinSet::new(),
            open: BTreeMap::new(),
            open_bytes: 0,
            received: 0,
        }
    }

    /// Runs until the term is stopped and the requests in flight have their results.
    pub async fn run(mut self, mut deliveries: Deliveries) -> Result<()> {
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
                delivery = deliveries.next(), if has_room => self.admit(delivery?),
            }
            self.report();
        }
        self.store_gathered();
        while let Some(step) = self.running.join_next().await {
            self.advance(step.map_err(panicked)?)?;
        }
        Ok(())
    }

    fn admit(&mut self, delivery: Delivery) {
        if Place::of(&delivery).is_some_and(|place| self.finished.has_result(place)) {
            return self.commits.ack(delivery.tag, Receipt::already_stored());
        }
        self.received += 1;
        let since = delivery.stored.time.unwrap_or_else(Timestamp::now);
        self.open.insert(self.received, since);
        let identity = self.outbound.identities.of(&delivery);
        let job = Box::new(Job::new(self.received, identity, delivery));
        self.open_bytes += job.body.len();
        let lane = self.lane_of(&job);
        if let Some(job) = enter(&mut self.performing, lane.as_ref(), job) {
            self.perform(lane, job);
        }
    }

    fn lane_of(&self, job: &Job) -> Option<Lane> {
        let (roster, (labels, command)) = (&self.term.roster, command::parse(&job.body));
        let conversation = command::conversation(&labels, command.as_ref().ok())?;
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
        let (term, outbound) = (self.term.clone(), self.outbound.clone());
        self.running.spawn(async move {
            match job.perform(&term, &outbound).await {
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
        let next = lane.and_then(|lane| self.performing.leave(lane));
        next.is_some_and(|next| self.perform(lane.cloned(), next))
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
        let term = self.term.clone();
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
        self.commits.ack(job.tag, receipt);
        self.outbound.identities.finish(job.identity);
        self.acked.lock().push(job.identity);
        self.open.remove(&job.number);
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
