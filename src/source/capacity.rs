//! What all sockets and polls of a process may have open at once.
//!
//! Without a shared limit, a backlog at each of thousands of agents would fill memory, and queue
//! ahead of the lease's renewal. What has no room waits at Relay or in the kernel.

use tokio::sync::{Semaphore, SemaphorePermit};

const EVENTS: usize = 2048;
/// A larger event counts as several.
const BYTES_PER_EVENT: usize = 8 * 1024;
const REQUESTS: usize = 128;
/// What the held polls of all agents may bring together, before they wait for room.
const POLLED_EVENTS: usize = 12_800;

pub struct Capacity {
    events: Semaphore,
    requests: Semaphore,
    agents: usize,
}

/// Gives its room back when dropped.
pub struct Reservation<'a> {
    _permit: Option<SemaphorePermit<'a>>,
}

impl Capacity {
    pub fn new(agents: usize) -> Self {
        Self {
            events: Semaphore::new(EVENTS),
            requests: Semaphore::new(REQUESTS),
            agents,
        }
    }

    /// Room for one event, unless others wait for it.
    pub fn try_reserve(&self, bytes: usize) -> Option<Reservation<'_>> {
        let permit = self.events.try_acquire_many(permits(1, bytes)).ok();
        permit.is_some().then_some(Reservation { _permit: permit })
    }

    /// Callers get their room in turn.
    pub async fn reserve(&self, events: usize, bytes: usize) -> Reservation<'_> {
        let _permit = self.events.acquire_many(permits(events, bytes)).await.ok();
        Reservation { _permit }
    }

    /// The right to open a socket, or to poll for a backlog.
    pub async fn request_turn(&self) -> Reservation<'_> {
        let _permit = self.requests.acquire().await.ok();
        Reservation { _permit }
    }

    /// How many events one agent may ask for without a turn.
    pub fn share(&self) -> usize {
        (POLLED_EVENTS / self.agents.max(1)).max(1)
    }
}

fn permits(events: usize, bytes: usize) -> u32 {
    events.max(bytes.div_ceil(BYTES_PER_EVENT)).min(EVENTS) as u32
}
