//! The one test binary.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod admin;
mod bots;
mod config;
mod contract;
mod deploy;
mod docs;
mod faults;
mod inbound;
mod journey;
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
mod tools;
mod upgrade;
