//! The embedded broker: every destination in one SQLite file, shared by the processes of one host.

mod connection;
mod database;
mod file;
mod lease;
mod notifier;
mod prepared;
mod queries;
mod writer;

pub(super) use self::connection::{connect, requirements};
