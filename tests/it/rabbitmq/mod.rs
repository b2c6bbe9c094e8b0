//! What the RabbitMQ adapter guarantees beyond the contract.

pub mod client;
mod exchanges;
mod faults;
mod routing;
mod security;
mod unacked_messages;

use relay_bridge::internals::broker::{self, Check};
use relay_bridge::internals::config::BrokerConfig;

async fn inspect(config: &BrokerConfig) -> Vec<Check> {
    let connection = broker::connect(config).await.unwrap();
    connection.inspect(&config.destinations.all()).await.unwrap()
}

async fn prepare(config: &BrokerConfig) -> broker::Prepared {
    let connection = broker::connect(config).await.unwrap();
    connection.prepare(&config.destinations.all()).await.unwrap()
}
