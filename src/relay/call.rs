//! A request to Relay's API, before it has a host and a token.

use std::time::Duration;

use bytes::Bytes;
use http::Method;
use serde::Serialize;
use url::form_urlencoded::Serializer;

use crate::util::json;

/// How long a call may take, besides its `hold`.
pub const TIMEOUT: Duration = Duration::from_secs(15);
pub const USER_AGENT: &str = concat!("relay-bridge/", env!("CARGO_PKG_VERSION"));

/// One request, which can be made any number of times. It cannot name a host, so the token goes
/// only to Relay.
#[derive(Clone, Debug)]
pub struct Call {
    pub(super) method: Method,
    pub(super) path: Vec<String>,
    pub(super) query: Option<String>,
    pub(super) idempotency_key: Option<String>,
    pub(super) body: Option<Bytes>,
    /// How long Relay may keep a long poll open.
    pub(super) hold: Duration,
    /// Whether making the call twice has the same effect as making it once.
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
