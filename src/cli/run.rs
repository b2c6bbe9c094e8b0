//! `run`: the bridge.

use super::service;
use super::signals::stop_on_signal;
use super::{CliError, CliResult, ConfigFlags};
use crate::telemetry::traces;

pub const EXAMPLES: &str = "\
Examples:
  RELAY_AGENT_TOKEN=... relay-bridge run --broker nats://localhost:4222
  relay-bridge run --config bridge.toml";

pub async fn run(flags: &ConfigFlags) -> CliResult {
    let config = flags.load()?.config()?;
    traces::init().map_err(|problem| CliError::Usage(problem.to_string()))?;
    Ok(service::start(config, stop_on_signal()?)?.run().await?)
}
