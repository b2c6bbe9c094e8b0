//! Tests of what is particular to Kafka. The contract suite covers the rest.

mod backlog;
pub mod client;
mod failures;
mod fence;
mod offsets;
mod records;
pub mod secured_server;
mod security;
mod topics;
