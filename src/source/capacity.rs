//! What all sockets and polls of a process may have open at once.
//!
//! Without a shared limit, a backlog at each of thousands of agents would fill memory, and queue
//! ahead of the lease's renewal. What has no room waits at Relay or in the kernel.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep};

/// The limit on open events moves between these.
const LEAST_EVENTS: usize = 128;
const MOST_EVENTS: usize = 2048;
/// A larger event counts as several.
const BYTES_PER_EVENT: usize = 8 * 1024;
const ADJUST_EVERY: Duration = Duration::from_millis(100);
/// A renewal of the lease waits for the thread several times, and has about two seconds.
const LONGEST_LAG: Duration = Duration::from_millis(300);

const REQUESTS: usize = 128;
/// A poll for more events counts as several requests.
const EVENTS_PER_REQUEST: usize = 25;
/// What the held polls of all agents may bring together, before they wait for room.
const POLLED_EVENTS: usize = 6400;

pub struct Capacity {
    events: Semaphore,
    /// Permits in use that a lowered limit will not take back.
    excess: AtomicUsize,
    was_full: AtomicBool,
    requests: Semaphore,
    agents: usize,
}

/// Room for open events, which it gives back when dropped.
pub struct Reservation<'a> {
    permit: Option<SemaphorePermit<'a>>,
    excess: &'a AtomicUsize,
}

impl Capacity {
    pub fn new(agents: usize) -> Self {
        Self {
            events: Semaphore::new(LEAST_EVENTS),
            excess: AtomicUsize::new(0),
            was_full: AtomicBool::new(false),
            requests: Semaphore::new(REQUESTS),
            agents,
        }
    }

    /// Room for one event, unless others wait for it.
    pub fn try_reserve(&self, bytes: usize) -> Option<Reservation<'_>> {
        let permit = self.events.try_acquire_many(permits(1, bytes)).ok()?;
        Some(self.reservation(Some(permit)))
    }

    /// Callers get their room in turn.
    pub async fn reserve(&self, events: usize, bytes: usize) -> Reservation<'_> {
        let permits = permits(events, bytes);
        if self.events.available_permits() < permits as usize {
            self.was_full.store(true, Relaxed);
        }
        self.reservation(self.events.acquire_many(permits).await.ok())
    }

    fn reservation<'a>(&'a self, permit: Option<SemaphorePermit<'a>>) -> Reservation<'a> {
        let excess = &self.excess;
        Reservation { permit, excess }
    }

    /// Doubles the limit while it is reached and the thread keeps up, and halves it while the
    /// thread lags, as under a tight CPU limit. Run it as a task, so that it queues with the rest.
    pub async fn keep_adjusting(&self) -> Infallible {
        let mut limit = LEAST_EVENTS;
        loop {
            let due = Instant::now() + ADJUST_EVERY;
            sleep(ADJUST_EVERY).await;
            yield_now().await;
            let (lag, was_full) = (due.elapsed(), self.was_full.swap(false, Relaxed));
            if lag > LONGEST_LAG && limit > LEAST_EVENTS {
                limit /= 2;
                let in_use = limit - self.events.forget_permits(limit);
                self.excess.fetch_add(in_use, Relaxed);
            } else if lag < LONGEST_LAG / 2 && was_full && limit < MOST_EVENTS {
                self.events.add_permits(limit);
                limit *= 2;
            }
        }
    }

    /// The right to open a socket, or to poll for a backlog of this many events.
    pub async fn request_turn(&self, events: usize) -> Option<SemaphorePermit<'_>> {
        let turns = events.div_ceil(EVENTS_PER_REQUEST).clamp(1, REQUESTS) as u32;
        self.requests.acquire_many(turns).await.ok()
    }

    /// How many events one agent's held poll may ask for.
    pub fn share(&self) -> usize {
        (POLLED_EVENTS / self.agents.max(1)).max(1)
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if let Some(permit) = &mut self.permit
            && let excess @ 1.. = self.excess.load(Relaxed).min(permit.num_permits())
            && let Some(withdrawn) = permit.split(excess)
        {
            withdrawn.forget();
            self.excess.fetch_sub(excess, Relaxed);
        }
    }
}

/// Never more than the lowest limit, which could not be met.
fn permits(events: usize, bytes: usize) -> u32 {
    (events.max(bytes.div_ceil(BYTES_PER_EVENT))).min(LEAST_EVENTS) as u32
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn fill(capacity: &Capacity) -> Vec<Reservation<'_>> {
        std::iter::from_fn(|| capacity.reserve(1, 0).now_or_never()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn the_limit_grows_with_demand_and_shrinks_while_the_thread_lags() {
        let capacity: &Capacity = Box::leak(Box::new(Capacity::new(1)));
        tokio::spawn(capacity.keep_adjusting());
        let mut limits = Vec::new();
        for lags in [[false; 6], [true; 6]].concat() {
            let open = tokio::task::unconstrained(async { fill(capacity) }).await;
            limits.push(open.len());
            match lags {
                true => tokio::time::advance(Duration::from_secs(1)).await,
                false => sleep(ADJUST_EVERY).await,
            }
            sleep(Duration::from_millis(1)).await;
        }
        assert_eq!(limits[..6], [128, 256, 512, 1024, 2048, 2048]);
        assert_eq!(limits[6..], [2048, 1024, 512, 256, 128, 128]);
    }
}
