//! What is particular to NATS: how it looks to other clients, its failures, and its security.

mod duplicate_window;
mod existing_streams;
mod faults;
mod layout;
mod permissions;
mod security;

use async_nats::jetstream::{self, Context};
use relay_bridge::internals::broker;
use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::internals::util::Problem;

use crate::contract::testbed::ContractTestbed;

/// An ordinary client, as a user's bot would be.
async fn client(bed: &ContractTestbed) -> Context {
    jetstream::new(async_nats::connect(&bed.config.servers).await.unwrap())
}

fn stream_name(bed: &ContractTestbed, suffix: &str) -> String {
    let prefix = bed.config.prefix.to_uppercase().replace('-', "_");
    format!("{prefix}_{suffix}")
}

/// The problems that `check` reports.
async fn failed_checks(config: &BrokerConfig) -> Vec<Problem> {
    let connection = broker::connect(config).await.unwrap();
    let checks = connection.inspect(&config.destinations.all()).await.unwrap();
    Vec::from_iter(checks.into_iter().filter_map(|check| check.outcome.err()))
}

async fn prepare(config: &BrokerConfig) -> broker::Prepared {
    let connection = broker::connect(config).await.unwrap();
    connection.prepare(&config.destinations.all()).await.unwrap()
}
