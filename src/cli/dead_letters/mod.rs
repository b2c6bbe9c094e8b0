//! `dead-letters`: look at what failed, try it again, or let it go.

mod clear;
mod letter;
mod selection;
mod shelf;

use self::clear::Clearing;
use self::letter::{Letter, State};
use self::selection::Selection;
use self::shelf::Shelf;
use super::agents::counted;
use super::printer::{Printer, remark};
use super::{ConfigFlags, Failure, Outcome, connect, output};

pub const EXAMPLES: &str = "\
Examples:
  relay-bridge dead-letters list --since 2h
  relay-bridge dead-letters show 3fa9 --raw > command.json
  relay-bridge dead-letters redrive --code agent_blocked --dry-run
  relay-bridge dead-letters drop --all";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print one line for each dead letter, oldest first
    List(Common),
    /// Print dead letters with their bodies
    Show {
        /// Print the original bytes of one letter, and nothing else
        #[arg(long, conflicts_with = "json", requires = "ids")]
        raw: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Hand dead letters back to the bridge, under their old idempotency keys
    Redrive(Change),
    /// Delete dead letters
    Drop(Change),
}

#[derive(clap::Args)]
pub struct Common {
    #[command(flatten)]
    selection: Selection,
    /// Print one line of JSON for each letter
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: ConfigFlags,
}

#[derive(clap::Args)]
pub struct Change {
    /// Every letter; needed when there is no id and no filter
    #[arg(long, conflicts_with = "ids")]
    all: bool,
    /// Print what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    common: Common,
}

pub async fn run(command: Command) -> Outcome {
    match command {
        Command::List(common) => look(common, false).await,
        Command::Show { raw: false, common } => look(common, true).await,
        Command::Show { raw: true, common } => print_original(common).await,
        Command::Redrive(change) => clear::run(Clearing::Redrive, change).await,
        Command::Drop(change) => clear::run(Clearing::Drop, change).await,
    }
}

async fn look(mut common: Common, with_body: bool) -> Outcome {
    let config = common.flags.load()?.broker()?;
    let mut count = 0;
    Printer::run(common.json, async |printer| {
        connect::with_session(&config, connect::Purpose::Other, async |session| {
            common.selection.resolve(session).await?;
            let mut shelf = Shelf::open(session).await?;
            while let Some(letter) = shelf.next_of(&common.selection).await? {
                let text = match (common.json, with_body) {
                    (true, _) => letter.json(with_body),
                    (false, true) => letter.page(),
                    (false, false) => letter.line(),
                };
                printer.line(text).await?;
                count += 1;
            }
            Ok(())
        })
        .await
    })
    .await?;
    if count == 0 || !with_body {
        remark(counted(count, "dead letter"));
    }
    Ok(())
}

async fn print_original(mut common: Common) -> Outcome {
    let config = common.flags.load()?.broker()?;
    if common.selection.ids.len() > 1 {
        return Err(Failure::Usage("`--raw` takes one id".to_owned()));
    }
    let letter = connect::with_session(&config, connect::Purpose::Other, async |session| {
        common.selection.resolve(session).await?;
        Shelf::open(session).await?.next_of(&common.selection).await
    });
    let why = match letter.await? {
        Some(Letter { state, body, .. }) if state != State::Incomplete => {
            return output::bytes(&body);
        }
        Some(_) => "the letter is incomplete, so its original bytes are not known",
        None => "the letter does not match the filters",
    };
    Err(Failure::Running(why.to_owned()))
}
