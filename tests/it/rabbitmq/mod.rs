//! What the RabbitMQ adapter guarantees beyond the contract.

pub mod client;
mod exchanges;
mod faults;
mod routing;
mod security;
mod unacked_messages;
