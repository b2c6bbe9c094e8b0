//! `config show` and `config schema`.

use super::style::DIM;
use super::{CliResult, ConfigFlags, output};
use crate::config::{ShownSetting, json_schema};
use crate::telemetry::logging::OneLine;

pub const EXAMPLES: &str = "\
Examples:
  relay-bridge config show --config bridge.toml
  relay-bridge config schema > config.schema.json";

#[derive(clap::Subcommand)]
pub enum ConfigCommand {
    /// Print every value and where it came from, with secrets hidden; then any mistakes
    Show {
        /// Print a JSON array of {key, value, origin}
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        flags: Box<ConfigFlags>,
    },
    /// Print the JSON Schema of the configuration file
    Schema,
}

pub fn run(command: ConfigCommand) -> CliResult {
    let ConfigCommand::Show { json, flags } = command else {
        return output::line(format_args!("{:#}", json_schema()));
    };
    let settings = flags.load()?;
    let error = settings.config().err();
    let shown = settings.show(error.as_ref().map_or(&[], |error| &error.0));
    if json {
        output::json(&shown)?;
    } else {
        for ShownSetting { key, value, origin } in &shown {
            let setting = format!("{} = {value}", OneLine(key));
            output::line(format_args!("{setting:<52} {DIM}# {}{DIM:#}", OneLine(origin)))?;
        }
    }
    error.map_or(Ok(()), |error| Err(error.into()))
}
