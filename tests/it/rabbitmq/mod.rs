//! What the RabbitMQ adapter promises beyond the contract.

pub mod client;
mod exchanges;
mod faults;
mod holding;
mod routing;
mod security;
