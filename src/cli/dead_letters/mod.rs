//! `dead-letters`: list, show, redrive or drop what could not be sent or stored.

mod args;
mod letter;
mod list;
mod reader;
mod remove;
mod selection;

use self::args::{DeadLetterArgs, RemovalArgs};
use self::remove::Disposal;
use super::CliResult;

pub const EXAMPLES: &str = "\
Examples:
  relay-bridge dead-letters list --since 2h
  relay-bridge dead-letters show 3fa9 --raw > command.json
  relay-bridge dead-letters redrive --code agent_blocked --dry-run
  relay-bridge dead-letters drop --all";

#[derive(clap::Subcommand)]
pub enum DeadLetterCommand {
    /// Print one line for each dead letter, oldest first
    List(DeadLetterArgs),
    /// Print dead letters with their bodies
    Show {
        /// Print the original bytes of one letter, and nothing else
        #[arg(long, conflicts_with = "json", requires = "ids")]
        raw: bool,
        #[command(flatten)]
        common: DeadLetterArgs,
    },
    /// Hand dead letters back to the bridge, under their old idempotency keys
    Redrive(RemovalArgs),
    /// Delete dead letters
    Drop(RemovalArgs),
}

pub async fn run(command: DeadLetterCommand) -> CliResult {
    match command {
        DeadLetterCommand::List(common) => list::print(common, false).await,
        DeadLetterCommand::Show { raw: false, common } => list::print(common, true).await,
        DeadLetterCommand::Show { raw: true, common } => list::print_raw(common).await,
        DeadLetterCommand::Redrive(args) => remove::run(Disposal::Redrive, args).await,
        DeadLetterCommand::Drop(args) => remove::run(Disposal::Drop, args).await,
    }
}
