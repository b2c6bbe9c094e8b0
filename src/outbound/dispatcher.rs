//! Sorts commands into one lane per conversation, and acknowledges each after its result.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::Outbound;
use super::finished::Finished;
use super::identity::{Identity, Place};
use super::job::Job;
use crate::broker::{Commits, Deliveries, Delivery, Receipt, Result};
use crate::lanes::Lanes;
use crate::term::{Term, panicked};

/// Beside `outbound.window`, which counts commands.
const WINDOW_BYTES: usize = 64 * 1024 * 1024;

/// The agent, as a name if that is known, and the conversation.
type Lane = (String, String);

struct Waiting {
    job: Box<Job>,
    lane: Option<Arc<Lane>>,
    number: u64,
}

pub struct Dispatcher<'a> {
    term: &'a Arc<Term>,
    outbound: &'a Arc<Outbound>,
    commits: &'a Commits,
    finished: &'a Finished,
    /// Acknowledged since the last commit began.
    acked: &'a Mutex<Vec<Identity>>,
    lanes: Lanes<Arc<Lane>, Waiting>,
    running: JoinSet<(Waiting, Result<Option<Receipt>>)>,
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
            lanes: Lanes::default(),
            running: JoinSet::new(),
            open: BTreeMap::new(),
            open_bytes: 0,
            received: 0,
        }
    }

    /// Runs until the term is stopped and the requests in flight have their results.
    pub async fn run(mut self, mut deliveries: Deliveries) -> Result<()> {
        let mut stopped = pin!(self.term.stop.cancelled());
        loop {
            let window = self.term.config.outbound.window;
            let has_room = self.open.len() < window && self.open_bytes < WINDOW_BYTES;
            tokio::select! {
                biased;
                Some(ended) = self.running.join_next() => self.finish(ended.map_err(panicked)?)?,
                () = &mut stopped => break,
                delivery = deliveries.next(), if has_room => self.admit(delivery?),
            }
            self.report();
        }
        while let Some(ended) = self.running.join_next().await {
            self.finish(ended.map_err(panicked)?)?;
        }
        Ok(())
    }

    fn admit(&mut self, delivery: Delivery) {
        if Place::of(&delivery).is_some_and(|place| self.finished.has_result(place)) {
            return self.commits.ack(delivery.tag, Receipt::already_stored());
        }
        let identity = self.outbound.identities.of(&delivery);
        let job = Box::new(Job::new(delivery, identity));
        self.received += 1;
        self.open.insert(self.received, job.since);
        self.open_bytes += job.delivery.stored.message.body.len();
        let waiting = Waiting {
            lane: self.lane_of(&job),
            number: self.received,
            job,
        };
        let ready = match waiting.lane.clone() {
            Some(lane) => self.lanes.enter(lane, waiting),
            None => Some(waiting),
        };
        self.start(ready);
    }

    fn lane_of(&self, job: &Job) -> Option<Arc<Lane>> {
        let roster = &self.term.roster;
        let written = job
            .labels
            .agent
            .as_ref()
            .filter(|_| roster.members.len() > 1);
        let mut lane = Arc::new((written.cloned().unwrap_or_default(), job.conversation()?));
        // Commands that named an id before Relay had confirmed it keep their lane.
        if let Some(member) = written.and_then(|agent| roster.find(agent))
            && !self.lanes.is_busy(&lane)
        {
            Arc::make_mut(&mut lane).0.clone_from(&member.config.name);
        }
        Some(lane)
    }

    fn start(&mut self, ready: Option<Waiting>) {
        let Some(waiting) = ready.filter(|_| !self.term.stop.is_cancelled()) else {
            return;
        };
        let (term, outbound) = (self.term.clone(), self.outbound.clone());
        self.running.spawn(async move {
            let receipt = waiting.job.run(&term, &outbound).await;
            (waiting, receipt)
        });
    }

    fn finish(&mut self, (done, receipt): (Waiting, Result<Option<Receipt>>)) -> Result<()> {
        // An interrupted command keeps its lane shut, so that nothing overtakes it.
        let Some(receipt) = receipt? else {
            return Ok(());
        };
        self.commits.ack(done.job.delivery.tag, receipt);
        self.outbound.identities.finish(done.job.identity);
        self.acked.lock().push(done.job.identity);
        self.open.remove(&done.number);
        self.open_bytes -= done.job.delivery.stored.message.body.len();
        let next = done.lane.and_then(|lane| self.lanes.leave(&lane));
        self.start(next);
        Ok(())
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

impl Drop for Dispatcher<'_> {
    /// What is left waits for the next leader, which reports it.
    fn drop(&mut self) {
        self.open.clear();
        self.report();
    }
}
