//! What is particular to Kafka. The contract suite covers the rest.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod client;
mod failures;
mod offsets;
mod records;
pub mod secured;
mod security;
mod topics;
