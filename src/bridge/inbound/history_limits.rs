//! The limits on requests and memory that the history checks of all agents share.

use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

use crate::relay::Throttle;
use crate::util::clock;
use crate::util::elapsed::elapsed;

pub const REQUESTS_AT_ONCE: usize = 64;
const PER_SECOND_PER_AGENT: u32 = 10;
const PER_SECOND_PER_PROCESS: u32 = 50;
/// Each running check holds its agent's list of chats in memory.
const CHECKS_AT_ONCE: usize = 64;
const LARGE_CHATS_AT_ONCE: usize = 4;
const STAGED_BYTES: usize = 16 * 1024 * 1024;
/// The inbox counts as drained once it has delivered no old event for this long.
const INBOX_IDLE_AFTER: Duration = Duration::from_secs(3);

pub struct HistoryLimits {
    /// How long Relay retries a webhook.
    pub retry_window: Duration,
    pub checks: Semaphore,
    pub large_chats: Semaphore,
    pub staged_bytes: Semaphore,
    requests: Semaphore,
    pacer: Pacer,
    /// When the inbox was opened, or last delivered an old event.
    old_inbox_event_at: Mutex<Option<Instant>>,
}

impl HistoryLimits {
    pub fn new(retry_window: Duration) -> Self {
        Self {
            retry_window,
            checks: Semaphore::new(CHECKS_AT_ONCE),
            large_chats: Semaphore::new(LARGE_CHATS_AT_ONCE),
            staged_bytes: Semaphore::new(STAGED_BYTES),
            requests: Semaphore::new(REQUESTS_AT_ONCE),
            pacer: Pacer::new(PER_SECOND_PER_PROCESS),
            old_inbox_event_at: Mutex::new(None),
        }
    }

    pub fn note_inbox_open(&self) {
        *self.old_inbox_event_at.lock() = Some(Instant::now());
    }

    /// A webhook that still waits in the inbox must not count as missed.
    pub fn note_inbox_event(&self, created_at: Option<Timestamp>) {
        if created_at.is_some_and(|time| elapsed(time, clock::now()) > self.retry_window / 2) {
            self.note_inbox_open();
        }
    }

    pub fn inbox_is_drained(&self) -> bool {
        self.old_inbox_event_at.lock().is_some_and(|at| at.elapsed() >= INBOX_IDLE_AFTER)
    }
}

/// Admits one agent's requests for history.
pub struct HistoryThrottle<'a> {
    limits: &'a HistoryLimits,
    /// `None` while live events wait for the answers.
    pacer: Option<Pacer>,
    requests: &'a Counter,
}

impl<'a> HistoryThrottle<'a> {
    pub fn paced(limits: &'a HistoryLimits, requests: &'a Counter) -> Self {
        Self { pacer: Some(Pacer::new(PER_SECOND_PER_AGENT)), ..Self::urgent(limits, requests) }
    }

    pub fn urgent(limits: &'a HistoryLimits, requests: &'a Counter) -> Self {
        Self { limits, pacer: None, requests }
    }
}

#[async_trait]
impl Throttle for HistoryThrottle<'_> {
    async fn admit(&self) -> Option<SemaphorePermit<'_>> {
        if let Some(pacer) = &self.pacer {
            pacer.wait().await;
            self.limits.pacer.wait().await;
        }
        let permit = self.limits.requests.acquire().await.ok();
        self.requests.inc();
        permit
    }
}

/// Spaces its callers evenly.
struct Pacer {
    every: Duration,
    next: tokio::sync::Mutex<Instant>,
}

impl Pacer {
    fn new(per_second: u32) -> Self {
        Self {
            every: Duration::from_secs(1) / per_second,
            next: tokio::sync::Mutex::new(Instant::now()),
        }
    }

    async fn wait(&self) {
        let mut next = self.next.lock().await;
        sleep_until(*next).await;
        *next = Instant::now() + self.every;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    async fn seconds_for(agents: usize, requests_each: usize) -> u64 {
        let (limits, requests) = (HistoryLimits::new(Duration::ZERO), Counter::default());
        let started = Instant::now();
        let agent = async |_| {
            let throttle = HistoryThrottle::paced(&limits, &requests);
            join_all((0..requests_each).map(async |_| drop(throttle.admit().await))).await;
        };
        join_all((0..agents).map(agent)).await;
        assert_eq!(requests.get() as usize, agents * requests_each);
        started.elapsed().as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn requests_keep_to_the_rate_of_the_agent_and_of_the_process() {
        assert_eq!(seconds_for(1, 101).await, 10);
        assert_eq!(seconds_for(101, 5).await, 10);
    }
}
