//! How long to wait before trying again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Doubling waits, each stretched by a random share of itself so that replicas and conversations spread out.
pub struct Backoff {
    builder: ExponentialBuilder,
    waits: ExponentialBackoff,
}

impl Backoff {
    /// Waits between `first` and twice `cap`.
    pub fn new(first: Duration, cap: Duration) -> Self {
        let builder = ExponentialBuilder::new()
            .with_min_delay(first)
            .with_max_delay(cap)
            .with_jitter()
            .without_max_times();
        Self { builder, waits: builder.build() }
    }

    pub fn next_wait(&mut self) -> Duration {
        self.waits.next().unwrap_or_default()
    }

    pub fn reset(&mut self) {
        self.waits = self.builder.build();
    }
}
