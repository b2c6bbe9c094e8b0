//! A typing or read command. It is best effort: wanted for a few seconds, or until a newer one comes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::queue_key::QueueKey;
use crate::model::command::Failure;

pub const FRESH_FOR: Duration = Duration::from_secs(4);
/// A bot may publish `typing`, its reply and `stop_typing` at once, and mean all three.
pub const REPLACEABLE_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum IndicatorKind {
    Typing,
    /// By the message that it names: only Relay knows which of two is the later.
    Read(Option<String>),
}

/// How long one typing or read command is still wanted.
pub struct Indicator {
    pub key: (QueueKey, IndicatorKind),
    pub fresh_until: Instant,
    /// Whether it is still worth performing after a wait for its turn. A late `typing` is not.
    pub may_queue: bool,
    pub replaceable_at: Instant,
    pub has_failed: AtomicBool,
    pub has_successor: CancellationToken,
}

impl Indicator {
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
