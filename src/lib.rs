//! A bridge between Relay and a message broker. `docs/architecture.md` is the map.

pub mod admin;
pub mod broker;
pub mod cli;
pub mod config;
pub mod problem;
pub mod sim;
