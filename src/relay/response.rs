//! A successful response from Relay, read whole.

use bytes::Bytes;
use http::header::DATE;
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use jiff::Timestamp;
use reqwest::Response;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::call::TIMEOUT;
use super::error::{RelayError, http_date};

/// The size of a full page of the largest messages that Relay accepts.
pub const MAX_RESPONSE_BYTES: usize = 64 * 1024 * 1024;

pub struct RelayResponse {
    status: StatusCode,
    date: Option<HeaderValue>,
    pub body: Bytes,
}

impl RelayResponse {
    pub async fn read(response: Response) -> Result<Self, RelayError> {
        let (head, body) = http::Response::from(response).into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
        let body = body.map_err(|error| match error.is::<LengthLimitError>() {
            true => RelayError::TooLarge(MAX_RESPONSE_BYTES),
            false => RelayError::Connection(error.to_string()),
        })?;
        Self::new(head.status, &head.headers, body.to_bytes())
    }

    pub fn new(status: StatusCode, headers: &HeaderMap, body: Bytes) -> Result<Self, RelayError> {
        if !status.is_success() {
            return Err(RelayError::from_response(status, headers, &body));
        }
        let date = headers.get(DATE).cloned();
        Ok(Self { status, date, body })
    }

    /// The time on Relay's clock when it answered, rounded down to a second.
    pub fn date(&self) -> Option<Timestamp> {
        http_date(self.date.as_ref()?)?.try_into().ok()
    }

    /// Parses the body. Anything but the expected JSON, such as a proxy's login page, is an error.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, RelayError> {
        serde_json::from_slice(&self.body).map_err(|_| RelayError::unexpected(self.status))
    }

    /// The whole body as JSON, without a copy.
    pub fn into_json(self) -> Result<Box<RawValue>, RelayError> {
        let text = String::from_utf8(self.body.into()).ok();
        let json = text.and_then(|text| RawValue::from_string(text).ok());
        json.ok_or_else(|| RelayError::unexpected(self.status))
    }
}

/// Gives one step of a call the time that a whole call usually has.
pub async fn with_timeout<T>(
    step: impl Future<Output = Result<T, RelayError>>,
) -> Result<T, RelayError> {
    let timed_out = |_| RelayError::Connection(format!("no answer in {TIMEOUT:?}"));
    timeout(TIMEOUT, step).await.map_err(timed_out)?
}
