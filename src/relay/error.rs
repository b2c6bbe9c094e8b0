//! The errors of a call to Relay, and whether each is transient, permanent or a setup fault.

use std::error::Error;
use std::time::{Duration, SystemTime};

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use crate::model::command::Failure;
use crate::model::dead_letter::truncate_for_header;
use crate::util::clock;
use crate::util::problem::{Problem, describe};

#[derive(Clone, Debug, thiserror::Error)]
pub enum RelayError {
    #[error("the connection to Relay failed: {0}")]
    Connection(String),
    /// No connection was made, so Relay has not seen the request.
    #[error("the connection to Relay failed: {0}")]
    Unreachable(String),
    #[error("Relay answered {} ({})", .0.status, .0.code)]
    Refused(Box<ErrorResponse>),
    /// The response comes from a proxy or another server, not from Relay.
    #[error("the answer ({status}) is not Relay's")]
    NotRelay { status: StatusCode, retry_after: Option<Duration> },
    #[error("Relay's answer is larger than {0} bytes")]
    TooLarge(usize),
    #[error("Relay broke its protocol: {0}")]
    Protocol(String),
    #[error("another consumer is polling this agent's events")]
    OtherConsumer,
    #[error(transparent)]
    Setup(Problem),
}

/// An error response in Relay's own format.
#[derive(Clone, Debug)]
pub struct ErrorResponse {
    pub status: StatusCode,
    pub code: String,
    /// May quote what was sent, so it stays out of logs.
    pub message: String,
    pub details: Value,
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// Try again for as long as it takes.
    Transient,
    /// This request will never succeed, but others may.
    Permanent,
    /// Nothing will succeed until someone acts.
    Configuration,
}

pub const REPLACE_THE_TOKEN: &str =
    "The Agent Token is wrong or revoked: give the bridge a valid one.";
const ATTACHMENT_NOT_COMPLETE: &str = "2007";
const MAX_RETRY_AFTER_SECONDS: f64 = 3600.0;

impl RelayError {
    pub(super) fn from_response(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct ErrorBody {
            error: ErrorFields,
        }
        #[derive(Deserialize)]
        struct ErrorFields {
            code: Value,
            #[serde(default)]
            message: String,
            #[serde(default)]
            details: Value,
            retry_after: Option<f64>,
        }

        let wait =
            |seconds: f64| Duration::try_from_secs_f64(seconds.min(MAX_RETRY_AFTER_SECONDS)).ok();
        let retry_after = retry_after_seconds(headers).and_then(wait);
        match serde_json::from_slice(body) {
            Ok(ErrorBody { error }) if !status.is_redirection() => {
                Self::Refused(Box::new(ErrorResponse {
                    status,
                    code: truncate_for_header(
                        &error.code.as_str().map_or(error.code.to_string(), Into::into),
                    ),
                    message: truncate_for_header(&error.message),
                    details: error.details,
                    retry_after: retry_after.or_else(|| wait(error.retry_after?)),
                }))
            }
            _ => Self::NotRelay { status, retry_after },
        }
    }

    pub(super) fn connection(error: impl Error + Send + Sync + 'static) -> Self {
        Self::Connection(describe(error))
    }

    /// The status is no error, but the response is not what Relay sends.
    pub(super) fn unexpected(status: StatusCode) -> Self {
        Self::NotRelay { status, retry_after: None }
    }

    pub fn kind(&self) -> ErrorKind {
        use ErrorKind::{Configuration, Permanent, Transient};
        match (self, self.status().map(|status| status.as_u16())) {
            (Self::Connection(_) | Self::Unreachable(_) | Self::Protocol(_), _)
            | (_, Some(408 | 429 | 500..)) => Transient,
            (Self::TooLarge(_), _) | (_, Some(413 | 414)) => Permanent,
            (Self::OtherConsumer | Self::Setup(_) | Self::NotRelay { .. }, _) | (_, Some(401)) => {
                Configuration
            }
            // The first attempt with this key is still running.
            (Self::Refused(refusal), Some(409)) if refusal.retry_after.is_some() => Transient,
            (Self::Refused(_), _) if self.awaits_upload() => Transient,
            (Self::Refused(_), _) => Permanent,
        }
    }

