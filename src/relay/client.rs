//! HTTP to Relay's origin, and to no other.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, DATE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use jiff::Timestamp;
use reqwest::{RequestBuilder, Response};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use url::Url;
use url::form_urlencoded::Serializer;

use super::error::http_date;
use super::pool::{Pool, TIMEOUT};
use super::{AnswerRoom, RelayError};
use crate::config::{RelayConfig, Secret};
use crate::json;
use crate::problem::Problem;

/// A full page of the largest messages that Relay takes.
pub const MAX_ANSWER_BYTES: usize = 64 * 1024 * 1024;
/// The longest that a call may take with its wait for room to read the answer.
const TIMEOUT_WITH_WAIT: Duration = Duration::from_secs(10 * 60);

#[derive(Clone)]
pub struct Relay(Arc<Pool>);

impl Relay {
    pub fn new(config: &RelayConfig) -> Result<Self, Problem> {
        Pool::new(config).map(Arc::new).map(Self)
    }

    /// Speaks with the token's present value. A replacement may stand for another agent.
    pub(super) fn client(&self, token: &Secret) -> Result<Client, RelayError> {
        let bearer = format!("Bearer {}", token.current().expose_secret());
        let mut authorization = HeaderValue::try_from(bearer).map_err(|_| {
            let cause = "the Agent Token holds a character that no token has";
            RelayError::Setup(Problem::new(cause, "Copy it again."))
        })?;
        authorization.set_sensitive(true);
        Ok(Client {
            relay: self.clone(),
            authorization,
        })
    }
}

/// One request, ready to be made any number of times. It cannot name a host.
#[derive(Clone, Debug)]
pub struct Call {
    pub(super) method: Method,
    pub(super) path: Vec<String>,
    pub(super) query: Option<String>,
    pub(super) idempotency_key: Option<String>,
    pub(super) body: Option<Bytes>,
    /// How long Relay may hold the request on purpose.
    pub(super) hold: Duration,
    /// Whether making it twice does no more than making it once.
    pub(super) repeatable: bool,
}

impl Call {
    pub(super) fn new(method: Method, path: &[&str]) -> Self {
        Self {
            method,
            path: path.iter().map(|&segment| segment.to_owned()).collect(),
            query: None,
            idempotency_key: None,
            body: None,
            hold: Duration::ZERO,
            repeatable: true,
        }
    }

    pub(super) fn get(path: &[&str]) -> Self {
        Self::new(Method::GET, path)
    }

    pub(super) fn post(path: &[&str], body: &impl Serialize) -> Self {
        Self::new(Method::POST, path).json(body)
    }

    pub(super) fn json(mut self, body: &impl Serialize) -> Self {
        self.body = Some(json::to_bytes(body));
        self
    }

    /// Adds a query parameter, unless `value` is `None`.
    pub(super) fn query<'a>(mut self, name: &str, value: impl Into<Option<&'a str>>) -> Self {
        if let Some(value) = value.into() {
            Serializer::for_suffix(self.query.get_or_insert_default(), 0).append_pair(name, value);
        }
        self
    }

    pub(super) fn keyed(mut self, idempotency_key: String) -> Self {
        self.idempotency_key = Some(idempotency_key);
        self
    }

    pub fn method(&self) -> &Method {
        &self.method
    }

    pub fn is_repeatable(&self) -> bool {
        self.repeatable
    }
}

/// Relay as one token sees it.
#[derive(Clone)]
pub struct Client {
    relay: Relay,
    authorization: HeaderValue,
}

