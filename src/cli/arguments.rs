//! The commands and their arguments, and which function runs each.

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser};
use tracing::Level;

use super::error::CliResult;
use super::flags::ConfigFlags;
use super::{
    backfill, check, commands, config, dead_letters, demo, output, run, send, status, tail, webhook,
};
use crate::telemetry::logging::{self, LogFormat};

const EXAMPLES: &str = "\
Examples:
  Try it, with no token and no server:
    relay-bridge demo

  Bridge one agent to Kafka:
    export RELAY_AGENT_TOKEN=...
    relay-bridge check --broker kafka://localhost:9092
    relay-bridge run --broker kafka://localhost:9092

  See each setting and where it comes from:
    relay-bridge config show --config bridge.toml

Exit status: 0 on success, 1 for a failure while running, 2 for wrong usage or configuration.";

/// Bridges Relay's agent API to Kafka, NATS JetStream or RabbitMQ, in both directions
#[derive(Parser)]
#[command(name = "relay-bridge", version, after_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one value per process")]
pub enum CliCommand {
    /// Run the bridge
    #[command(after_help = run::EXAMPLES)]
    Run(ConfigFlags),

    /// Watch a message go round, with no token and no server
    #[command(after_help = demo::EXAMPLES)]
    Demo(demo::DemoArgs),

    /// Watch events or results, without taking them from anyone
    #[command(after_help = tail::EXAMPLES)]
    Tail(tail::TailArgs),

    /// Publish commands, and wait for their results
    #[command(after_help = send::EXAMPLES)]
    Send(send::SendArgs),

    /// List or cancel the commands that wait to be sent
    #[command(subcommand, after_help = commands::EXAMPLES)]
    Commands(commands::CommandsCommand),

    /// List, show, redrive or drop what could not be sent or stored
    #[command(subcommand, after_help = dead_letters::EXAMPLES)]
    DeadLetters(dead_letters::DeadLetterCommand),

    /// Simulate Relay on this machine, for development and CI
    #[command(after_help = crate::sim::cli::EXAMPLES)]
    Sim(crate::sim::cli::Args),

    /// Ask a running bridge how it is
    Status(status::StatusArgs),

    /// Try the configuration, the tokens and the broker, and say how to fix what fails
    Check(check::CheckArgs),

    /// Publish messages from Relay's history
    Backfill(backfill::BackfillArgs),

    /// Manage the agents' webhook subscriptions at Relay
    #[command(subcommand, after_help = webhook::EXAMPLES)]
    Webhook(webhook::WebhookCommand),

    /// Show the configuration, or its schema
    #[command(subcommand, after_help = config::EXAMPLES)]
    Config(config::ConfigCommand),

    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(relay-bridge completions bash)")]
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

impl CliCommand {
    pub async fn run(self) -> CliResult {
        match self {
            Self::Run(flags) => run::run(&flags).await,
            Self::Demo(args) => demo::run(args).await,
            Self::Tail(args) => tail::run(args).await,
            Self::Send(args) => send::run(args).await,
            Self::Commands(command) => commands::run(command).await,
            Self::DeadLetters(command) => dead_letters::run(command).await,
            Self::Sim(args) => {
                logging::init(LogFormat::Auto, Level::INFO);
                Ok(crate::sim::cli::run(args).await?)
            }
            Self::Status(args) => status::run(args).await,
            Self::Check(args) => check::run(args).await,
            Self::Backfill(args) => backfill::run(args).await,
            Self::Webhook(command) => webhook::run(command).await,
            Self::Config(command) => config::run(command),
            Self::Completions { shell } => completions(shell),
        }
    }
}

/// Parses the arguments, or exits with help or a usage error.
pub fn parse() -> CliCommand {
    let parsed = Cli::try_parse().unwrap_or_else(|mut error| {
        // A broker URL that was given without its flag may hold a password.
        for kind in
            [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue]
        {
            if matches!(error.get(kind), Some(ContextValue::String(text)) if text.contains('@')) {
                error.insert(kind, ContextValue::String("<hidden>".to_owned()));
            }
        }
        error.exit()
    });
    parsed.command
}

fn completions(shell: clap_complete::Shell) -> CliResult {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "relay-bridge", &mut script);
    output::bytes(&script)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_arguments_clash() {
        Cli::command().debug_assert();
    }
}
