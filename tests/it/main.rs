//! The one test binary.

mod admin;
mod config;
mod contract;
mod deploy;
mod kafka;
mod nats;
mod journey;
mod sim;
mod sqlite;
pub mod support;
