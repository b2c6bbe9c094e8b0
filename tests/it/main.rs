//! The one test binary.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod admin;
mod bots;
mod cli;
mod config;
mod contract;
mod deploy;
mod docs;
mod end_to_end;
mod faults;
mod inbound;
mod kafka;
mod leadership;
mod nats;
mod operations;
mod outbound;
mod rabbitmq;
mod sim;
mod simulation;
mod sqlite;
pub mod support;
mod upgrade;
