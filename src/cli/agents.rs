//! The agents that a command speaks to Relay for.

use super::{ConfigFlags, Failure};
use crate::admin::logging::OneLine;
use crate::config::{AgentConfig, Settings};
use crate::relay::{Agent, Relay, RelayError};
use crate::state::origin_of;

/// More names than this do not fit a line.
const MOST_NAMED: usize = 6;

pub struct Agents {
    relay: Relay,
    pub origin: String,
    pub configs: Vec<AgentConfig>,
}

impl Agents {
    /// The agent called `name`, or all of them.
    pub fn load(flags: &ConfigFlags, name: Option<&str>) -> Result<(Self, Settings), Failure> {
        // The file for a secret is missing or empty until a registration has printed it.
        let settings = flags.load()?.without_webhook_secrets();
        let (relay, mut configs) = settings.relay()?;
        if let Some(name) = name {
            let known = some_of(configs.iter().map(|config| &config.name));
            configs.retain(|config| config.name.eq_ignore_ascii_case(name.trim()));
            if configs.is_empty() {
                let name = OneLine(name);
                let message = format!("no agent is called {name}; the configuration has {known}");
                return Err(Failure::Usage(message));
            }
        }
        let agents = Self {
            relay: Relay::new(&relay)?,
            origin: origin_of(&relay.url),
            configs,
        };
        Ok((agents, settings))
    }

    /// For a command that changes something, and so never guesses.
    pub fn only(&self) -> Result<&AgentConfig, Failure> {
        match self.configs.as_slice() {
            [config] => Ok(config),
            all => {
                let names = some_of(all.iter().map(|config| &config.name));
                Err(Failure::Usage(format!("pass --agent, with one of {names}")))
            }
        }
    }

    pub async fn identify(&self, config: &AgentConfig) -> Result<Agent, RelayError> {
        Agent::identify(&self.relay, config).await
    }
}

/// `a, b, c and 37 more`.
pub fn some_of(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let named = names.by_ref().take(MOST_NAMED);
    let named: Vec<_> = named.map(|name| name.as_ref().to_owned()).collect();
    match names.count() {
        0 => named.join(", "),
        rest => format!("{} and {rest} more", named.join(", ")),
    }
}

/// `1 chat`, `2 chats`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
