//! The configuration and the command line around it.

mod broker_urls;
mod command_line;
pub mod generated;
mod mistakes;
mod rotation;
mod sources;

use std::process::{Command, Output};

use relay_bridge::internals::config::{Config, ConfigError, Flag, Secret, Settings};
use secrecy::ExposeSecret;

const WHSEC: &str = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";
const TOKEN: (&str, &str) = ("RELAY_AGENT_TOKEN", "token-1");
const BROKER: (&str, &str) = ("RELAY_BRIDGE_BROKER__URL", "kafka://localhost");

/// Loads a file and variables; of two variables with one name, the first counts.
fn settings(
    toml: &str,
    variables: &[(&str, &str)],
    flags: &[Flag],
) -> Result<Settings, ConfigError> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("bridge.toml");
    std::fs::write(&file, toml).unwrap();
    let variables = variables.iter().rev().map(|(name, value)| (name.into(), value.into()));
    Settings::read(Some(&file), variables.collect::<std::collections::BTreeMap<_, _>>(), flags)
}

fn load(toml: &str, variables: &[(&str, &str)]) -> Result<Config, ConfigError> {
    settings(toml, variables, &[])?.config()
}

pub fn exposed(secret: &Secret) -> String {
    secret.current().expose_secret().to_owned()
}

/// The binary, with an empty environment.
pub fn bridge(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_relay-bridge"));
    command.env_clear().args(arguments.split_whitespace());
    command
}

/// The exit status, stdout and stderr.
pub fn finish(command: &mut Command) -> (i32, String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (status.code().unwrap(), text(stdout), text(stderr))
}