    /// The cause and fix to show the operator when this error stops an agent.
    pub fn problem(&self) -> Problem {
        let fix = match (self, self.status()) {
            (Self::Setup(problem), _) => return problem.clone(),
            (Self::Connection(_) | Self::Unreachable(_), _) => {
                "If it lasts, check `relay.url`, `HTTPS_PROXY` and `relay.ca_file`."
            }
            _ if self.kind() == ErrorKind::Transient => "The bridge keeps trying.",
            (Self::OtherConsumer, _) => {
                "Stop the other program that uses this token, or a bridge with another prefix."
            }
            (_, Some(StatusCode::UNAUTHORIZED)) => REPLACE_THE_TOKEN,
            (Self::NotRelay { .. }, _) => {
                "Check `relay.url` and `relay.api`, and any proxy or firewall on the way."
            }
            (_, Some(StatusCode::FORBIDDEN)) => "Check that the token is an Agent Token in use.",
            _ => "Check `relay.api`: `relay-bridge check` shows what Relay serves.",
        };
        Problem::new(self.to_string(), fix)
    }

    /// The failure to put in the result when this error ends a command.
    pub fn failure(&self) -> Failure {
        match self {
            Self::Refused(refusal) => {
                let message = format!("Relay answered {}: {}", refusal.status, refusal.message);
                Failure::new(&refusal.code, message)
            }
            _ if self.kind() == ErrorKind::Permanent => Failure::new("too_large", self.to_string()),
            _ => Failure::new("relay_error", self.to_string()),
        }
    }

    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Refused(refusal) => Some(refusal.status),
            Self::NotRelay { status, .. } => Some(*status),
            _ => None,
        }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Refused(refusal) => refusal.retry_after,
            Self::NotRelay { retry_after, .. } => *retry_after,
            _ => None,
        }
    }

    /// Whether the path is not part of the API: it gave a page, a file, a redirect or a bare 404.
    pub fn is_outside_the_api(&self) -> bool {
        matches!(self, Self::NotRelay { status, .. } if matches!(status.as_u16(), ..400 | 404 | 405))
    }

    /// Whether the message itself may be the cause. Such errors are usually the fault of Relay or a
    /// firewall, but one message can also get them on every attempt.
    pub fn may_be_caused_by_message(&self) -> bool {
        let is_foreign = matches!(self, Self::NotRelay { .. });
        self.status().is_some_and(|status| status.is_server_error())
            || (is_foreign && self.kind() == ErrorKind::Configuration)
    }

    /// Whether Relay certainly did not perform the request. After any other error it may have.
    pub fn was_not_performed(&self) -> bool {
        let is_refusal = |status: StatusCode| status.is_client_error() || status.is_redirection();
        matches!(self, Self::Unreachable(_) | Self::Setup(_))
            || self.status().is_some_and(is_refusal)
    }

    /// Relay cannot be reached, or refuses the token. Either way it has performed nothing.
    pub fn stops_every_command(&self) -> bool {
        matches!(self, Self::Unreachable(_)) || self.status() == Some(StatusCode::UNAUTHORIZED)
    }

    pub fn awaits_upload(&self) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.code == ATTACHMENT_NOT_COMPLETE)
    }

    pub(super) fn is_not_found(&self) -> bool {
        self.status() == Some(StatusCode::NOT_FOUND)
    }

    pub(super) fn webhook_in_the_way() -> Self {
        Self::Setup(Problem::new(
            "this agent has a webhook, so Relay refuses the socket and the poll",
            "Give the bridge its secret in `webhook.secret`, \
             or remove it with `relay-bridge webhook delete`.",
        ))
    }
}

