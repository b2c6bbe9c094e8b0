//! Makes Kafka refuse the events and results that a deposed leader has left on their way.
//!
//! Closing a session cannot empty the kernel's send buffer, or a proxy's. But a topic can refuse a
//! record whose timestamp is too old, and the state topic tells Kafka's own time of each renewal.
//! So a leader stamps its records with that time, plus at most [`MOST_AHEAD`]. However its clock
//! runs and however long it was frozen, Kafka takes none of them once its last renewal is
//! [`CLOSES_AFTER`] old. A successor waits longer than that.

use std::time::Duration;

use tokio::time::Instant;

use crate::broker::{LEASE_TERM, LONGEST_WRITE};

/// The age at which the topics refuse a record. The lease runs out before a link gets this slow.
pub const TIMESTAMP_LIMIT: Duration = Duration::from_secs(6);
/// Timestamps are exact until the next renewal is due.
const EXACT_FOR: Duration = Duration::from_secs(1);
/// After that they advance this many times slower, so that they still tell the order of records.
const SLOWDOWN: u32 = 10;
const MOST_AHEAD: Duration = Duration::from_millis(1500);
const CLOSES_AFTER: Duration = MOST_AHEAD.saturating_add(TIMESTAMP_LIMIT);
/// How far the clocks of Kafka's nodes may differ from one another.
const NODE_SKEW: Duration = Duration::from_millis(500);
const SAFE_AFTER: Duration = CLOSES_AFTER.saturating_add(NODE_SKEW);

// The fence adds nothing to a standby's takeover.
const _: () = assert!(SAFE_AFTER.as_millis() <= LEASE_TERM.as_millis() + LONGEST_WRITE.as_millis());

/// A lease record of this session's that counts. Times are Kafka's, in Unix milliseconds.
#[derive(Clone, Copy)]
pub struct Renewal {
    pub offset: u64,
    pub time: i64,
    /// Of the lease record that it replaced.
    pub previous_time: i64,
    pub confirmed: Instant,
}

impl Renewal {
    /// For a record that is sent now.
    pub fn timestamp(&self) -> i64 {
        let elapsed = self.confirmed.elapsed();
        let ahead = elapsed.min(EXACT_FOR) + elapsed.saturating_sub(EXACT_FOR) / SLOWDOWN;
        (self.time).saturating_add(ahead.min(MOST_AHEAD).as_millis() as i64)
    }

    /// How much longer Kafka may take records that were stamped before this renewal.
    pub fn earlier_writes_may_land_for(&self) -> Duration {
        let between = self.time.saturating_sub(self.previous_time);
        SAFE_AFTER.saturating_sub(Duration::from_millis(between.try_into().unwrap_or(0)))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    fn renewal(previous_time: i64, time: i64) -> Renewal {
        Renewal {
            offset: 0,
            time,
            previous_time,
            confirmed: Instant::now(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn timestamps_follow_the_renewal_and_keep_their_order_until_the_lease_ends() {
        let renewal = renewal(0, 5000);
        let mut timestamps = Vec::new();
        for _ in 0..=LEASE_TERM.as_secs() * 10 {
            timestamps.push(renewal.timestamp());
            advance(Duration::from_millis(100)).await;
        }
        assert_eq!((timestamps[0], timestamps[10]), (5000, 6000));
        assert!(timestamps.is_sorted_by(|one, next| one < next));
    }

    #[tokio::test(start_paused = true)]
    async fn no_record_is_young_enough_when_a_successors_wait_ends() {
        for frozen_for in [0, 1, 6, 60, 86_400].map(Duration::from_secs) {
            let last = renewal(0, 5000);
            advance(frozen_for).await;
            for taken_over in [4000, 5000, 7000, 11_000, 99_000] {
                let wait = renewal(last.time, taken_over).earlier_writes_may_land_for();
                let age = taken_over.max(last.time) + wait.as_millis() as i64 - last.timestamp();
                assert!(age >= (TIMESTAMP_LIMIT + NODE_SKEW).as_millis() as i64);
            }
        }
    }
}
