//! NATS JetStream, 2.10 and later. `docs/nats.md` describes the streams and headers.

mod adapter;
mod api;
mod blobs;
mod bucket;
mod client;
mod consumer;
mod dead_letters;
mod duplicate_window_upgrade;
mod error;
mod inspect;
mod log;
mod permissions;
mod provision;
mod requirements;
mod stream_spec;
mod subscription;
mod unreadable_headers;
mod wire;
mod write_queue;

pub use self::adapter::connect;
pub use self::requirements::requirements;