pub(super) fn http_date(value: &HeaderValue) -> Option<SystemTime> {
    httpdate::parse_http_date(value.to_str().ok()?).ok()
}

/// Reads `Retry-After`. A date in it is measured from the response's own `Date`, because the local
/// clock may be wrong.
fn retry_after_seconds(headers: &HeaderMap) -> Option<f64> {
    let value = headers.get(RETRY_AFTER)?;
    let Some(until) = http_date(value) else {
        return value.to_str().ok()?.trim().parse().ok();
    };
    let answered = headers.get(DATE).and_then(http_date);
    let wait = until.duration_since(answered.or_else(|| clock::now().try_into().ok())?);
    Some(wait.unwrap_or_default().as_secs_f64())
}

impl From<reqwest::Error> for RelayError {
    fn from(error: reqwest::Error) -> Self {
        let variant = match error.is_connect() {
            true => Self::Unreachable,
            false => Self::Connection,
        };
        // The URL stays out of logs, because a `request` command's query is the user's text.
        variant(describe(error.without_url()))
    }
}

#[cfg(test)]
mod tests {
    use super::ErrorKind::{Configuration, Permanent, Transient};
    use super::*;

    fn response(status: u16, retry_after: Option<&str>, body: &str) -> RelayError {
        let headers = retry_after.map(|value| (RETRY_AFTER, value.parse().unwrap()));
        let status = StatusCode::from_u16(status).unwrap();
        RelayError::from_response(status, &headers.into_iter().collect(), body.as_bytes())
    }

    #[test]
    fn each_answer_has_its_kind() {
        let relays = |code: &str| format!(r#"{{"error":{{"code":{code},"message":"m"}}}}"#);
        for (status, retry_after, body, kind) in [
            (429, Some("3"), relays("2008"), Transient),
            (503, None, "<html>".into(), Transient),
            (404, None, relays("2007"), Transient),
            (409, Some("1"), relays(r#""idempotency_conflict""#), Transient),
            (409, None, relays(r#""idempotency_conflict""#), Permanent),
            (404, None, relays("2001"), Permanent),
            (403, None, relays("2026"), Permanent),
            (413, None, "<html>".into(), Permanent),
            (401, None, relays("2004"), Configuration),
            (403, None, "error 1010".into(), Configuration),
            (404, None, "<html>".into(), Configuration),
            (302, None, relays("1"), Configuration),
        ] {
            assert_eq!(response(status, retry_after, &body).kind(), kind, "{status} {body}");
        }
    }

    #[test]
    fn retry_after_may_be_a_date_on_the_servers_clock() {
        let wait = |until: &'static str| {
            let headers = [(RETRY_AFTER, until), (DATE, "Sun, 06 Nov 1994 08:49:30 GMT")];
            let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
            let headers = HeaderMap::from_iter(headers);
            let error = RelayError::from_response(StatusCode::TOO_MANY_REQUESTS, &headers, b"");
            error.retry_after().map(|wait| wait.as_secs())
        };
        assert_eq!(wait("Sun, 06 Nov 1994 08:49:37 GMT"), Some(7));
        assert_eq!(wait("Sunday, 06-Nov-94 08:49:37 GMT"), Some(7));
        assert_eq!(wait("Sun Nov  6 08:49:37 1994"), Some(7));
        assert_eq!(wait("Sun, 06 Nov 1994 08:00:00 GMT"), Some(0));

        let undated = response(429, Some("Fri, 31 Dec 9999 23:59:59 GMT"), "");
        assert_eq!(undated.retry_after(), Some(Duration::from_secs(3600)));
    }

    #[test]
    fn an_absurd_retry_after_is_capped_or_ignored() {
        let wait = |value| response(429, Some(value), "").retry_after();
        assert_eq!(wait("1e300"), Some(Duration::from_secs(3600)));
        assert_eq!((wait("-1"), wait("soon")), (None, None));
    }
}
