//! The time between two timestamps.

use std::time::Duration;

use jiff::Timestamp;

/// Zero if `then` is the later one.
pub fn elapsed(then: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(then).try_into().unwrap_or_default()
}
