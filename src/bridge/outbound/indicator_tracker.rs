//! Works out how long each typing or read command is wanted, from its age and from what else
//! happens in its conversation.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::command_reader::Arrival;
use super::command_record::CommandNumber;
use super::indicator::{FRESH_FOR, Indicator};
use super::job::Job;
use super::schedule::{ActionKind, QueueKey, Ticket};
use crate::broker::{Offsets, Result, SeekPosition, Session};
use crate::model::command::{Action, Status};
use crate::model::destination::Destination;
use crate::util::clock;
use crate::util::elapsed::elapsed;

/// What arrives this soon after the window was full has been waiting in the broker.
const REFILLED_WITHIN: Duration = Duration::from_secs(1);
/// Bounds the memory. Any further ones count their time from when they were published.
const MAX_TRACKED: usize = 10_000;

#[derive(Clone, PartialEq, Eq, Hash)]
enum IndicatorKind {
    Typing,
    /// By the message that it names: only Relay knows which of two is the later.
    Read(Option<String>),
}

struct Tracked {
    key: (QueueKey, IndicatorKind),
    has_successor: CancellationToken,
    /// Until its turn.
    waiting: Option<Indicator>,
    /// Whether it is still worth performing after a wait for its turn. A late `typing` is not.
    may_queue: bool,
}

/// What has happened in a queue while indicators were in it.
#[derive(Default)]
struct QueueHistory {
    indicators: usize,
    /// A failed indicator leaves this alone, so several in a row hold a reply no longer than one.
    moved_at: Option<Instant>,
    outage_ended_at: Option<Instant>,
}

pub struct IndicatorTracker {
    tracked: HashMap<CommandNumber, Tracked>,
    /// The unfinished one of each kind that came last.
    newest: HashMap<(QueueKey, IndicatorKind), CancellationToken>,
    queues: HashMap<QueueKey, QueueHistory>,
    /// Where the commands ended when the term began, or else how many there were.
    unread_end: Offsets,
    unread_count: u64,
    is_window_full: bool,
    /// Since when it was last full, and until when.
    window_full: Option<(Instant, Instant)>,
}

impl IndicatorTracker {
    /// Call it before consuming.
    pub async fn new(session: &Session, commands: &Destination) -> Result<Self> {
        Ok(Self {
            tracked: HashMap::new(),
            newest: HashMap::new(),
            queues: HashMap::new(),
            unread_count: session.call(session.consumer().count_waiting(commands)).await?,
            unread_end: session.offsets(commands, SeekPosition::End).await?,
            is_window_full: false,
            window_full: None,
        })
    }

    /// Call it whenever that may have changed.
    pub fn note_window(&mut self, is_full: bool) {
        if is_full || self.is_window_full {
            let now = Instant::now();
            self.window_full = Some((self.full_since().unwrap_or(now), now));
        }
        self.is_window_full = is_full;
    }

    /// Since when the window has been full, but for short breaks. `None` if it is not.
    fn full_since(&self) -> Option<Instant> {
        let (since, last) = self.window_full?;
        (self.is_window_full || last.elapsed() < REFILLED_WITHIN).then_some(since)
    }

    /// Ignores any other action.
    pub fn admit(
        &mut self,
        number: CommandNumber,
        queue: &QueueKey,
        action: &Action,
        age: Duration,
    ) {
        let (kind, may_queue) = match action {
            _ if self.tracked.len() >= MAX_TRACKED => return,
            Action::Typing { started, .. } => (IndicatorKind::Typing, !started),
            Action::Read { message, .. } => {
                let message = message.as_ref().map(|id| id.as_str().to_owned());
                (IndicatorKind::Read(message), true)
            }
            _ => return,
        };
        let (key, indicator) = ((queue.clone(), kind), Indicator::new(age));
        let has_successor = indicator.has_successor.clone();
        if let Some(earlier) = self.newest.insert(key.clone(), has_successor.clone()) {
            earlier.cancel();
        }
        self.queues.entry(queue.clone()).or_default().indicators += 1;
        let (waiting, may_queue) = (Some(indicator), may_queue && age < FRESH_FOR);
        self.tracked.insert(number, Tracked { key, has_successor, waiting, may_queue });
    }

    /// Call it for each command that has been performed at the head of a queue.
    pub fn note_performed(&mut self, queue: &QueueKey, job: &Job, status: Status) {
        let Some(history) = self.queues.get_mut(queue) else {
            return;
        };
        if job.indicator.is_none() || status == Status::Sent {
            history.moved_at = Some(Instant::now());
            if job.stalled_for() >= FRESH_FOR {
                history.outage_ended_at = history.moved_at;
            }
        }
    }

    /// `None` for any other action. An indicator's time restarts with its turn, unless it went stale
    /// during an outage.
    pub fn start_turn(&mut self, ticket: &Ticket) -> Option<Indicator> {
        if !matches!(ticket.command.kind, ActionKind::Typing | ActionKind::Read) {
            return None;
        }
        let Some(tracked) = self.tracked.get_mut(&ticket.number) else {
            return Some(Indicator::new(elapsed(ticket.command.time(), clock::now())));
        };
        let mut indicator = tracked.waiting.take()?;
        if tracked.may_queue
            && let Some(history) = self.queues.get(&ticket.queue)
            && let Some(moved_at) = history.moved_at
            && history.outage_ended_at.is_none_or(|at| at < indicator.fresh_until)
        {
            indicator.fresh_until = indicator.fresh_until.max(moved_at + FRESH_FOR);
        }
        Some(indicator)
    }

    pub fn finish(&mut self, number: CommandNumber) {
        let Some(Tracked { key, has_successor, .. }) = self.tracked.remove(&number) else {
            return;
        };
        if !has_successor.is_cancelled() {
            self.newest.remove(&key);
        }
        let (queue, _) = &key;
        if let Some(history) = self.queues.get_mut(queue) {
            history.indicators -= 1;
            if history.indicators == 0 {
                self.queues.remove(queue);
            }
        }
    }

    /// The broker's time is from another clock, so it counts only if the command may have waited.
    pub fn age(&self, Arrival { delivery, handle, .. }: &Arrival) -> Duration {
        let full_since = self.full_since();
        match delivery.stored.position.zip(delivery.stored.time) {
            Some((position, time)) => {
                let was_unread = position.offset < self.unread_end.offset(position.partition);
                match was_unread || full_since.is_some() {
                    true => elapsed(time, clock::now()),
                    false => Duration::ZERO,
                }
            }
            None if delivery.redelivered || handle.number <= self.unread_count => Duration::MAX,
            None => full_since.map_or(Duration::ZERO, |since| since.elapsed()),
        }
    }
}
