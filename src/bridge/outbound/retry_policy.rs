//! The retry policy: when to stop retrying one request.

use std::time::Duration;

use tokio::time::Instant;

use crate::model::command::Failure;
use crate::relay::{ErrorKind, RelayError};

/// A request that keeps failing while others succeed is given up after this long.
const FAILING_ALONE_FOR: Duration = Duration::from_secs(5 * 60);
/// An upload URL lasts this long.
const UPLOAD_WITHIN: Duration = Duration::from_secs(15 * 60);
/// A `request` may name a route that is down while sends work, and its conversation waits for it.
const REQUEST_RETRIED_FOR: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct RetryPolicy {
    first_failure: Option<Instant>,
    /// When it last failed, and how many sends had succeeded by then.
    last_failure: Option<(Instant, u64)>,
    /// For how long it has failed while others succeeded. An outage adds nothing to this.
    failing_alone_for: Duration,
    /// Since when a `request` has failed in ways that would not stop the commands behind it.
    request_failing_since: Option<Instant>,
}

impl RetryPolicy {
    /// `successes` counts the agent's sends that have succeeded so far.
    pub fn check(&mut self, error: &RelayError, successes: u64) -> Result<(), Failure> {
        let now = Instant::now();
        let since = *self.first_failure.get_or_insert(now);
        if let Some((last, successes_before)) = self.last_failure.replace((now, successes))
            && successes > successes_before
            && error.may_be_caused_by_message()
        {
            // One long `Retry-After` may span a whole outage.
            self.failing_alone_for += (now - last).min(Duration::from_secs(60));
        }
        match error.kind() {
            ErrorKind::Permanent => Err(error.failure()),
            _ if self.failing_alone_for >= FAILING_ALONE_FOR => Err(error.failure()),
            _ if error.awaits_upload() && now - since >= UPLOAD_WITHIN => Err(error.failure()),
            ErrorKind::Transient | ErrorKind::Configuration => Ok(()),
        }
    }

    /// The further limit on a `request`, whose next attempt would follow `wait`.
    pub fn check_request(&mut self, error: &RelayError, wait: Duration) -> Result<(), Failure> {
        if error.stops_every_command() || error.awaits_upload() {
            self.request_failing_since = None;
            return Ok(());
        }
        let since = self.request_failing_since.get_or_insert_with(Instant::now);
        match since.elapsed() + wait <= REQUEST_RETRIED_FOR {
            true => Ok(()),
            false => Err(error.failure()),
        }
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;

    use super::*;

    /// Fails once a minute for an hour. Returns the minute in which it gave up.
    async fn gives_up(status: StatusCode, successes_by: impl Fn(u64) -> u64) -> Option<u64> {
        let (mut policy, retry_after) = (RetryPolicy::default(), None);
        for minute in 0..60 {
            let error = RelayError::NotRelay { status, retry_after };
            if policy.check(&error, successes_by(minute)).is_err() {
                return Some(minute);
            }
            tokio::time::advance(Duration::from_secs(60)).await;
        }
        None
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_fails_alone_is_given_up_after_five_minutes() {
        for status in [StatusCode::BAD_GATEWAY, StatusCode::FORBIDDEN] {
            assert_eq!(gives_up(status, |minute| minute).await, Some(5));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_is_waited_out_and_so_are_its_ragged_start_and_end() {
        let ragged = |minute: u64| minute.min(1) + minute.saturating_sub(56);
        assert_eq!(gives_up(StatusCode::BAD_GATEWAY, ragged).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_command_is_retried_for_half_a_minute_unless_nothing_could_be_sent() {
        let retries = async |error: RelayError| {
            let (mut policy, wait) = (RetryPolicy::default(), Duration::from_secs(10));
            for retries in 0..100 {
                if policy.check_request(&error, wait).is_err() {
                    return Some(retries);
                }
                tokio::time::advance(wait).await;
            }
            None
        };
        let answer = |status| RelayError::NotRelay { status, retry_after: None };
        assert_eq!(retries(answer(StatusCode::SERVICE_UNAVAILABLE)).await, Some(3));
        assert_eq!(retries(RelayError::Connection(String::new())).await, Some(3));
        assert_eq!(retries(answer(StatusCode::UNAUTHORIZED)).await, None);
        assert_eq!(retries(RelayError::Unreachable(String::new())).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn rate_limits_and_a_revoked_token_never_end_a_request() {
        let limited = gives_up(StatusCode::TOO_MANY_REQUESTS, |minute| minute);
        assert_eq!(limited.await, None);
        assert_eq!(gives_up(StatusCode::UNAUTHORIZED, |_| 7).await, None);
    }
}
