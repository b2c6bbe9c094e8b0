//! The embedded broker: every destination in one SQLite file, shared by the processes of one host.

mod adapter;
mod blobs;
mod database;
mod file;
mod lease;
mod notifier;
mod queries;
mod writer;

pub use self::adapter::{connect, requirements};
