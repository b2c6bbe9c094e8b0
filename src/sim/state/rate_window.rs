//! The requests that count against a rate limit.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// When the requests that still count were made.
#[derive(Default)]
pub struct RateWindow(pub VecDeque<Instant>);

/// An agent's windows. Each conversation has one more, for its sends.
#[derive(Default)]
pub struct RateWindows {
    pub sends: RateWindow,
    pub reactions: RateWindow,
    pub typing: RateWindow,
    pub receipts: RateWindow,
}

/// So many requests per period.
#[derive(Clone, Copy)]
pub enum RateLimit {
    Sliding(usize, Duration),
    Fixed(usize, Duration),
}

impl RateWindow {
    /// How long until the limit allows a request, unless it does now.
    pub fn wait(&mut self, limit: RateLimit, now: Instant) -> Option<Duration> {
        let (RateLimit::Sliding(count, period) | RateLimit::Fixed(count, period)) = limit;
        while self.0.front().is_some_and(|&oldest| oldest + period <= now) {
            match limit {
                RateLimit::Sliding(..) => drop(self.0.pop_front()),
                RateLimit::Fixed(..) => self.0.clear(),
            }
        }
        let oldest = *self.0.front()?;
        (self.0.len() >= count).then(|| oldest + period - now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEN_SECONDS: Duration = Duration::from_secs(10);

    #[test]
    fn a_fixed_window_empties_at_once_and_a_sliding_one_request_by_request() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let spent = || RateWindow([at(0), at(8), at(9)].into());

        assert_eq!(
            spent().wait(RateLimit::Fixed(2, TEN_SECONDS), at(9)),
            Some(Duration::from_secs(1))
        );
        assert_eq!(spent().wait(RateLimit::Fixed(2, TEN_SECONDS), at(10)), None);
        assert_eq!(
            spent().wait(RateLimit::Sliding(2, TEN_SECONDS), at(10)),
            Some(Duration::from_secs(8))
        );
    }
}
