//! Relay's error bodies.

use axum::response::Response;
use http::header::RETRY_AFTER;
use serde_json::{Value, json};

use super::reply;
use crate::sim::{Generation, ids};

/// A kind of error, with its status and code on `current` and on the generations before.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    current: (u16, u32),
    earlier: (u16, &'static str),
}

pub const INVALID: Kind = Kind {
    current: (400, 1005),
    earlier: (422, "invalid_request"),
};
pub const UNAUTHORIZED: Kind = Kind::new(401, 2004, "unauthorized");
pub const FORBIDDEN: Kind = Kind::new(403, 2003, "forbidden");
pub const NOT_FOUND: Kind = Kind::new(404, 2001, "not_found");
pub const ATTACHMENT_PENDING: Kind = Kind::new(404, 2007, "not_found");
pub const CONFLICT: Kind = Kind::new(409, 1005, "conflict");
pub const NOT_A_GROUP: Kind = Kind::new(409, 2023, "conflict");
pub const KEY_REUSED: Kind = Kind::new(409, 1005, "idempotency_conflict");
pub const LIMIT_EXCEEDED: Kind = Kind::new(409, 1005, "limit_exceeded");
pub const EVICTED: Kind = Kind::new(409, 1005, "terminated_by_other_consumer");
pub const CURSOR_EXPIRED: Kind = Kind::new(410, 1005, "cursor_expired");
pub const TOO_LARGE: Kind = Kind::new(413, 1005, "payload_too_large");
pub const RATE_LIMITED: Kind = Kind::new(429, 2008, "rate_limited");

impl Kind {
    const fn new(status: u16, code: u32, name: &'static str) -> Self {
        Self {
            current: (status, code),
            earlier: (status, name),
        }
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

    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal {
            kind: self,
            message: message.into(),
            details: None,
            retry_after: None,
        }
    }
}

#[derive(Debug)]
pub struct Refusal {
    kind: Kind,
    message: String,
    details: Option<Box<Value>>,
    retry_after: Option<u64>,
}

/// Refuses a request as invalid unless it keeps the rule.
pub fn require(kept: bool, rule: &str) -> Result<(), Refusal> {
    if kept {
        Ok(())
    } else {
        Err(INVALID.because(rule))
    }
}

impl Refusal {
    pub fn details(self, details: Value) -> Self {
        Self {
            details: Some(Box::new(details)),
            ..self
        }
    }

    pub fn retry_after(self, retry_after: Option<u64>) -> Self {
        Self {
            retry_after,
            ..self
        }
    }

    pub fn render(self, generation: Generation) -> Response {
        let Self {
            kind,
            message,
            details,
            retry_after,
        } = self;
        let (status, body) = if generation == Generation::Current {
            let (status, code) = kind.current;
            let doc_url = format!("https://docs.relayapp.im/api-reference/errors#{code}");
            let mut error =
                json!({"status": status, "code": code, "message": message, "doc_url": doc_url});
            if let Some(seconds) = retry_after {
                error["retry_after"] = seconds.into();
            }
            (
                status,
                json!({"success": false, "trace_id": ids::trace_id(), "error": error}),
            )
        } else {
            let (status, code) = kind.earlier;
            let mut error = json!({"code": code, "message": message});
            if let Some(details) = details {
                error["details"] = *details;
            }
            (status, json!({"error": error}))
        };
        with_retry_after(reply(status, body.to_string()), retry_after)
    }
}

pub fn with_retry_after(mut response: Response, seconds: Option<u64>) -> Response {
    response
        .headers_mut()
        .extend(seconds.map(|seconds| (RETRY_AFTER, seconds.into())));
    response
}
