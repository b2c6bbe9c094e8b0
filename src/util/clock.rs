//! The time of day: the system's, unless a test has tied it to tokio's paused clock.

use std::cell::Cell;
use std::marker::PhantomData;

use jiff::Timestamp;
use tokio::time::Instant;

thread_local! {
    /// One moment as a time of day and on tokio's clock, while this thread follows that clock.
    static ORIGIN: Cell<Option<(Timestamp, Instant)>> = const { Cell::new(None) };
}

pub fn now() -> Timestamp {
    match ORIGIN.get() {
        Some((start, instant)) => start.checked_add(instant.elapsed()).unwrap_or(Timestamp::MAX),
        None => Timestamp::now(),
    }
}

/// Makes [`now`] on this thread count from `start` at the pace of tokio's clock, until the guard is
/// dropped. Call it inside the runtime.
pub fn follow_tokio(start: Timestamp) -> FollowGuard {
    ORIGIN.set(Some((start, Instant::now())));
    FollowGuard(PhantomData)
}

/// Returns its thread to the system clock when dropped, so it cannot move to another thread.
#[must_use]
pub struct FollowGuard(PhantomData<*const ()>);

impl Drop for FollowGuard {
    fn drop(&mut self) {
        ORIGIN.set(None);
    }
}
