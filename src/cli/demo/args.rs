//! The arguments of `demo`.

use std::num::NonZeroUsize;

#[derive(clap::Args)]
pub struct DemoArgs {
    /// Use this broker, under the prefix relay-demo, in place of the embedded one
    #[arg(short, long, value_name = "URL")]
    pub broker: Option<String>,
    /// Leave the answering to your own bot
    #[arg(long)]
    pub no_bot: bool,
    /// End after this many round trips. Unless lines are piped in, the person follows a script
    #[arg(long, value_name = "N")]
    pub exit_after: Option<NonZeroUsize>,
}
