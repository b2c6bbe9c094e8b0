//! Every way that Relay can fail, and the one place that says what each means.

use std::time::{Duration, SystemTime};

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use crate::command::Failure;
use crate::dead_letter::brief;
use crate::problem::{Problem, describe};

#[derive(Clone, Debug, thiserror::Error)]
pub enum RelayError {
    #[error("the connection to Relay failed: {0}")]
    Connection(String),
    /// No connection was made, so Relay has not seen the request.
    #[error("the connection to Relay failed: {0}")]
    Unreachable(String),
    #[error("Relay answered {} ({})", .0.status, .0.code)]
    Refused(Box<Refusal>),
    /// From something in front of Relay, or in its place.
    #[error("the answer ({status}) is not Relay's")]
    Foreign {
        status: StatusCode,
        retry_after: Option<Duration>,
    },
    #[error("Relay's answer is larger than {0} bytes")]
    TooLarge(usize),
    #[error("Relay broke its protocol: {0}")]
    Protocol(String),
    #[error("another consumer is polling this agent's events")]
    Rival,
    #[error(transparent)]
    Setup(Problem),
}

/// An error in Relay's own words.
#[derive(Clone, Debug)]
pub struct Refusal {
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
    Passing,
    /// This request will never succeed, but others may.
    ThisMessage,
    /// Nothing will succeed until someone acts.
    ThisSetup,
}

pub const REPLACE_THE_TOKEN: &str =
    "The Agent Token is wrong or revoked: give the bridge a valid one.";
const ATTACHMENT_NOT_COMPLETE: &str = "2007";
const LONGEST_RETRY_AFTER: f64 = 3600.0;

impl RelayError {
    pub(super) fn from_answer(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct Body {
            error: Described,
        }
        #[derive(Deserialize)]
        struct Described {
            code: Value,
            #[serde(default)]
            message: String,
            #[serde(default)]
            details: Value,
            retry_after: Option<f64>,
        }

        let wait =
            |seconds: f64| Duration::try_from_secs_f64(seconds.min(LONGEST_RETRY_AFTER)).ok();
        let retry_after = retry_after_seconds(headers).and_then(wait);
        match serde_json::from_slice(body) {
            Ok(Body { error }) if !status.is_redirection() => Self::Refused(Box::new(Refusal {
                status,
                code: brief(
                    &error
                        .code
                        .as_str()
                        .map_or(error.code.to_string(), Into::into),
                ),
                message: brief(&error.message),
                details: error.details,
                retry_after: retry_after.or_else(|| wait(error.retry_after?)),
            })),
            _ => Self::Foreign {
                status,
                retry_after,
            },
        }
    }

    pub fn kind(&self) -> ErrorKind {
        use ErrorKind::{Passing, ThisMessage, ThisSetup};
        match (self, self.status().map(|status| status.as_u16())) {
            (Self::Connection(_) | Self::Unreachable(_) | Self::Protocol(_), _)
            | (_, Some(408 | 429 | 500..)) => Passing,
            (Self::TooLarge(_), _) | (_, Some(413 | 414)) => ThisMessage,
            (Self::Rival | Self::Setup(_) | Self::Foreign { .. }, _) | (_, Some(401)) => ThisSetup,
            // The first attempt with this key is still running.
            (Self::Refused(refusal), Some(409)) if refusal.retry_after.is_some() => Passing,
            (Self::Refused(_), _) if self.awaits_upload() => Passing,
            (Self::Refused(_), _) => ThisMessage,
        }
    }

    /// For the operator, when the failure stops an agent.
    pub fn problem(&self) -> Problem {
        let fix = match (self, self.status()) {
            (Self::Setup(problem), _) => return problem.clone(),
            (Self::Connection(_) | Self::Unreachable(_), _) => {
                "If it lasts, check `relay.url`, `HTTPS_PROXY` and `relay.ca_file`."
            }
            _ if self.kind() == ErrorKind::Passing => "The bridge keeps trying.",
            (Self::Rival, _) => {
                "Stop the other program that uses this token, or a bridge with another prefix."
            }
            (_, Some(StatusCode::UNAUTHORIZED)) => REPLACE_THE_TOKEN,
            (Self::Foreign { .. }, _) => {
                "Check `relay.url` and `relay.api`, and any proxy or firewall on the way."
            }
            (_, Some(StatusCode::FORBIDDEN)) => "Check that the token is an Agent Token in use.",
            _ => "Check `relay.api`: `relay-bridge check` shows what Relay serves.",
        };
        Problem::new(self.to_string(), fix)
    }

