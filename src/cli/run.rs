//! `run`: the bridge.

use super::signals::stop_on_signal;
use super::{ConfigFlags, Failure, Outcome};
use crate::admin::traces;
use crate::bridge::Bridge;

pub const EXAMPLES: &str = "\
Examples:
  RELAY_AGENT_TOKEN=... relay-bridge run --broker nats://localhost:4222
  relay-bridge run --config bridge.toml";

pub async fn run(flags: &ConfigFlags) -> Outcome {
    let config = flags.load()?.config()?;
    traces::init().map_err(|problem| Failure::Usage(problem.to_string()))?;
    Ok(Bridge::start(config, stop_on_signal()?)?.run().await?)
}
