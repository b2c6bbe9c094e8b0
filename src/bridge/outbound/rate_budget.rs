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

/// After this many replies in a row, a waiting command of a lower priority goes.
const MOST_REPLIES_IN_A_ROW: usize = 9;

pub struct RateBudget {
    rate: Rate,
    /// Whether replies can keep the others waiting for ever.
    is_strict: bool,
    usage: Mutex<Usage>,
    changed: Notify,
    /// By priority. Only the first in each line looks at the usage.
    lines: [tokio::sync::Mutex<()>; 3],
}

struct Usage {
    taken: usize,
    /// By priority.
    waiting: [usize; 3],
    replies_in_a_row: usize,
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
            waiting: [0; 3],
            replies_in_a_row: 0,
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
        let (count, [replies, normal, batch]) = (self.rate.count, usage.waiting);
        let unreserved = count - count / 10;
        let is_others_turn = !self.is_strict
            && normal + batch > 0
            && usage.replies_in_a_row >= MOST_REPLIES_IN_A_ROW;
        let may_go = match priority {
            Priority::Reply => !is_others_turn,
            Priority::Batch if normal > 0 => false,
            _ => is_others_turn || (replies == 0 && usage.taken < unreserved),
        };
        if !may_go || usage.taken >= count {
            return Verdict::WaitForChange;
        }
        if priority == Priority::Reply {
            usage.replies_in_a_row =
                if normal + batch > 0 { usage.replies_in_a_row + 1 } else { 0 };
        } else {
            let is_spaced =
                is_crowded || priority == Priority::Batch || usage.taken >= count * 2 / 3;
            if is_spaced && !is_others_turn && now < usage.next_spaced_at {
                return Verdict::WaitUntil(usage.next_spaced_at);
            }
            // A timer that fires late must not slow the rate down.
            let spacing: Duration = self.rate.per / unreserved as u32;
            let is_on_time = (usage.next_spaced_at..usage.next_spaced_at + spacing).contains(&now);
            usage.next_spaced_at = if is_on_time { usage.next_spaced_at } else { now } + spacing;
            usage.replies_in_a_row = 0;
        }
        usage.taken += 1;
        Verdict::Go
    }
}
