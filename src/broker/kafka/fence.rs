//! Makes Kafka refuse the events and results that a deposed leader still has in flight.
//!
//! Closing a connection cannot empty the kernel's send buffer, or a proxy's. But a topic can refuse
//! a record whose timestamp is too old, and the state topic gives Kafka's own time of each lease
//! renewal. So a leader stamps its records with that time, plus at most [`MAX_AHEAD`]. However its
//! clock runs and however long it was frozen, Kafka takes none of them once its last renewal is
//! [`REFUSED_AFTER`] old. A successor waits longer than that.

use std::time::Duration;

use tokio::time::Instant;

use crate::broker::{LEASE_DURATION, LONGEST_WRITE};

/// The age at which the topics refuse a record. On a network this slow, the lease runs out first.
pub const TIMESTAMP_LIMIT: Duration = Duration::from_secs(6);
/// Timestamps are exact until the next renewal is due.
const EXACT_FOR: Duration = Duration::from_secs(1);
/// After that they advance this many times slower, so that they still show the order of records.
const SLOWDOWN: u32 = 10;
const MAX_AHEAD: Duration = Duration::from_millis(1500);
const REFUSED_AFTER: Duration = MAX_AHEAD.saturating_add(TIMESTAMP_LIMIT);
/// How far the clocks of Kafka's nodes may differ from one another.
const MAX_NODE_SKEW: Duration = Duration::from_millis(500);
const SAFE_AFTER: Duration = REFUSED_AFTER.saturating_add(MAX_NODE_SKEW);

// A standby waits this long anyway, so the fence does not slow a takeover.
const _: () =
    assert!(SAFE_AFTER.as_millis() <= LEASE_DURATION.as_millis() + LONGEST_WRITE.as_millis());

/// A valid lease record that this connection wrote. Times are Kafka's, in Unix milliseconds.
#[derive(Clone, Copy)]
pub struct LeaseRenewal {
    pub offset: u64,
    pub time: i64,
    /// The time of the lease record that it replaced.
    pub previous_time: i64,
    pub confirmed_at: Instant,
}

impl LeaseRenewal {
    /// The timestamp for a record that is sent now.
    pub fn timestamp(&self) -> i64 {
        let elapsed = self.confirmed_at.elapsed();
        let ahead = elapsed.min(EXACT_FOR) + elapsed.saturating_sub(EXACT_FOR) / SLOWDOWN;
        self.time.saturating_add(ahead.min(MAX_AHEAD).as_millis() as i64)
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

    fn renewal(previous_time: i64, time: i64) -> LeaseRenewal {
        LeaseRenewal { offset: 0, time, previous_time, confirmed_at: Instant::now() }
    }

    #[tokio::test(start_paused = true)]
    async fn timestamps_follow_the_renewal_and_keep_their_order_until_the_lease_ends() {
        let renewal = renewal(0, 5000);
        let mut timestamps = Vec::new();
        for _ in 0..=LEASE_DURATION.as_secs() * 10 {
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
                assert!(age >= (TIMESTAMP_LIMIT + MAX_NODE_SKEW).as_millis() as i64);
            }
        }
    }
}
