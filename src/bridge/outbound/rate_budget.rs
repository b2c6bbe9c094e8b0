//! One of Relay's rate limits, shared out by priority.
//!
//! A limit of N per span is N permits, each of which returns one span after its request. Unlike a
//! token bucket, that never allows more than N in any span, wherever Relay's own window starts.
//!
//! Replies may take every permit. Other commands leave a tenth free, and a backlog of them is
//! spaced evenly. Permits then return evenly too, so a reply never waits for a whole span.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::schedule::Priority;
use crate::relay::Rate;

/// After this many others have gone first, a waiting command goes whatever its priority.
const MOST_PASSED_OVER: usize = 9;

pub struct RateBudget {
    rate: Rate,
    /// Whether replies can keep the others waiting for ever.
    is_strict: bool,
    usage: Mutex<Usage>,
    changed: Notify,
    /// By priority. Only the first in each line looks at the usage.
    lines: [tokio::sync::Mutex<()>; Priority::ALL.len()],
}

struct Usage {
    taken: usize,
    /// By priority.
    waiting: [usize; Priority::ALL.len()],
    passed_over: [usize; Priority::ALL.len()],
    next_spaced_at: Instant,
}

enum Verdict {
    Go,
    WaitUntil(Instant),
    WaitForChange,
}

/// Counts a waiter, also one that gives up.
struct Waiter<'a>(&'a RateBudget, Priority);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.usage.lock().waiting[self.1 as usize] -= 1;
        self.0.changed.notify_waiters();
    }
}

impl RateBudget {
    pub fn new(rate: Rate, is_strict: bool) -> Self {
        let usage = Usage {
            taken: 0,
            waiting: Default::default(),
            passed_over: Default::default(),
            next_spaced_at: Instant::now(),
        };
        Self {
            rate,
            is_strict,
            usage: Mutex::new(usage),
            changed: Notify::new(),
            lines: Default::default(),
        }
    }

    /// Waits for a permit, which the caller must [give back](Self::give_back). Cancel-safe.
    ///
    /// A backlog starts with no burst: an earlier leader may just have used the rate on it.
    pub async fn take(&self, priority: Priority, is_crowded: bool) {
        self.usage.lock().waiting[priority as usize] += 1;
        let _waiter = Waiter(self, priority);
        let _first = self.lines[priority as usize].lock().await;
        loop {
            let changed = self.changed.notified();
            match self.try_take(priority, is_crowded) {
                Verdict::Go => return,
                Verdict::WaitUntil(at) => timeout_at(at, changed).await.unwrap_or_default(),
                Verdict::WaitForChange => changed.await,
            }
        }
    }

    pub fn give_back(&self) {
        self.usage.lock().taken -= 1;
        self.changed.notify_waiters();
    }

    fn try_take(&self, priority: Priority, is_crowded: bool) -> Verdict {
        let (mut usage, now) = (self.usage.lock(), Instant::now());
        if usage.taken >= self.rate.count || usage.next(self.is_strict) != Some(priority) {
            return Verdict::WaitForChange;
        }
        // One that goes before a waiting reply takes that reply's permit.
        if !usage.is_waiting(Priority::Reply) {
            let unreserved = self.rate.count - self.rate.count / 10;
            let is_spaced =
                is_crowded || priority == Priority::Batch || usage.taken >= self.rate.count * 2 / 3;
            if usage.taken >= unreserved {
                return Verdict::WaitForChange;
            } else if is_spaced && now < usage.next_spaced_at {
                return Verdict::WaitUntil(usage.next_spaced_at);
            }
            // A timer that fires late must not slow the rate down.
            let spacing: Duration = self.rate.per / unreserved as u32;
            let is_on_time = (usage.next_spaced_at..usage.next_spaced_at + spacing).contains(&now);
            usage.next_spaced_at = if is_on_time { usage.next_spaced_at } else { now } + spacing;
        }
        usage.take(priority);
        Verdict::Go
    }
}

impl Usage {
    fn is_waiting(&self, priority: Priority) -> bool {
        self.waiting[priority as usize] > 0
    }

    /// A batch gets only spare rate, so it does not compete while normal commands wait.
    fn competes(&self, priority: Priority) -> bool {
        self.is_waiting(priority)
            && !(priority == Priority::Batch && self.is_waiting(Priority::Normal))
    }

    /// Who gets the next permit.
    fn next(&self, is_strict: bool) -> Option<Priority> {
        let competing = || Priority::ALL.into_iter().filter(|&it| self.competes(it));
        let is_overdue = |&it: &Priority| self.passed_over[it as usize] >= MOST_PASSED_OVER;
        competing().find(is_overdue).filter(|_| !is_strict).or(competing().next())
    }

    fn take(&mut self, priority: Priority) {
        self.taken += 1;
        for other in Priority::ALL {
            let is_passed_over = other != priority && self.competes(other);
            let count = &mut self.passed_over[other as usize];
            *count = if is_passed_over { *count + 1 } else { 0 };
        }
    }
}
