//! Relay's errors, and their bodies in each API version.

use std::fmt::Display;

use axum::response::Response;
use serde_json::{Value, json};

use super::response::{reply, with_retry_after};
use crate::sim::ids;
use crate::sim::options::Generation;

pub type HandlerResult = Result<Response, ApiError>;

/// A kind of error, with its status and code on `current` and on the API versions before.
#[derive(Clone, Copy, Debug)]
pub struct ErrorCode {
    current: (u16, u32),
    earlier: (u16, &'static str),
}

pub const INVALID: ErrorCode =
    ErrorCode { current: (400, 1005), earlier: (422, "invalid_request") };
pub const UNAUTHORIZED: ErrorCode = ErrorCode::new(401, 2004, "unauthorized");
pub const FORBIDDEN: ErrorCode = ErrorCode::new(403, 2003, "forbidden");
pub const NOT_FOUND: ErrorCode = ErrorCode::new(404, 2001, "not_found");
pub const ATTACHMENT_PENDING: ErrorCode = ErrorCode::new(404, 2007, "not_found");
pub const CONFLICT: ErrorCode = ErrorCode::new(409, 1005, "conflict");
pub const NOT_A_GROUP: ErrorCode = ErrorCode::new(409, 2023, "conflict");
pub const KEY_REUSED: ErrorCode = ErrorCode::new(409, 1005, "idempotency_conflict");
pub const LIMIT_EXCEEDED: ErrorCode = ErrorCode::new(409, 1005, "limit_exceeded");
pub const EVICTED: ErrorCode = ErrorCode::new(409, 1005, "terminated_by_other_consumer");
pub const CURSOR_EXPIRED: ErrorCode = ErrorCode::new(410, 1005, "cursor_expired");
pub const TOO_LARGE: ErrorCode = ErrorCode::new(413, 1005, "payload_too_large");
pub const RATE_LIMITED: ErrorCode = ErrorCode::new(429, 2008, "rate_limited");

impl ErrorCode {
    const fn new(status: u16, code: u32, name: &'static str) -> Self {
        Self { current: (status, code), earlier: (status, name) }
    }

    /// The likeliest error behind a status.
    pub fn of(status: u16, generation: Generation) -> Self {
        match status {
            401 => UNAUTHORIZED,
            403 => FORBIDDEN,
            404 => NOT_FOUND,
            408 => Self::new(status, 3006, "request_timeout"),
            409 if generation == Generation::After => KEY_REUSED,
            409 => CONFLICT,
            410 => CURSOR_EXPIRED,
            413 => TOO_LARGE,
            429 => RATE_LIMITED,
            503 if generation == Generation::After => {
                Self::new(status, 3006, "temporarily_unavailable")
            }
            503 => Self::new(status, 3006, "server_configuration_error"),
            500.. => Self::new(status, 3006, "internal_error"),
            _ => Self::new(status, 1005, "invalid_request"),
        }
    }

    pub fn because(self, message: impl Into<String>) -> ApiError {
        ApiError { kind: self, message: message.into(), details: None, retry_after: None }
    }
}

#[derive(Debug)]
pub struct ApiError {
    kind: ErrorCode,
    message: String,
    details: Option<Box<Value>>,
    retry_after: Option<u64>,
}

pub fn bad_token() -> ApiError {
    UNAUTHORIZED.because("The Agent Token is missing or not valid.")
}

pub fn key_reused() -> ApiError {
    KEY_REUSED.because("That idempotency key was used for a different request.")
}

/// Answers with a body that displays as JSON.
pub fn respond(status: u16, json: impl Display) -> HandlerResult {
    Ok(reply(status, json.to_string()))
}

/// Refuses a request as invalid if it lacks a value that the rule requires.
pub fn required<T>(value: Option<T>, rule: &str) -> Result<T, ApiError> {
    value.ok_or_else(|| INVALID.because(rule))
}

/// Refuses a request as invalid unless it keeps the rule.
pub fn require(kept: bool, rule: &str) -> Result<(), ApiError> {
    required(kept.then_some(()), rule)
}

impl ApiError {
    pub fn details(self, details: Value) -> Self {
        let details = Some(Box::new(details));
        Self { details, ..self }
    }

    pub fn retry_after(self, retry_after: Option<u64>) -> Self {
        Self { retry_after, ..self }
    }

    pub fn render(self, generation: Generation) -> Response {
        let (message, retry_after) = (self.message, self.retry_after);
        let (status, body) = if generation == Generation::Current {
            let (status, code) = self.kind.current;
            let doc_url = format!("https://docs.relayapp.im/api-reference/errors#{code}");
            let mut error =
                json!({"status": status, "code": code, "message": message, "doc_url": doc_url});
            if let Some(seconds) = retry_after {
                error["retry_after"] = seconds.into();
            }
            (status, json!({"success": false, "trace_id": ids::trace_id(), "error": error}))
        } else {
            let (status, code) = self.kind.earlier;
            let mut error = json!({"code": code, "message": message});
            if let Some(details) = self.details {
                error["details"] = *details;
            }
            (status, json!({"error": error}))
        };
        with_retry_after(reply(status, body.to_string()), retry_after)
    }
}