impl Client {
    fn url(&self, call: &Call) -> Url {
        let mut url = self.relay.0.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.clear().extend(&call.path);
        }
        url.set_query(call.query.as_deref());
        url
    }

    fn request(&self, http: &reqwest::Client, call: &Call) -> RequestBuilder {
        let mut request = http
            .request(call.method.clone(), self.url(call))
            .header(AUTHORIZATION, self.authorization.clone());
        if let Some(key) = &call.idempotency_key {
            request = request.header("idempotency-key", key);
        }
        if let Some(body) = &call.body {
            let json = HeaderValue::from_static("application/json");
            request = request.header(CONTENT_TYPE, json).body(body.clone());
        }
        match call.hold {
            Duration::ZERO => request,
            hold => request.timeout(TIMEOUT + hold),
        }
    }

    /// The start of a request that will leave HTTP.
    pub fn upgrading(&self, call: &Call) -> RequestBuilder {
        self.request(&self.relay.0.http1, call)
    }

    pub async fn call(&self, call: &Call) -> Result<Answer, RelayError> {
        let http = self.relay.0.lend().map_err(RelayError::Setup)?;
        let response = self.request(&http, call).send().await?;
        self.relay.0.note_answer_in(response.version());
        Box::pin(Answer::read(response)).await
    }

    /// Keeps a large answer off the connections that thousands of polls are held on: over HTTP/1.1,
    /// each keeps a buffer as large as its largest answer.
    pub async fn call_for_much(&self, call: &Call) -> Result<Answer, RelayError> {
        Answer::read(self.request(&self.relay.0.http1, call).send().await?).await
    }

    /// Reads the answer only when `room` allows. That takes a connection of its own: over HTTP/2,
    /// answers that wait would use up the flow-control window that sends share.
    pub async fn call_in(&self, call: &Call, room: &mut AnswerRoom) -> Result<Answer, RelayError> {
        let mut request = self.request(&self.relay.0.http1, call);
        if !room.keeps_connection {
            request = request.header(CONNECTION, "close");
        }
        let mut response = in_time(request.timeout(TIMEOUT_WITH_WAIT).send()).await?;
        let body = room.read(&mut response).await?;
        Answer::new(response.status(), response.headers(), body)
    }
}

/// Gives one step of a call the time that a whole call has otherwise.
pub(super) async fn in_time<T>(
    step: impl Future<Output = reqwest::Result<T>>,
) -> Result<T, RelayError> {
    let silent = |_| RelayError::Connection(format!("no answer in {TIMEOUT:?}"));
    Ok(tokio::time::timeout(TIMEOUT, step)
        .await
        .map_err(silent)??)
}

/// A successful response.
pub struct Answer {
    status: StatusCode,
    date: Option<HeaderValue>,
    pub body: Bytes,
}

impl Answer {
    pub async fn read(response: Response) -> Result<Self, RelayError> {
        let (head, body) = http::Response::from(response).into_parts();
        let body = match Limited::new(body, MAX_ANSWER_BYTES).collect().await {
            Ok(body) => body.to_bytes(),
            Err(error) if error.is::<LengthLimitError>() => {
                return Err(RelayError::TooLarge(MAX_ANSWER_BYTES));
            }
            Err(error) => return Err(RelayError::Connection(error.to_string())),
        };
        Self::new(head.status, &head.headers, body)
    }

    fn new(status: StatusCode, headers: &HeaderMap, body: Bytes) -> Result<Self, RelayError> {
        if !status.is_success() {
            return Err(RelayError::from_answer(status, headers, &body));
        }
        let date = headers.get(DATE).cloned();
        Ok(Self { status, date, body })
    }

    /// The time on Relay's clock when it answered, rounded down to a second.
    pub fn date(&self) -> Option<Timestamp> {
        http_date(self.date.as_ref()?)?.try_into().ok()
    }

    /// A success that is not the JSON expected, such as a proxy's login page, is no success.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, RelayError> {
        serde_json::from_slice(&self.body).map_err(|_| not_json(self.status))
    }

    /// The whole body as JSON, without a copy.
    pub fn into_json(self) -> Result<Box<RawValue>, RelayError> {
        let text = String::from_utf8(self.body.into()).ok();
        let json = text.and_then(|text| RawValue::from_string(text).ok());
        json.ok_or_else(|| not_json(self.status))
    }
}

fn not_json(status: StatusCode) -> RelayError {
    RelayError::Foreign {
        status,
        retry_after: None,
    }
}
