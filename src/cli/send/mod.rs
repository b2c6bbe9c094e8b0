//! `send`: publish commands, and wait for their results.

mod args;
mod pipeline;

use std::io::{IsTerminal, stdin};

use futures_util::{StreamExt, stream};

pub use self::args::SendArgs;
use self::pipeline::Pipeline;
use super::background_stdout::Printer;
use super::output::notice;
use super::{CliError, CliResult, connect, input};
use crate::config::Purpose;
use crate::model::command::MAX_COMMAND_BYTES;

pub const EXAMPLES: &str = "\
Examples:
  relay-bridge send --broker nats://localhost:4222 --conversation ID --text 'Hello'
  relay-bridge send --action react --message ID --emoji 👍
  relay-bridge send --to ada --text 'Half price today' --batch sale-42
  relay-bridge send --json < commands.jsonl
  relay-bridge tail --json | ./my-bot | relay-bridge send

With no field of a command among the flags, it reads one JSON command per line from stdin.
The exit status is 1 if any command failed or got no result. A typing or read command that
expired or was superseded does not count.";

pub async fn run(args: SendArgs) -> CliResult {
    let config = args.flags.load()?.broker()?;
    let lines = match args.reads_stdin() {
        true => input::lines(tokio::io::stdin(), MAX_COMMAND_BYTES),
        false => stream::iter([Ok(args.fields.to_line()?)]).boxed(),
    };
    if args.reads_stdin() && stdin().is_terminal() {
        notice("Reading one JSON command per line; Ctrl-D ends. `--help` shows the flags.");
    }
    let outcome = Printer::run(args.json, async |printer| {
        connect::with_session(&config, Purpose::PublishCommands, async |session| {
            Pipeline::new(&args, &config.destinations, session, printer).run(lines).await
        })
        .await
    });
    match outcome.await {
        // For a listing a closed pipe is no failure, but here it leaves work undone.
        Err(CliError::OutputClosed) => Err(CliError::Running(
            "stdout was closed, so later commands may not have been published".to_owned(),
        )),
        outcome => outcome,
    }
}
