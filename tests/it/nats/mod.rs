//! What is particular to NATS: how it looks to other clients, its failures, and its security.

mod duplicate_window;
mod existing_streams;
mod faults;
mod layout;
mod permissions;
mod security;

use async_nats::jetstream::{self, Context};

use crate::contract::rig::Rig;

/// An ordinary client, as a user's bot would be.
async fn client(rig: &Rig) -> Context {
    jetstream::new(async_nats::connect(&rig.config.servers).await.unwrap())
}

fn stream_name(rig: &Rig, suffix: &str) -> String {
    let prefix = rig.config.prefix.to_uppercase().replace('-', "_");
    format!("{prefix}_{suffix}")
}
