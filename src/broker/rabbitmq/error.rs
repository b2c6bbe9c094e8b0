//! Turns lapin's errors and the server's close reasons into a [`BrokerError`].

use std::io;

use lapin::ErrorKind;

use crate::broker::{BrokerError, Result};

const ACCESS_REFUSED: u16 = 403;
const NOT_FOUND: u16 = 404;
pub const RESOURCE_LOCKED: u16 = 405;
pub const PRECONDITION_FAILED: u16 = 406;
const NOT_ALLOWED: u16 = 530;

pub const CREATE_MISSING: &str =
    "Create it as `relay-bridge check --requirements` prints, or set `broker.create = true`.";

/// The code and text with which the server closed a channel or connection.
pub fn close_reason(error: &lapin::Error) -> Option<(u16, &str)> {
    match error.kind() {
        ErrorKind::ProtocolError(close) => Some((close.get_id(), close.get_message().as_str())),
        _ => None,
    }
}

pub fn has_code(error: &lapin::Error, code: u16) -> bool {
    close_reason(error).is_some_and(|(found, _)| found == code)
}

/// Turns the server's "not found" into `None`.
pub fn if_found<T>(outcome: lapin::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if has_code(&error, NOT_FOUND) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

/// The limit that the server names when it closes a channel over a message's size.
pub fn named_size_limit(error: &lapin::Error) -> Option<usize> {
    let (_, limit) = close_reason(error)?.1.rsplit_once(" max size ")?;
    limit.parse().ok()
}

impl From<lapin::Error> for BrokerError {
    fn from(error: lapin::Error) -> Self {
        match error.kind() {
            ErrorKind::ProtocolError(close) => closed(close.get_id(), close.get_message().as_str()),
            ErrorKind::IOError(error) => io_failed(error),
            // The library's own text would quote the bytes.
            ErrorKind::ParsingError(_) | ErrorKind::InvalidProtocolVersion(_) => Self::setup(
                "The server sent something that is not AMQP 0-9-1",
                "Check the port in `broker.url`, and use `amqps://` for a TLS port.",
            ),
            _ => Self::unavailable(error),
        }
    }
}

/// AMQP uses each of these codes for several causes, which only the text tells apart.
fn closed(code: u16, text: &str) -> BrokerError {
    let fix = match code {
        ACCESS_REFUSED if text.contains("Login was refused") => {
            "Check `broker.username` and `broker.password`; in a URL, percent-encode them. \
             `guest` may connect from the server's own host only."
        }
        ACCESS_REFUSED => "Grant the permissions that `relay-bridge check --requirements` prints.",
        NOT_ALLOWED if text.contains("not found") => {
            "Create the virtual host, or correct the path of `broker.url` (`%2F` is the default)."
        }
        NOT_ALLOWED if text.contains("access to vhost") => {
            "Give the user permissions in this virtual host: see `relay-bridge check --requirements`."
        }
        PRECONDITION_FAILED if text.contains("queue limit") => {
            "Raise the limit on the number of queues, or delete some."
        }
        NOT_FOUND if text.contains("- no ") => CREATE_MISSING,
        _ => return BrokerError::unavailable(text),
    };
    BrokerError::setup(format!("RabbitMQ answered: {text}"), fix)
}

pub fn io_failed(error: &io::Error) -> BrokerError {
    match error.kind() {
        // rustls reports every failure of its own as one of these.
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => BrokerError::setup(
            format!("TLS with RabbitMQ failed: {error}"),
            "Check that the port speaks TLS, that `broker.tls.ca_file` signed a server certificate \
             for this host name, and that the server accepts `broker.tls.cert_file` and `key_file`.",
        ),
        _ => BrokerError::unavailable(error),
    }
}
