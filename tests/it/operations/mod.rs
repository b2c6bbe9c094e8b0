//! The running bridge as an operator meets it: proxies, secrets, many agents, logs and limits.

mod egress;
mod event_filters;
mod observability;
mod secret_rotation;
mod secured_kafka;
mod several_agents;
mod webhook_limits;

use crate::support::command::{CommandOutput, run};
use crate::support::{Bridge, BridgeSetup};

/// Runs `relay-bridge status` against `bridge`.
async fn status_of(setup: &BridgeSetup, bridge: &Bridge) -> CommandOutput {
    let arguments = format!("status --url 127.0.0.1:{}", bridge.admin_port);
    run(setup, &arguments).await
}
