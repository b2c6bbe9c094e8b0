//! How long to wait before calling Relay again.

use std::time::Duration;

use super::error::{ErrorKind, RelayError};
use crate::util::backoff::Backoff;

/// Short waits after transient errors, and long ones after errors that a person must fix.
pub struct RetryDelays {
    transient: Backoff,
    lasting: Backoff,
}

impl Default for RetryDelays {
    fn default() -> Self {
        Self {
            transient: Backoff::new(Duration::from_millis(250), Duration::from_secs(15)),
            lasting: Backoff::new(Duration::from_secs(5), Duration::from_secs(30)),
        }
    }
}

impl RetryDelays {
    /// The next wait, which is never shorter than Relay's `Retry-After`.
    pub fn after(&mut self, error: &RelayError) -> Duration {
        let backoff = match error.kind() {
            ErrorKind::Transient => &mut self.transient,
            ErrorKind::Permanent | ErrorKind::Configuration => &mut self.lasting,
        };
        backoff.next_wait().max(error.retry_after().unwrap_or_default())
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}
