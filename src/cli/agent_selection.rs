//! The agents that `backfill` and `webhook` act for, as `--agent` selects them.

use super::format::some_of;
use super::{CliError, ConfigFlags};
use crate::bridge::state::origin_of;
use crate::config::{AgentConfig, Settings};
use crate::relay::Relay;
use crate::telemetry::logging::OneLine;

pub struct Agents {
    pub relay: Relay,
    /// Relay's origin, in the form that a prefix stores.
    pub origin: String,
    pub configs: Vec<AgentConfig>,
}

impl Agents {
    /// The agent called `name`, or all of them.
    pub fn load(flags: &ConfigFlags, name: Option<&str>) -> Result<(Self, Settings), CliError> {
        // A secret's file may be missing or empty until `webhook register` has printed the secret.
        let settings = flags.load()?.without_webhook_secrets();
        let (relay, mut configs) = settings.relay()?;
        if let Some(name) = name {
            let known = some_of(configs.iter().map(|config| &config.name));
            configs.retain(|config| config.name.eq_ignore_ascii_case(name.trim()));
            if configs.is_empty() {
                let name = OneLine(name);
                let message = format!("no agent is called {name}; the configuration has {known}");
                return Err(CliError::Usage(message));
            }
        }
        let agents = Self { relay: Relay::new(&relay)?, origin: origin_of(&relay.url), configs };
        Ok((agents, settings))
    }

    /// The one selected agent. A command that changes something must not guess among several.
    pub fn only(&self) -> Result<&AgentConfig, CliError> {
        match self.configs.as_slice() {
            [config] => Ok(config),
            all => {
                let names = some_of(all.iter().map(|config| &config.name));
                Err(CliError::Usage(format!("pass --agent, with one of {names}")))
            }
        }
    }
}
