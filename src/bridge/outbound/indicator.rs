//! A typing or read command. It is best effort: wanted for a few seconds, or until a newer one comes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::model::command::Failure;

pub const FRESH_FOR: Duration = Duration::from_secs(4);
/// A bot may publish `typing`, its reply and `stop_typing` at once, and mean all three.
const REPLACEABLE_AFTER: Duration = Duration::from_secs(1);

/// How long one typing or read command is still wanted.
pub struct Indicator {
    pub fresh_until: Instant,
    replaceable_at: Instant,
    has_failed: AtomicBool,
    pub has_successor: CancellationToken,
}

impl Indicator {
    /// For a command that has waited for `age` already.
    pub fn new(age: Duration) -> Self {
        let now = Instant::now();
        Self {
            fresh_until: now + FRESH_FOR.saturating_sub(age),
            replaceable_at: now + REPLACEABLE_AFTER.saturating_sub(age),
            has_failed: AtomicBool::new(false),
            has_successor: CancellationToken::new(),
        }
    }

    pub fn is_obsolete(&self) -> bool {
        (self.has_successor.is_cancelled() && self.is_replaceable())
            || Instant::now() >= self.fresh_until
    }

    fn is_replaceable(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed) || Instant::now() >= self.replaceable_at
    }

    pub async fn obsolete(&self) -> Failure {
        let superseded = async {
            self.has_successor.cancelled().await;
            if !self.is_replaceable() {
                sleep_until(self.replaceable_at).await;
            }
        };
        tokio::select! {
            biased;
            () = superseded => {
                Failure::new(Failure::SUPERSEDED, "a later command of its kind took its place")
            }
            failure = self.stale() => failure,
        }
    }

    pub async fn stale(&self) -> Failure {
        if Instant::now() < self.fresh_until {
            sleep_until(self.fresh_until).await;
        }
        expired()
    }

    /// Notes a failed attempt, and gives up if the next, after `wait`, would be too late.
    pub fn retry_after(&self, wait: Duration) -> Result<(), Failure> {
        self.has_failed.store(true, Ordering::Relaxed);
        let left = self.fresh_until.saturating_duration_since(Instant::now());
        (wait < left).then_some(()).ok_or_else(expired)
    }
}

fn expired() -> Failure {
    let message = format!("typing and read are given up unless done within {FRESH_FOR:?}");
    Failure::new(Failure::EXPIRED, message)
}
