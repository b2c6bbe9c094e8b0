//! What is particular to NATS: how it looks to other clients, its failures, and its security.

mod duplicate_window;
mod existing_streams;
mod faults;
mod layout;
mod permissions;
mod security;

use async_nats::jetstream::{self, Context};

use crate::contract::testbed::ContractTestbed;

/// An ordinary client, as a user's bot would be.
async fn client(bed: &ContractTestbed) -> Context {
    jetstream::new(async_nats::connect(&bed.config.servers).await.unwrap())
}

fn stream_name(bed: &ContractTestbed, suffix: &str) -> String {
    let prefix = bed.config.prefix.to_uppercase().replace('-', "_");
    format!("{prefix}_{suffix}")
}
