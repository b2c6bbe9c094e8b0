//! The arguments that the `dead-letters` commands share.

use super::selection::Selection;
use crate::cli::ConfigFlags;

#[derive(clap::Args)]
pub struct DeadLetterArgs {
    #[command(flatten)]
    pub selection: Selection,
    /// Print one line of JSON for each letter
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub flags: ConfigFlags,
}

#[derive(clap::Args)]
pub struct RemovalArgs {
    /// Every letter; needed when there is no id and no filter
    #[arg(long, conflicts_with = "ids")]
    pub all: bool,
    /// Print what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub common: DeadLetterArgs,
}