    /// For a command's author, when the failure ends the command.
    pub fn failure(&self) -> Failure {
        match self {
            Self::Refused(refusal) => {
                let message = format!("Relay answered {}: {}", refusal.status, refusal.message);
                Failure::new(&refusal.code, message)
            }
            _ if self.kind() == ErrorKind::ThisMessage => {
                Failure::new("too_large", self.to_string())
            }
            _ => Failure::new("relay_error", self.to_string()),
        }
    }

    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Refused(refusal) => Some(refusal.status),
            Self::Foreign { status, .. } => Some(*status),
            _ => None,
        }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Refused(refusal) => refusal.retry_after,
            Self::Foreign { retry_after, .. } => *retry_after,
            _ => None,
        }
    }

    /// What a path gets that the API does not serve: a page, a file, a redirect or a bare 404.
    pub fn is_outside_the_api(&self) -> bool {
        matches!(self, Self::Foreign { status, .. } if matches!(status.as_u16(), ..400 | 404 | 405))
    }

    /// Usually the fault of Relay or of a firewall, but one message can also draw it for ever.
    pub fn may_be_this_message(&self) -> bool {
        let is_foreign = matches!(self, Self::Foreign { .. });
        self.status().is_some_and(|status| status.is_server_error())
            || (is_foreign && self.kind() == ErrorKind::ThisSetup)
    }

    /// Any other failure may have come after Relay performed the request.
    pub fn proves_nothing_done(&self) -> bool {
        let is_refusal = |status: StatusCode| status.is_client_error() || status.is_redirection();
        matches!(self, Self::Unreachable(_) | Self::Setup(_))
            || self.status().is_some_and(is_refusal)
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

/// A date is measured from the answer's own `Date`, because the local clock may be wrong.
fn retry_after_seconds(headers: &HeaderMap) -> Option<f64> {
    let value = headers.get(RETRY_AFTER)?;
    let Some(until) = http_date(value) else {
        return value.to_str().ok()?.trim().parse().ok();
    };
    let answered = headers.get(DATE).and_then(http_date);
    let wait = until.duration_since(answered.unwrap_or_else(SystemTime::now));
    Some(wait.unwrap_or_default().as_secs_f64())
}

impl From<reqwest::Error> for RelayError {
    fn from(error: reqwest::Error) -> Self {
        let variant = match error.is_connect() {
            true => Self::Unreachable,
            false => Self::Connection,
        };
        // A `request` command's query is the user's text.
        variant(describe(error.without_url()))
    }
}

#[cfg(test)]
mod tests {
    use super::ErrorKind::{Passing, ThisMessage, ThisSetup};
    use super::*;

    fn answer(status: u16, retry_after: Option<&str>, body: &str) -> RelayError {
        let headers = retry_after.map(|value| (RETRY_AFTER, value.parse().unwrap()));
        let status = StatusCode::from_u16(status).unwrap();
        RelayError::from_answer(status, &headers.into_iter().collect(), body.as_bytes())
    }

    #[test]
    fn each_answer_has_its_kind() {
        let relays = |code: &str| format!(r#"{{"error":{{"code":{code},"message":"m"}}}}"#);
        for (status, retry_after, body, kind) in [
            (429, Some("3"), relays("2008"), Passing),
            (503, None, "<html>".into(), Passing),
            (404, None, relays("2007"), Passing),
            (409, Some("1"), relays(r#""idempotency_conflict""#), Passing),
            (409, None, relays(r#""idempotency_conflict""#), ThisMessage),
            (404, None, relays("2001"), ThisMessage),
            (403, None, relays("2026"), ThisMessage),
            (413, None, "<html>".into(), ThisMessage),
            (401, None, relays("2004"), ThisSetup),
            (403, None, "error 1010".into(), ThisSetup),
            (404, None, "<html>".into(), ThisSetup),
            (302, None, relays("1"), ThisSetup),
        ] {
            assert_eq!(
                answer(status, retry_after, &body).kind(),
                kind,
                "{status} {body}"
            );
        }
    }

    #[test]
    fn retry_after_may_be_a_date_on_the_servers_clock() {
        let wait = |until: &'static str| {
            let headers = [
                (RETRY_AFTER, until),
                (DATE, "Sun, 06 Nov 1994 08:49:30 GMT"),
            ];
            let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
            let headers = HeaderMap::from_iter(headers);
            let error = RelayError::from_answer(StatusCode::TOO_MANY_REQUESTS, &headers, b"");
            error.retry_after().map(|wait| wait.as_secs())
        };
        assert_eq!(wait("Sun, 06 Nov 1994 08:49:37 GMT"), Some(7));
        assert_eq!(wait("Sunday, 06-Nov-94 08:49:37 GMT"), Some(7));
        assert_eq!(wait("Sun Nov  6 08:49:37 1994"), Some(7));
        assert_eq!(wait("Sun, 06 Nov 1994 08:00:00 GMT"), Some(0));

        let undated = answer(429, Some("Fri, 31 Dec 9999 23:59:59 GMT"), "");
        assert_eq!(undated.retry_after(), Some(Duration::from_secs(3600)));
    }

    #[test]
    fn an_absurd_retry_after_is_capped_or_ignored() {
        let wait = |value| answer(429, Some(value), "").retry_after();
        assert_eq!(wait("1e300"), Some(Duration::from_secs(3600)));
        assert_eq!((wait("-1"), wait("soon")), (None, None));
    }
}
