//! When to stop retrying one request.

use std::time::Duration;

use tokio::time::Instant;

use crate::command::Failure;
use crate::relay::{ErrorKind, RelayError};

const SERVER_ERRORS_FOR: Duration = Duration::from_secs(5 * 60);
/// An upload URL lasts this long.
const UPLOAD_WITHIN: Duration = Duration::from_secs(15 * 60);

#[derive(Default)]
pub struct Patience {
    /// The first failure, and how many other requests had succeeded by the latest one.
    failing: Option<(Instant, u64)>,
    /// Since when other requests have succeeded between this one's server errors.
    singled_out: Option<Instant>,
}

impl Patience {
    /// `successes` counts the agent's requests that have succeeded so far.
    pub fn judge(&mut self, error: &RelayError, successes: u64) -> Result<(), Failure> {
        let now = Instant::now();
        let (since, successes_before) = self.failing.unwrap_or((now, successes));
        self.failing = Some((since, successes));

        // Success must lie on both sides of the five minutes, or the end of an outage would count.
        let others_succeed = successes > successes_before;
        if !error
            .status()
            .is_some_and(|status| status.is_server_error())
        {
            self.singled_out = None;
        } else if others_succeed && now - *self.singled_out.get_or_insert(now) >= SERVER_ERRORS_FOR
        {
            return Err(error.failure());
        }
        match error.kind() {
            ErrorKind::ThisMessage => Err(error.failure()),
            _ if error.awaits_upload() && now - since >= UPLOAD_WITHIN => Err(error.failure()),
            ErrorKind::Passing | ErrorKind::ThisSetup => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;

    use super::*;

    /// Fails once a minute for an hour. Returns the minute in which it gave up.
    async fn gives_up(status: StatusCode, successes_by: impl Fn(u64) -> u64) -> Option<u64> {
        let (mut patience, retry_after) = (Patience::default(), None);
        for minute in 0..60 {
            let error = RelayError::Foreign {
                status,
                retry_after,
            };
            if patience.judge(&error, successes_by(minute)).is_err() {
                return Some(minute);
            }
            tokio::time::advance(Duration::from_secs(60)).await;
        }
        None
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_fails_alone_is_given_up_after_five_minutes() {
        assert_eq!(
            gives_up(StatusCode::BAD_GATEWAY, |minute| minute).await,
            Some(6)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_is_waited_out_and_so_is_its_ragged_end() {
        let recovering = |minute: u64| minute.saturating_sub(56);
        assert_eq!(gives_up(StatusCode::BAD_GATEWAY, recovering).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn rate_limits_and_a_revoked_token_never_end_a_request() {
        for status in [StatusCode::TOO_MANY_REQUESTS, StatusCode::UNAUTHORIZED] {
            assert_eq!(gives_up(status, |minute| minute).await, None);
        }
    }
}
