use std::time::Duration;

use super::{ErrorKind, RelayError};
use crate::backoff::Backoff;

/// The waits between attempts at Relay: short for what passes, long for what needs a person.
pub struct Retries {
    passing: Backoff,
    slow: Backoff,
}

impl Default for Retries {
    fn default() -> Self {
        Self {
            passing: Backoff::new(Duration::from_millis(250), Duration::from_secs(15)),
            slow: Backoff::new(Duration::from_secs(5), Duration::from_secs(30)),
        }
    }
}

impl Retries {
    /// Never less than Relay's `Retry-After`.
    pub fn after(&mut self, error: &RelayError) -> Duration {
        let backoff = match error.kind() {
            ErrorKind::Passing => &mut self.passing,
            ErrorKind::ThisMessage | ErrorKind::ThisSetup => &mut self.slow,
        };
        backoff
            .next_wait()
            .max(error.retry_after().unwrap_or_default())
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}
