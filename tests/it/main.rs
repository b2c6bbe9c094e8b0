//! The one test binary.

mod admin;
mod company;
mod bots;
mod config;
mod contract;
mod deploy;
mod journey;
mod inbound;
mod leadership;
mod kafka;
mod nats;
mod outbound;
mod rabbitmq;
mod sim;
mod sqlite;
pub mod support;
mod tools;
