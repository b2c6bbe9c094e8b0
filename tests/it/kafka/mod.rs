//! Tests of what is particular to Kafka. The contract suite covers the rest.

pub mod client;
mod failures;
mod fence;
mod offsets;
mod records;
pub mod secured;
mod security;
mod topics;
