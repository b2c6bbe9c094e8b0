//! Receives events by webhook.

mod handler;
mod listener;
mod signature;

pub use self::handler::{Endpoint, MAX_BODY_BYTES, Webhooks};
pub use self::listener::{MAX_CONNECTIONS, MAX_HEADER_BYTES, serve};
