//! What all sockets and polls of a process may have open at once.
//!
//! Without a shared limit, a backlog at each of thousands of agents would fill memory, and queue
//! ahead of the lease's renewal. What has no room waits at Relay or in the kernel.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

/// The limit on open events moves between these.
const LEAST_EVENTS: usize = 128;
const MOST_EVENTS: usize = 2048;
/// A larger event counts as several.
const BYTES_PER_EVENT: usize = 8 * 1024;
/// A renewal of the lease waits as long as an event does, and has about two seconds.
const QUICK_WRITE: Duration = Duration::from_millis(500);
const SLOW_WRITE: Duration = Duration::from_secs(1);

const REQUESTS: usize = 128;
/// A poll for more events counts as several requests.
const EVENTS_PER_REQUEST: usize = 25;
/// What the held polls of all agents may bring together, before they wait for room.
const POLLED_EVENTS: usize = 6400;

pub struct Capacity {
    events: Semaphore,
    /// Permits in use that a lowered limit will not take back.
    excess: AtomicUsize,
    limit: AtomicUsize,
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
            limit: AtomicUsize::new(LEAST_EVENTS),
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
        let permit = self.events.acquire_many(permits(events, bytes)).await;
        self.reservation(permit.ok())
    }

    fn reservation<'a>(&'a self, permit: Option<SemaphorePermit<'a>>) -> Reservation<'a> {
        let excess = &self.excess;
        Reservation { permit, excess }
    }

    /// The broker has confirmed a write after this long. A slow one lowers the limit, whether the
    /// CPU, the link or the broker was the cause. A quick one raises it, if it is reached.
    pub fn note_write(&self, took: Duration) {
        let limit = self.limit.load(Relaxed);
        if took > SLOW_WRITE && limit > LEAST_EVENTS {
            self.limit.store(limit - 1, Relaxed);
            self.excess.fetch_add(1, Relaxed);
        } else if took < QUICK_WRITE && limit < MOST_EVENTS && self.events.available_permits() == 0
        {
            self.limit.store(limit + 1, Relaxed);
            self.events.add_permits(1);
        }
    }

    /// The right to open a socket, or to poll for a backlog of this many events.
    pub async fn request_turn(&self, events: usize) -> Option<SemaphorePermit<'_>> {
        let turns = events.div_ceil(EVENTS_PER_REQUEST).clamp(1, REQUESTS) as u32;
        self.requests.acquire_many(turns).await.ok()
    }

    pub fn agents(&self) -> usize {
        self.agents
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
    use super::*;

    fn fill(capacity: &Capacity) -> Vec<Reservation<'_>> {
        std::iter::from_fn(|| capacity.try_reserve(0)).collect()
    }

    #[test]
    fn the_limit_grows_with_demand_and_shrinks_while_writes_are_slow() {
        let capacity = Capacity::new(1);
        let round = |milliseconds| {
            let (open, mut more) = (fill(&capacity), Vec::new());
            for _ in &open {
                capacity.note_write(Duration::from_millis(milliseconds));
                more.extend(fill(&capacity));
            }
            open.len()
        };
        assert_eq!([5; 6].map(round), [128, 256, 512, 1024, 2048, 2048]);
        assert_eq!([700, 3000, 3000, 700].map(round), [2048, 2048, 128, 128]);
    }
}
