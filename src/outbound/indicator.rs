//! Typing and read are best effort: each is worth a few seconds, and only until the next.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::dispatcher::Lane;
use super::intake::Arrival;
use crate::broker::{Destination, Mark, Moment, Result, Session};
use crate::command::{Action, Failure};

/// From the command's arrival, so that several in a row hold a reply no longer than one.
const FRESH_FOR: Duration = Duration::from_secs(4);
/// What arrives this soon after the window was full has been waiting in the broker.
const REFILLED_WITHIN: Duration = Duration::from_secs(1);

const EXPIRED: &str = "expired";
const SUPERSEDED: &str = "superseded";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Typing,
    Read,
}

/// How long one typing or read command is still wanted.
pub struct Indicator {
    key: (Lane, Kind),
    fresh_until: Instant,
    superseded: CancellationToken,
}

impl Indicator {
    pub fn is_obsolete(&self) -> bool {
        self.superseded.is_cancelled() || Instant::now() >= self.fresh_until
    }

    pub async fn obsolete(&self) -> Failure {
        tokio::select! {
            biased;
            () = self.superseded.cancelled() => {
                Failure::new(SUPERSEDED, "a later command of its kind took its place")
            }
            failure = self.stale() => failure,
        }
    }

    pub async fn stale(&self) -> Failure {
        if Instant::now() < self.fresh_until {
            sleep_until(self.fresh_until).await;
        }
        Failure::new(
            EXPIRED,
            format!("typing and read are given up after {FRESH_FOR:?}"),
        )
    }

    /// Whether `failure` says only that the command was no longer wanted.
    pub fn is_dropped(failure: &Failure) -> bool {
        [EXPIRED, SUPERSEDED].contains(&failure.code.as_str())
    }
}

pub struct Indicators {
    /// The unfinished one of each kind that came last.
    newest: HashMap<(Lane, Kind), CancellationToken>,
    /// Where the commands ended when the term began, or else how many there were.
    backlog_end: Mark,
    backlog_count: u64,
    window_full_at: Option<Instant>,
}

impl Indicators {
    /// Call it before consuming.
    pub async fn new(session: &Session) -> Result<Self> {
        Ok(Self {
            newest: HashMap::new(),
            backlog_count: session.call(session.broker().count_commands()).await?,
            backlog_end: session.mark(Destination::Commands, Moment::End).await?,
            window_full_at: None,
        })
    }

    pub fn note_full_window(&mut self) {
        self.window_full_at = Some(Instant::now());
    }

    /// `None` for any other action.
    pub fn admit(&mut self, lane: &Lane, action: &Action, arrival: &Arrival) -> Option<Indicator> {
        let kind = match action {
            Action::Typing { .. } => Kind::Typing,
            Action::Read { .. } => Kind::Read,
            _ => return None,
        };
        let (key, superseded) = ((lane.clone(), kind), CancellationToken::new());
        if let Some(earlier) = self.newest.insert(key.clone(), superseded.clone()) {
            earlier.cancel();
        }
        Some(Indicator {
            fresh_until: Instant::now() + FRESH_FOR.saturating_sub(self.age(arrival)),
            key,
            superseded,
        })
    }

    pub fn finish(&mut self, indicator: &Indicator) {
        if !indicator.superseded.is_cancelled() {
            self.newest.remove(&indicator.key);
        }
    }

    /// The broker's time is from another clock, so it counts only if the command may have waited.
    fn age(
        &self,
        Arrival {
            delivery, handle, ..
        }: &Arrival,
    ) -> Duration {
        match delivery.stored.position.zip(delivery.stored.time) {
            Some((position, time)) => {
                let is_backlog = position.offset < self.backlog_end.offset(position.partition);
                match is_backlog || self.window_full_at.is_some() {
                    true => Timestamp::now()
                        .duration_since(time)
                        .try_into()
                        .unwrap_or_default(),
                    false => Duration::ZERO,
                }
            }
            None => {
                let refills =
                    (self.window_full_at).is_some_and(|at| at.elapsed() < REFILLED_WITHIN);
                match refills || delivery.redelivered || handle.number <= self.backlog_count {
                    true => Duration::MAX,
                    false => Duration::ZERO,
                }
            }
        }
    }
}
