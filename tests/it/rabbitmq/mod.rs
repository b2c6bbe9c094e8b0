//! What the RabbitMQ adapter guarantees beyond the contract.

mod blobs;
pub mod client;
mod exchanges;
mod faults;
mod markers;
mod routing;
mod security;
mod unacked_messages;
