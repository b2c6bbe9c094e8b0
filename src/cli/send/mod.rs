//! `send`: publish commands, and wait for their results.

mod batch;

use std::io::{IsTerminal, stdin};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::Serialize;

use self::batch::Batch;
use super::input::{self, Line};
use super::printer::{Printer, remark};
use super::{ConfigFlags, Failure, Outcome, connect};
use crate::admin::logging::OneLine;
use crate::command::{self, MAX_COMMAND_BYTES};

pub const EXAMPLES: &str = "\
Examples:
  relay-bridge send --broker nats://localhost:4222 --conversation ID --text 'Hello'
  relay-bridge send --action react --message ID --emoji 👍
  relay-bridge send --json < commands.jsonl
  relay-bridge tail --json | ./my-bot | relay-bridge send

With no field of a command among the flags, it reads one JSON command per line from stdin.
The exit status is 1 if any command failed or got no result. A typing or read command that
expired or was superseded does not count.";

#[derive(clap::Args)]
pub struct Args {
    /// Print each result as one line of JSON
    #[arg(long)]
    json: bool,
    /// Exit once the broker has the commands, without their results
    #[arg(long)]
    no_wait: bool,
    /// How long to wait while no result comes
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = timeout)]
    timeout: Duration,
    #[command(flatten)]
    fields: FieldFlags,
    #[command(flatten)]
    flags: ConfigFlags,
}

#[derive(Default, PartialEq, clap::Args, Serialize)]
#[command(next_help_heading = "The command's fields")]
struct FieldFlags {
    /// The conversation's id
    #[arg(long = "conversation", aliases = ["chat", "conversation-id", "chat-id"], value_name = "ID")]
    conversation_id: Option<String>,
    /// A handle to write to, in place of a conversation
    #[arg(long, value_name = "HANDLE")]
    to: Option<String>,
    /// The message
    #[arg(long, allow_hyphen_values = true)]
    text: Option<String>,
    /// The agent's name or id, when the bridge serves several
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Commands with the same key make one message
    #[arg(long, alias = "key", value_name = "KEY")]
    idempotency_key: Option<String>,
    /// send, react, unreact, typing, stop_typing, read or request [default: send]
    #[arg(long)]
    action: Option<String>,
    /// The message to react to, or the newest that was read
    #[arg(long = "message", alias = "message-id", value_name = "ID")]
    message_id: Option<String>,
    /// The reaction
    #[arg(long)]
    emoji: Option<String>,
    /// What `request` gets from Relay, such as /v1/chats
    #[arg(long)]
    path: Option<String>,
}

impl FieldFlags {
    /// A mistake here is one of usage, and leaves no dead letter.
    fn line(&self) -> Result<Line, Failure> {
        let mut fields = serde_json::to_value(self)?;
        if let Some(fields) = fields.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        let body = crate::json::to_bytes(&fields);
        let (_, parsed) = command::parse(&body);
        parsed.map_err(|failure| Failure::Usage(OneLine(&failure.message).to_string()))?;
        Ok(Line {
            number: 1,
            text: Some(body),
        })
    }
}

pub async fn run(args: Args) -> Outcome {
    let config = args.flags.load()?.broker()?;
    let from_stdin = args.fields == FieldFlags::default();
    let lines = match from_stdin {
        true => input::lines(tokio::io::stdin(), MAX_COMMAND_BYTES),
        false => stream::iter([Ok(args.fields.line()?)]).boxed(),
    };
    if from_stdin && stdin().is_terminal() {
        remark("Reading one JSON command per line; Ctrl-D ends. `--help` shows the flags.");
    }
    let outcome = Printer::run(args.json, async |printer| {
        connect::with_session(
            &config,
            connect::Purpose::PublishCommands,
            async |session| {
                let batch = Batch::new(&args, &config, session, printer, from_stdin);
                batch.run(lines).await
            },
        )
        .await
    });
    match outcome.await {
        // Unlike with a listing, work is left undone.
        Err(Failure::OutputClosed) => Err(Failure::Running(
            "stdout was closed, so later commands may not have been published".to_owned(),
        )),
        outcome => outcome,
    }
}

/// A bare number is seconds.
fn timeout(text: &str) -> Result<Duration, humantime::DurationError> {
    let seconds = text.trim().parse().map(Duration::from_secs);
    seconds.or_else(|_| humantime::parse_duration(text))
}
