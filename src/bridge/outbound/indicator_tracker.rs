//! Works out how long each typing or read command is wanted, from its age and from what else
//! happens in its conversation.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::command_reader::Arrival;
use super::indicator::{FRESH_FOR, Indicator, IndicatorKind, REPLACEABLE_AFTER};
use super::job::Job;
use super::queue_key::QueueKey;
use crate::broker::{Offsets, Result, SeekPosition, Session};
use crate::model::command::{Action, Status};
use crate::model::destination::Destination;
use crate::util::clock;
use crate::util::elapsed::elapsed;

/// What arrives this soon after the window was full has been waiting in the broker.
const REFILLED_WITHIN: Duration = Duration::from_secs(1);

/// What has happened in a queue while indicators were in it.
#[derive(Default)]
struct Progress {
    indicators: usize,
    /// A failed indicator leaves this alone, so several in a row hold a reply no longer than one.
    moved_at: Option<Instant>,
    outage_ended_at: Option<Instant>,
}

pub struct IndicatorTracker {
    /// The unfinished one of each kind that came last.
    newest: HashMap<(QueueKey, IndicatorKind), CancellationToken>,
    queues: HashMap<QueueKey, Progress>,
    /// Where the commands ended when the term began, or else how many there were.
    backlog_end: Offsets,
    backlog_count: u64,
    window_full_at: Option<Instant>,
}

impl IndicatorTracker {
    /// Call it before consuming.
    pub async fn new(session: &Session, commands: &Destination) -> Result<Self> {
        Ok(Self {
            newest: HashMap::new(),
            queues: HashMap::new(),
            backlog_count: session.call(session.consumer().count_waiting(commands)).await?,
            backlog_end: session.offsets(commands, SeekPosition::End).await?,
            window_full_at: None,
        })
    }

    pub fn note_full_window(&mut self) {
        self.window_full_at = Some(Instant::now());
    }

    /// `None` for any other action.
    pub fn admit(
        &mut self,
        queue: &QueueKey,
        action: &Action,
        arrival: &Arrival,
    ) -> Option<Indicator> {
        let (kind, may_queue) = match action {
            Action::Typing { started, .. } => (IndicatorKind::Typing, !started),
            Action::Read { message, .. } => {
                let message = message.as_ref().map(|id| id.as_str().to_owned());
                (IndicatorKind::Read(message), true)
            }
            _ => return None,
        };
        let (key, has_successor) = ((queue.clone(), kind), CancellationToken::new());
        if let Some(earlier) = self.newest.insert(key.clone(), has_successor.clone()) {
            earlier.cancel();
        }
        self.queues.entry(queue.clone()).or_default().indicators += 1;
        let (now, age) = (Instant::now(), self.age(arrival));
        Some(Indicator {
            key,
            fresh_until: now + FRESH_FOR.saturating_sub(age),
            may_queue: may_queue && age < FRESH_FOR,
            replaceable_at: now + REPLACEABLE_AFTER.saturating_sub(age),
            has_failed: AtomicBool::new(false),
            has_successor,
        })
    }

    /// Call it for each command that has been performed at the head of a queue.
    pub fn note_performed(&mut self, queue: &QueueKey, job: &Job, status: Status) {
        let Some(progress) = self.queues.get_mut(queue) else {
            return;
        };
        if job.indicator.is_none() || status == Status::Sent {
            progress.moved_at = Some(Instant::now());
            if job.stalled_for() >= FRESH_FOR {
                progress.outage_ended_at = progress.moved_at;
            }
        }
    }

    /// Restarts an indicator's time when it reaches the head of its queue, unless it went stale
    /// during an outage.
    pub fn start_turn(&self, indicator: &mut Indicator) {
        if indicator.may_queue
            && let Some(progress) = self.queues.get(&indicator.key.0)
            && let Some(moved_at) = progress.moved_at
            && progress.outage_ended_at.is_none_or(|at| at < indicator.fresh_until)
        {
            indicator.fresh_until = indicator.fresh_until.max(moved_at + FRESH_FOR);
        }
    }

    pub fn finish(&mut self, indicator: &Indicator) {
        if !indicator.has_successor.is_cancelled() {
            self.newest.remove(&indicator.key);
        }
        let (queue, _) = &indicator.key;
        if let Some(progress) = self.queues.get_mut(queue) {
            progress.indicators -= 1;
            if progress.indicators == 0 {
                self.queues.remove(queue);
            }
        }
    }

    /// The broker's time is from another clock, so it counts only if the command may have waited.
    fn age(&self, Arrival { delivery, handle, .. }: &Arrival) -> Duration {
        let refills = self.window_full_at.is_some_and(|at| at.elapsed() < REFILLED_WITHIN);
        match delivery.stored.position.zip(delivery.stored.time) {
            Some((position, time)) => {
                let is_backlog = position.offset < self.backlog_end.offset(position.partition);
                match is_backlog || refills {
                    true => elapsed(time, clock::now()),
                    false => Duration::ZERO,
                }
            }
            None => match refills || delivery.redelivered || handle.number <= self.backlog_count {
                true => Duration::MAX,
                false => Duration::ZERO,
            },
        }
    }
}
