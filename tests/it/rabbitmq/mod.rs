//! What the RabbitMQ adapter promises beyond the contract.

mod client;
mod faults;
mod holding;
mod routing;
mod security;
