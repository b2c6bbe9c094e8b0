//! `dead-letters redrive` and `drop`, which both end by removing the letter.

use bytes::Bytes;
use uuid::Uuid;

use super::args::RemovalArgs;
use super::letter::FoundLetter;
use super::reader::DeadLetterReader;
use crate::bridge::inbound::inbox;
use crate::broker::{BrokerError, OrderedPublisher, Session};
use crate::cli::background_stdout::Printer;
use crate::cli::format::counted;
use crate::cli::output::notice;
use crate::cli::style::RED;
use crate::cli::{CliError, CliResult, connect};
use crate::config::Purpose;
use crate::model::command;
use crate::model::dead_letter::{DeadLetter, DeadLetterKind, KEY_HEADER};
use crate::model::destination::{Destination, Destinations};
use crate::model::message::Message;
use crate::telemetry::logging::OneLine;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Disposal {
    Redrive,
    Drop,
}

pub async fn run(disposal: Disposal, mut args: RemovalArgs) -> CliResult {
    if args.common.selection.is_everything() && !args.all && !args.dry_run {
        let why = "give ids, `--agent`, `--code` or `--since`; or `--all` for every dead letter";
        return Err(CliError::Usage(why.to_owned()));
    }
    let config = args.common.flags.load()?.broker()?;
    let purpose = match (disposal, args.dry_run) {
        (Disposal::Redrive, false) => Purpose::PublishCommands,
        _ => Purpose::OtherTool,
    };
    let mut counts = RemovalCounts::default();
    let outcome = Printer::run(args.common.json, async |printer| {
        connect::with_session(&config, purpose, async |session| {
            let destinations = &config.destinations;
            let reader = args.common.selection.open(session, destinations).await?;
            counts = remove(disposal, &args, reader, session, destinations, printer).await?;
            Ok(())
        })
        .await
    });
    match outcome.await {
        Err(CliError::OutputClosed) if !args.dry_run => {
            let why = "stdout was closed, so letters may be left; running this again is safe";
            return Err(CliError::Running(why.to_owned()));
        }
        outcome => outcome?,
    }
    let verb = match (disposal, args.dry_run) {
        (Disposal::Redrive, false) => "Redrove",
        (Disposal::Redrive, true) => "Would redrive",
        (Disposal::Drop, false) => "Dropped",
        (Disposal::Drop, true) => "Would drop",
    };
    notice(format_args!("{verb} {}", counted(counts.removed, "dead letter")));
    (counts.kept == 0).then_some(()).ok_or(CliError::Reported)
}

#[derive(Default)]
struct RemovalCounts {
    removed: usize,
    kept: usize,
}

impl RemovalCounts {
    fn keep(&mut self, letter: &FoundLetter, why: &str) {
        self.kept += 1;
        let (id, why) = (OneLine(&letter.id), OneLine(why));
        notice(format_args!("{RED}kept{RED:#} {id}: {why}"));
    }
}

/// A redriven letter is removed only after the broker has confirmed its new message.
async fn remove(
    disposal: Disposal,
    args: &RemovalArgs,
    mut reader: DeadLetterReader,
    session: &Session,
    destinations: &Destinations,
    printer: &Printer,
) -> Result<RemovalCounts, CliError> {
    let selection = &args.common.selection;
    let drops_by_id = disposal == Disposal::Drop && !selection.ids.is_empty();
    let republishes = disposal == Disposal::Redrive && !args.dry_run;
    let mut publisher = OrderedPublisher::new(session);
    let (mut counts, mut is_reading) = (RemovalCounts::default(), true);
    loop {
        let letter = if is_reading && publisher.has_room() {
            let Some(letter) = selection.next(&mut reader).await? else {
                is_reading = false;
                continue;
            };
            if let Some(flaw) = letter.flaw().filter(|_| !drops_by_id) {
                counts.keep(&letter, &format!("{flaw}; only `drop ID` removes it"));
                continue;
            }
            if republishes && let Some(metadata) = &letter.metadata {
                let (destination, message) = redriven(destinations, metadata, letter.body.clone());
                publisher.push(destination, message, letter);
                continue;
            }
            letter
        } else {
            let Some(published) = publisher.next().await else {
                break;
            };
            match published.outcome {
                Ok(_receipt) => published.label,
                Err(error @ BrokerError::Refused(_)) => {
                    counts.keep(&published.label, &error.to_string());
                    continue;
                }
                Err(error) => return Err(error.into()),
            }
        };
        let line = match args.common.json {
            true => letter.json(false),
            false => letter.line(),
        };
        printer.line(line).await?;
        reader.mark_for_removal(letter);
        counts.removed += 1;
    }
    if !args.dry_run {
        reader.remove_marked().await?;
    }
    Ok(counts)
}

/// The message that hands a letter back to the bridge, and where it goes.
///
/// Its id is new, or NATS would drop it as a duplicate. A command keeps its idempotency key, so
/// that Relay sends nothing twice, even if a redrive is interrupted and run again.
fn redriven<'a>(
    destinations: &'a Destinations,
    metadata: &DeadLetter,
    body: Bytes,
) -> (&'a Destination, Message) {
    if metadata.kind == DeadLetterKind::Event {
        let agent = metadata.agent.as_deref().unwrap_or_default();
        return (&destinations.inbox, inbox::redriven(agent, &metadata.id, body));
    }
    let (labels, command) = command::parse(&body);
    let message = Message {
        id: Some(Uuid::now_v7().to_string()),
        order_key: command::conversation(&labels, command.as_ref().ok()),
        body,
        ..Message::default()
    };
    let key = metadata.idempotency_key.as_ref().unwrap_or(&metadata.id);
    (&destinations.commands, message.with(KEY_HEADER, key.clone()))
}
