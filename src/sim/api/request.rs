//! A request to the API, and the checks on its parameters and body.

use std::ops::RangeInclusive;

use bytes::Bytes;
use http::request::Parts;
use serde_json::Value;

use super::error::{ApiError, INVALID, NOT_FOUND, require};
use crate::sim::state::AgentState;
use crate::sim::state::chats::MessageLocation;

/// A request, read whole.
pub struct ApiRequest {
    pub head: Parts,
    pub body: Bytes,
    /// The id in the path, if there is one.
    pub id: String,
}

impl ApiRequest {
    pub fn header(&self, name: &str) -> Option<&str> {
        std::str::from_utf8(self.head.headers.get(name)?.as_bytes()).ok()
    }

    pub fn token(&self) -> Option<&str> {
        self.header("authorization")?.strip_prefix("Bearer ")
    }

    pub fn parameters(&self, name: &str) -> impl Iterator<Item = String> {
        let query = self.head.uri.query().unwrap_or_default();
        let pairs = url::form_urlencoded::parse(query.as_bytes());
        pairs.filter_map(move |(key, value)| (key == name).then(|| value.into_owned()))
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        self.parameters(name).next()
    }

    pub fn number(
        &self,
        name: &str,
        bounds: RangeInclusive<usize>,
    ) -> Result<Option<usize>, ApiError> {
        let (min, max) = (bounds.start(), bounds.end());
        let error = || INVALID.because(format!("{name} must be an integer from {min} to {max}."));
        let check = |text: String| {
            let number = text.parse().ok().filter(|number| bounds.contains(number));
            number.ok_or_else(error)
        };
        self.parameter(name).map(check).transpose()
    }

    /// The body, which must be a JSON object.
    pub fn json(&self) -> Result<Value, ApiError> {
        let content_type = self.header("content-type").unwrap_or_default();
        let is_json = content_type.starts_with("application/json");
        require(is_json, "Content-Type must be application/json.")?;
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        require(body.is_object(), "The body must be a JSON object.")?;
        Ok(body)
    }

    pub fn required_key(&self) -> Result<&str, ApiError> {
        let key = self.header("idempotency-key").unwrap_or_default();
        let rule = "Idempotency-Key is required, and has 8 to 255 characters.";
        require((8..=255).contains(&key.chars().count()), rule).map(|()| key)
    }
}

impl AgentState {
    pub fn find_chat(&self, id: &str) -> Result<usize, ApiError> {
        self.chats.with_id(id).ok_or_else(|| NOT_FOUND.because("No such conversation."))
    }

    pub fn find_message(&self, id: &str) -> Result<MessageLocation, ApiError> {
        self.chats.locate(id).ok_or_else(|| NOT_FOUND.because("No such message."))
    }
}
