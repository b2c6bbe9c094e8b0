//! The limit on events and requests in flight, which all sockets and polls share.
//!
//! Without it, a backlog at each of thousands of agents would fill memory, and queue ahead of the
//! lease's renewal. Events over the limit wait at Relay or in the kernel.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

/// The limit on events in flight adapts between these bounds.
const MIN_EVENTS: usize = 128;
const MAX_EVENTS: usize = 2048;
/// A larger event counts as several.
const BYTES_PER_EVENT: usize = 8 * 1024;
/// A lease renewal queues as long as an event does, and must finish in about two seconds.
const FAST_WRITE: Duration = Duration::from_millis(500);
const SLOW_WRITE: Duration = Duration::from_secs(1);

const MAX_REQUESTS: usize = 128;
/// A poll for more events counts as several requests.
const EVENTS_PER_REQUEST: usize = 25;
/// How many events the long polls of all agents may return together, before any is reserved.
const MAX_POLLED_EVENTS: usize = 6400;

pub struct Capacity {
    events: Semaphore,
    /// How many permits to retire as they are released, because the limit has been lowered.
    excess: AtomicUsize,
    limit: AtomicUsize,
    requests: Semaphore,
    agents: usize,
}

/// Capacity for events in flight, which is released on drop.
pub struct Reservation<'a> {
    permit: Option<SemaphorePermit<'a>>,
    excess: &'a AtomicUsize,
}

impl Capacity {
    pub fn new(agents: usize) -> Self {
        Self {
            events: Semaphore::new(MIN_EVENTS),
            excess: AtomicUsize::new(0),
            limit: AtomicUsize::new(MIN_EVENTS),
            requests: Semaphore::new(MAX_REQUESTS),
            agents,
        }
    }

    /// Reserves capacity for one event, unless that means waiting or passing others who wait.
    pub fn try_reserve(&self, bytes: usize) -> Option<Reservation<'_>> {
        let permit = self.events.try_acquire_many(permits(1, bytes)).ok()?;
        Some(Reservation { permit: Some(permit), excess: &self.excess })
    }

    /// Waits for capacity, first come, first served.
    pub async fn reserve(&self, events: usize, bytes: usize) -> Reservation<'_> {
        let permit = self.events.acquire_many(permits(events, bytes)).await;
        Reservation { permit: permit.ok(), excess: &self.excess }
    }

    /// Adapts the limit to how long a write took. A slow write lowers it, whether the CPU, the
    /// network or the broker was the cause. A fast one raises it, if it is used up.
    pub fn note_write(&self, took: Duration) {
        let limit = self.limit.load(Relaxed);
        if took > SLOW_WRITE && limit > MIN_EVENTS {
            self.limit.store(limit - 1, Relaxed);
            self.excess.fetch_add(1, Relaxed);
        } else if took < FAST_WRITE && limit < MAX_EVENTS && self.events.available_permits() == 0 {
            self.limit.store(limit + 1, Relaxed);
            self.events.add_permits(1);
        }
    }

    /// Waits for a permit to open a socket, or to poll for a backlog of this many events.
    pub async fn request_permit(&self, events: usize) -> Option<SemaphorePermit<'_>> {
        let permits = events.div_ceil(EVENTS_PER_REQUEST).clamp(1, MAX_REQUESTS) as u32;
        self.requests.acquire_many(permits).await.ok()
    }

    pub fn agents(&self) -> usize {
        self.agents
    }

    /// How many events one agent's long poll may ask for.
    pub fn share(&self) -> usize {
        (MAX_POLLED_EVENTS / self.agents.max(1)).max(1)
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

/// The permits that these events take. Capped at the lowest limit, or the wait might never end.
fn permits(events: usize, bytes: usize) -> u32 {
    events.max(bytes.div_ceil(BYTES_PER_EVENT)).min(MIN_EVENTS) as u32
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
