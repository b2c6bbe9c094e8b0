//! When each kind of history check is due.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::bridge::inbound::coverage::{CLOCK_MARGIN, Coverage};
use crate::util::elapsed::elapsed;

/// With the wait for Relay's retries and the check itself, every chat is read within a day.
const ALL_CHATS_EVERY: Duration = Duration::from_secs(22 * 3600);
/// A link that keeps breaking opens a suspected gap each time.
const BETWEEN_GAP_CHECKS: Duration = Duration::from_secs(30);
/// A failure is retried after this share of the time that it has lasted, within these bounds.
const RETRY_SHARE: u32 = 60;
const RETRY_BOUNDS: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(600));
const REFUSALS_RETRIED_FOR: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckKind {
    All,
    Active,
    Reread,
}

pub struct Schedule {
    all_at: Instant,
    /// With webhooks: when next, and how often.
    active: Option<(Instant, Duration)>,
    gap_check_at: Instant,
    /// Since when reads have failed, and when to try again.
    failing: Option<(Instant, Instant)>,
    /// No check starts before this, because the last one could not list the chats.
    paused_until: Instant,
}

impl Schedule {
    /// A check that came due while no leader ran is due now. `retry_window` is for webhooks.
    pub fn new(coverage: &Coverage, retry_window: Option<Duration>, clock: Timestamp) -> Self {
        let now = Instant::now();
        let after = |last: Option<Timestamp>, every: Duration| match last {
            // One of the two clocks is wrong, and a check shows which.
            Some(last) if elapsed(clock, last) > CLOCK_MARGIN => now,
            Some(last) => now + every.saturating_sub(elapsed(last, clock)),
            None => now + every,
        };
        let active = retry_window.map(|window| {
            let every = window * 2 / 3;
            let last = coverage.checked_until.or(coverage.since);
            (after(last, window + every), every)
        });
        Self {
            all_at: after(coverage.since, ALL_CHATS_EVERY),
            active,
            gap_check_at: now,
            failing: None,
            paused_until: now,
        }
    }

    pub fn next(&self, gap_needs_check: bool, has_rereads: bool) -> (Instant, CheckKind) {
        let retry_at = self.failing.map_or_else(Instant::now, |(_, at)| at);
        let others = [
            gap_needs_check.then_some((self.gap_check_at, CheckKind::All)),
            self.active.map(|(at, _)| (at, CheckKind::Active)),
            has_rereads.then_some((retry_at, CheckKind::Reread)),
        ];
        let earliest = others.into_iter().flatten().min_by_key(|(at, _)| *at);
        let (at, kind) =
            earliest.filter(|(at, _)| *at < self.all_at).unwrap_or((self.all_at, CheckKind::All));
        (at.max(self.paused_until), kind)
    }

    /// A check that began at `started` has tried each of its chats.
    pub fn finished(&mut self, kind: CheckKind, started: Instant) {
        if kind == CheckKind::All {
            (self.all_at, self.gap_check_at) =
                (started + ALL_CHATS_EVERY, started + BETWEEN_GAP_CHECKS);
        }
        if let Some((at, every)) = self.active.as_mut().filter(|_| kind != CheckKind::Reread) {
            *at = started + *every;
        }
    }

    /// Some chat could not be read. Returns whether this is the first failure in a row.
    pub fn failed(&mut self) -> bool {
        let now = Instant::now();
        let since = self.failing.map_or(now, |(since, _)| since);
        let wait = ((now - since) / RETRY_SHARE).clamp(RETRY_BOUNDS.0, RETRY_BOUNDS.1);
        self.failing.replace((since, now + wait)).is_none()
    }

    /// Whether a refusal may still be temporary, given how long reads have failed.
    pub fn retries_refusals(&self) -> bool {
        self.failing.is_none_or(|(since, _)| since.elapsed() < REFUSALS_RETRIED_FOR)
    }

    /// Holds every check back until the next retry.
    pub fn pause(&mut self) {
        self.paused_until = self.failing.map_or(self.paused_until, |(_, at)| at);
    }

    /// Returns whether reads had been failing.
    pub fn recovered(&mut self) -> bool {
        self.failing.take().is_some()
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use tokio::time::sleep_until;

    use super::*;

    const WINDOW: Option<Duration> = Some(Duration::from_secs(30 * 60));

    fn checked(minutes_ago: i64) -> Schedule {
        let coverage = Coverage {
            since: Some(Timestamp::UNIX_EPOCH - SignedDuration::from_mins(minutes_ago)),
            ..Coverage::default()
        };
        Schedule::new(&coverage, WINDOW, Timestamp::UNIX_EPOCH)
    }

    fn minutes_until(schedule: &Schedule) -> (u64, CheckKind) {
        let (at, kind) = schedule.next(false, false);
        ((at - Instant::now()).as_secs() / 60, kind)
    }

    #[tokio::test(start_paused = true)]
    async fn a_check_that_is_overdue_or_dated_ahead_is_due_at_the_start() {
        assert_eq!(minutes_until(&checked(0)), (50, CheckKind::Active));
        assert_eq!(minutes_until(&checked(90)), (0, CheckKind::Active));
        assert_eq!(minutes_until(&checked(23 * 60)), (0, CheckKind::All));
        assert_eq!(minutes_until(&checked(-24 * 60)), (0, CheckKind::All));
    }

    #[tokio::test(start_paused = true)]
    async fn a_day_has_one_check_of_all_chats_and_three_an_hour_of_the_active_ones() {
        let (mut schedule, mut checks) = (checked(30), Vec::new());
        let end = Instant::now() + Duration::from_secs(24 * 3600);
        while let (at, kind) = schedule.next(false, false)
            && at <= end
        {
            sleep_until(at).await;
            schedule.finished(kind, at);
            checks.push(kind);
        }
        assert_eq!(checks.iter().filter(|&&kind| kind == CheckKind::All).count(), 1);
        assert_eq!(checks.len(), 72);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failing_chat_is_retried_each_minute_or_sooner_for_an_hour() {
        let (mut schedule, began) =
            (Schedule::new(&Coverage::default(), None, Timestamp::MIN), Instant::now());
        while began.elapsed() < Duration::from_secs(3600) {
            schedule.failed();
            let (at, kind) = schedule.next(false, true);
            assert!(kind == CheckKind::Reread && at - Instant::now() <= Duration::from_secs(60));
            sleep_until(at).await;
        }
    }
}
