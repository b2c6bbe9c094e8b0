//! Typing and read are best effort: each is worth a few seconds, and only until the next.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::dispatcher::Lane;
use super::intake::Arrival;
use super::job::Job;
use crate::broker::{self, Destination, Mark, Moment, Session};
use crate::command::{Action, Failure, Status};

const FRESH_FOR: Duration = Duration::from_secs(4);
/// A bot may publish `typing`, its reply and `stop_typing` at once, and mean all three.
const REPLACEABLE_AFTER: Duration = Duration::from_secs(1);
/// What arrives this soon after the window was full has been waiting in the broker.
const REFILLED_WITHIN: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Kind {
    Typing,
    /// By the message that it names: only Relay knows which of two is the later.
    Read(Option<String>),
}

/// How long one typing or read command is still wanted.
pub struct Indicator {
    key: (Lane, Kind),
    fresh_until: Instant,
    /// Whether it is still worth performing after a wait for its turn. A late `typing` is not.
    may_queue: bool,
    replaceable_at: Instant,
    has_failed: AtomicBool,
    has_successor: CancellationToken,
}

impl Indicator {
    pub fn is_obsolete(&self) -> bool {
        (self.has_successor.is_cancelled() && self.is_replaceable())
            || Instant::now() >= self.fresh_until
    }

    fn is_replaceable(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed) || Instant::now() >= self.replaceable_at
    }

    pub async fn obsolete(&self) -> Failure {
        let superseded = async {
            self.has_successor.cancelled().await;
            if !self.is_replaceable() {
                sleep_until(self.replaceable_at).await;
            }
        };
        tokio::select! {
            biased;
            () = superseded => {
                Failure::new(Failure::SUPERSEDED, "a later command of its kind took its place")
            }
            failure = self.stale() => failure,
        }
    }

    pub async fn stale(&self) -> Failure {
        if Instant::now() < self.fresh_until {
            sleep_until(self.fresh_until).await;
        }
        expired()
    }

    /// Notes a failed attempt, and gives up if the next, after `wait`, would be too late.
    pub fn retry_after(&self, wait: Duration) -> Result<(), Failure> {
        self.has_failed.store(true, Ordering::Relaxed);
        let left = self.fresh_until.saturating_duration_since(Instant::now());
        (wait < left).then_some(()).ok_or_else(expired)
    }
}

fn expired() -> Failure {
    let message = format!("typing and read are given up unless done within {FRESH_FOR:?}");
    Failure::new(Failure::EXPIRED, message)
}

/// What has happened in a lane while indicators were in it.
#[derive(Default)]
struct Progress {
    indicators: usize,
    /// A failed indicator leaves this alone, so several in a row hold a reply no longer than one.
    moved_at: Option<Instant>,
    outage_ended_at: Option<Instant>,
}

pub struct Indicators {
    /// The unfinished one of each kind that came last.
    newest: HashMap<(Lane, Kind), CancellationToken>,
    lanes: HashMap<Lane, Progress>,
    /// Where the commands ended when the term began, or else how many there were.
    backlog_end: Mark,
    backlog_count: u64,
    window_full_at: Option<Instant>,
}

impl Indicators {
    /// Call it before consuming.
    pub async fn new(session: &Session) -> broker::Result<Self> {
        Ok(Self {
            newest: HashMap::new(),
            lanes: HashMap::new(),
            backlog_count: session.call(session.broker().count_commands()).await?,
            backlog_end: session.mark(Destination::Commands, Moment::End).await?,
            window_full_at: None,
        })
    }

    pub fn note_full_window(&mut self) {
        self.window_full_at = Some(Instant::now());
    }

    /// `None` for any other action.
    pub fn admit(&mut self, lane: &Lane, action: &Action, arrival: &Arrival) -> Option<Indicator> {
        let (kind, may_queue) = match action {
            Action::Typing { started, .. } => (Kind::Typing, !started),
            Action::Read { message, .. } => {
                let message = message.as_ref().map(|id| id.as_str().to_owned());
                (Kind::Read(message), true)
            }
            _ => return None,
        };
        let (key, has_successor) = ((lane.clone(), kind), CancellationToken::new());
        if let Some(earlier) = self.newest.insert(key.clone(), has_successor.clone()) {
            earlier.cancel();
        }
        self.lanes.entry(lane.clone()).or_default().indicators += 1;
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

    /// Call it for each command that has been performed at the head of a lane.
    pub fn note_performed(&mut self, lane: &Lane, job: &Job, status: Status) {
        let Some(progress) = self.lanes.get_mut(lane) else {
            return;
        };
        if job.indicator.is_none() || status == Status::Sent {
            progress.moved_at = Some(Instant::now());
            if job.stalled_for() >= FRESH_FOR {
                progress.outage_ended_at = progress.moved_at;
            }
        }
    }

    /// Starts its time anew at the head of its lane, unless it went stale during an outage.
    pub fn start_turn(&self, indicator: &mut Indicator) {
        if indicator.may_queue
            && let Some(progress) = self.lanes.get(&indicator.key.0)
            && let Some(moved_at) = progress.moved_at
            && (progress.outage_ended_at).is_none_or(|at| at < indicator.fresh_until)
        {
            indicator.fresh_until = indicator.fresh_until.max(moved_at + FRESH_FOR);
        }
    }

    pub fn finish(&mut self, indicator: &Indicator) {
        if !indicator.has_successor.is_cancelled() {
            self.newest.remove(&indicator.key);
        }
        let (lane, _) = &indicator.key;
        if let Some(progress) = self.lanes.get_mut(lane) {
            progress.indicators -= 1;
            if progress.indicators == 0 {
                self.lanes.remove(lane);
            }
        }
    }

    /// The broker's time is from another clock, so it counts only if the command may have waited.
    fn age(
        &self,
        Arrival {
            delivery, handle, ..
        }: &Arrival,
    ) -> Duration {
        let refills = (self.window_full_at).is_some_and(|at| at.elapsed() < REFILLED_WITHIN);
        match delivery.stored.position.zip(delivery.stored.time) {
            Some((position, time)) => {
                let is_backlog = position.offset < self.backlog_end.offset(position.partition);
                match is_backlog || refills {
                    true => Timestamp::now()
                        .duration_since(time)
                        .try_into()
                        .unwrap_or_default(),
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
