//! The arguments of `commands list` and `commands cancel`.

use std::time::Duration;

use serde::Serialize;

use crate::cli::{ConfigFlags, values};

#[derive(clap::Args)]
pub struct ListArgs {
    /// How many agents, batches and conversations to show, up to 100 of each [default: 20]
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    #[command(flatten)]
    pub common: CommonArgs,
}

#[derive(clap::Args)]
pub struct CancelArgs {
    /// Count what would be cancelled, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub common: CommonArgs,
}

#[derive(clap::Args)]
pub struct CommonArgs {
    #[command(flatten)]
    pub filter: Filter,
    /// Print the answer as one line of JSON
    #[arg(long)]
    pub json: bool,
    /// How long to wait for the leader's answer
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = values::timeout)]
    pub timeout: Duration,
    #[command(flatten)]
    pub flags: ConfigFlags,
}

/// The fields of a `list` or `cancel` that say which commands it means.
#[derive(Clone, clap::Args, Serialize)]
pub struct Filter {
    /// Only this agent's, by name or id
    #[arg(long, value_name = "NAME", value_parser = values::not_blank)]
    pub agent: Option<String>,
    /// Only those of this batch
    #[arg(long, value_name = "NAME", value_parser = values::not_blank)]
    pub batch: Option<String>,
    /// Only those for this conversation, or for this handle in `to`
    #[arg(
        long = "conversation",
        aliases = ["chat", "conversation-id", "chat-id"],
        value_name = "ID",
        value_parser = values::not_blank
    )]
    pub conversation_id: Option<String>,
}
