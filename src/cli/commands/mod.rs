//! `commands`: list or cancel the commands that wait.

mod args;
mod cancel;
mod client;
mod list;

use self::args::{CancelArgs, ListArgs};
use super::CliResult;

pub const EXAMPLES: &str = "\
Examples:
  relay-bridge commands list
  relay-bridge commands list --agent support --batch sale-42
  relay-bridge commands cancel --batch sale-42 --dry-run
  relay-bridge commands cancel --conversation ID

Both ask the leader through the broker, so they need a running bridge, and no token.";

#[derive(clap::Subcommand)]
pub enum CommandsCommand {
    /// Show what waits, by agent, batch and conversation
    List(ListArgs),
    /// End the commands of a batch or conversation that have not started
    Cancel(CancelArgs),
}

pub async fn run(command: CommandsCommand) -> CliResult {
    match command {
        CommandsCommand::List(args) => list::run(&args).await,
        CommandsCommand::Cancel(args) => cancel::run(&args).await,
    }
}
