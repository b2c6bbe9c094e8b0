//! Turns the library's errors and events, and JetStream's rejections, into a [`BrokerError`].

use std::error::Error;
use std::io;

use async_nats::jetstream::{Error as Rejection, ErrorCode};
use async_nats::{ConnectError, ConnectErrorKind, Event, ServerError};

use super::wire::INBOX_PREFIX;
use crate::broker::BrokerError;

pub const GRANT_PERMISSIONS: &str =
    "Give the NATS user the permissions that `relay-bridge check --requirements` prints.";

/// JetStream's reply to a request, for callers that handle some rejections themselves.
pub type Reply<T> = Result<T, Rejection>;

pub fn connection_lost() -> BrokerError {
    BrokerError::unavailable("the connection to NATS was lost")
}

pub fn rejected(what: &str, rejection: &Rejection) -> BrokerError {
    let cause = format!("NATS rejected {what}: {rejection}");
    match rejection.kind() {
        ErrorCode::JETSTREAM_NOT_ENABLED | ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT => {
            jetstream_disabled()
        }
        ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM | ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM => {
            BrokerError::Refused(rejection.to_string())
        }
        ErrorCode::STREAM_STORE_FAILED
        | ErrorCode::ACCOUNT_RESOURCES_EXCEEDED
        | ErrorCode::STORAGE_RESOURCES_EXCEEDED
        | ErrorCode::INSUFFICIENT_RESOURCES => BrokerError::setup(
            cause,
            "Make room in the stream, or raise its limits or the account's.",
        ),
        ErrorCode::CLUSTER_NO_PEERS => BrokerError::Unavailable(cause),
        _ if rejection.code() == 400 => BrokerError::setup(
            cause,
            "Compare the streams and the account's limits with what \
             `relay-bridge check --requirements` prints.",
        ),
        _ => BrokerError::Unavailable(cause),
    }
}

pub fn jetstream_disabled() -> BrokerError {
    BrokerError::setup(
        "JetStream is turned off on this NATS server or account",
        "Start the server with `-js`, and give the account `jetstream: enabled`.",
    )
}

pub fn connect_failed(server: &str, error: &ConnectError) -> BrokerError {
    let cause = error.source();
    let from_tls = cause
        .and_then(|cause| cause.downcast_ref::<io::Error>()?.get_ref())
        .is_some_and(|cause| cause.is::<rustls::Error>());
    match error.kind() {
        ConnectErrorKind::AuthorizationViolation => BrokerError::setup(
            format!("NATS at {server} refused the credentials"),
            "Set or correct `broker.username` and `broker.password`, `nats.token`, `nats.nkey` \
             or `nats.credentials_file`.",
        ),
        ConnectErrorKind::Authentication => BrokerError::setup(
            "the NKey seed cannot sign",
            "Set `nats.nkey` to a user's seed, which starts with `SU`.",
        ),
        kind if from_tls || kind == ConnectErrorKind::Tls => BrokerError::setup(
            format!("TLS with NATS at {server} failed: {}", cause.unwrap_or(error)),
            "Use `tls://` if, and only if, the server has TLS. Set `broker.tls.ca_file` to the \
             authority of its certificate, and `broker.tls.cert_file` and `broker.tls.key_file` \
             if it asks for a client's.",
        ),
        _ => BrokerError::Unavailable(format!("{server}: {error}")),
    }
}

/// Why `event` ends the session, if it does.
pub fn fatal_cause(event: Event) -> Option<BrokerError> {
    let cause = match event {
        Event::Connected | Event::Draining | Event::ClientError(_) => return None,
        // The core protocol has no error codes.
        Event::ServerError(ServerError::Other(text)) if text.starts_with("Permissions") => {
            return permission_violation(&text);
        }
        Event::ServerError(error) => return Some(BrokerError::unavailable(error)),
        Event::Disconnected | Event::Closed => return Some(connection_lost()),
        Event::LameDuckMode => "the NATS server is shutting down",
        Event::SlowConsumer(_) => "the NATS client dropped a message",
    };
    Some(BrokerError::unavailable(cause))
}

fn permission_violation(text: &str) -> Option<BrokerError> {
    // A sender chooses where its copy of a result goes, and must not be able to end the session.
    if text.contains(&format!("Publish to \"{INBOX_PREFIX}")) {
        tracing::debug!("NATS does not permit a reply to a sender's inbox");
        return None;
    }
    Some(BrokerError::setup(format!("NATS reports a {text}"), GRANT_PERMISSIONS))
}
