//! The arguments of `send`.

use std::time::Duration;

use serde::Serialize;

use crate::cli::command_message::body_from_flags;
use crate::cli::input::InputLine;
use crate::cli::{CliError, ConfigFlags, values};

#[derive(clap::Args)]
pub struct SendArgs {
    /// Print each result as one line of JSON
    #[arg(long)]
    pub json: bool,
    /// Exit once the broker has the commands, without their results
    #[arg(long)]
    pub no_wait: bool,
    /// How long to wait while no result comes
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = values::timeout)]
    pub timeout: Duration,
    #[command(flatten)]
    pub fields: FieldFlags,
    #[command(flatten)]
    pub flags: ConfigFlags,
}

impl SendArgs {
    /// Commands come from stdin unless a flag gives a field of one.
    pub fn reads_stdin(&self) -> bool {
        self.fields == FieldFlags::default()
    }
}

#[derive(Default, PartialEq, clap::Args, Serialize)]
#[command(next_help_heading = "The command's fields")]
pub struct FieldFlags {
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
    /// Marks it as bulk work, which unmarked commands overtake
    #[arg(long, value_name = "NAME", value_parser = values::not_blank)]
    batch: Option<String>,
    /// Commands with the same key make one message
    #[arg(long, alias = "key", value_name = "KEY")]
    idempotency_key: Option<String>,
    /// send, react, unreact, typing, stop_typing, read, request, cancel or list [default: send]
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
    pub fn to_line(&self) -> Result<InputLine, CliError> {
        Ok(InputLine { number: 1, text: Some(body_from_flags(self)?) })
    }
}
