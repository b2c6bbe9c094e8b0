//! `redrive` and `drop`, which both end with the letter removed.

use bytes::Bytes;
use uuid::Uuid;

use super::Change;
use super::letter::Letter;
use super::shelf::{Name, Shelf};
use crate::admin::logging::OneLine;
use crate::broker::{BrokerError, DeliveryTag, Destination, Message, Session};
use crate::cli::agents::counted;
use crate::cli::outbox::Outbox;
use crate::cli::printer::{Printer, remark};
use crate::cli::wording::RED;
use crate::cli::{Failure, Outcome, connect};
use crate::command;
use crate::dead_letter::{DeadLetter, KEY_HEADER, Kind};
use crate::inbound::inbox;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Clearing {
    Redrive,
    Drop,
}

pub async fn run(clearing: Clearing, mut change: Change) -> Outcome {
    if change.common.selection.is_everything() && !change.all && !change.dry_run {
        let why = "give ids, `--agent`, `--code` or `--since`; or `--all` for every dead letter";
        return Err(Failure::Usage(why.to_owned()));
    }
    let config = change.common.flags.load()?.broker()?;
    let purpose = match (clearing, change.dry_run) {
        (Clearing::Redrive, false) => connect::Purpose::PublishCommands,
        _ => connect::Purpose::Other,
    };
    let mut tally = Tally::default();
    let outcome = Printer::run(change.common.json, async |printer| {
        connect::with_session(&config, purpose, async |session| {
            change.common.selection.resolve(session).await?;
            tally.clear(clearing, &change, session, printer).await
        })
        .await
    });
    match outcome.await {
        Err(Failure::OutputClosed) if !change.dry_run => {
            let why = "stdout was closed, so letters may be left; running this again is safe";
            return Err(Failure::Running(why.to_owned()));
        }
        outcome => outcome?,
    }
    let verb = match (clearing, change.dry_run) {
        (Clearing::Redrive, false) => "Redrove",
        (Clearing::Redrive, true) => "Would redrive",
        (Clearing::Drop, false) => "Dropped",
        (Clearing::Drop, true) => "Would drop",
    };
    remark(format_args!(
        "{verb} {}",
        counted(tally.cleared, "dead letter")
    ));
    (!tally.any_kept).then_some(()).ok_or(Failure::Reported)
}

#[derive(Default)]
struct Tally {
    removable: Vec<(Name, Vec<DeliveryTag>)>,
    cleared: usize,
    any_kept: bool,
}

impl Tally {
    async fn clear(
        &mut self,
        clearing: Clearing,
        Change {
            common, dry_run, ..
        }: &Change,
        session: &Session,
        printer: &Printer,
    ) -> Outcome {
        let (mut shelf, mut outbox) = (Shelf::open(session).await?, Outbox::new(session));
        let drops_by_id = clearing == Clearing::Drop && !common.selection.ids.is_empty();
        let mut is_reading = true;
        while is_reading || !outbox.is_empty() {
            let letter = if is_reading && outbox.has_room() {
                let Some(letter) = shelf.next_of(&common.selection).await? else {
                    is_reading = false;
                    continue;
                };
                if let Some(flaw) = letter.flaw().filter(|_| !drops_by_id) {
                    self.keep(&letter, &format!("{flaw}; only `drop ID` removes it"));
                    continue;
                }
                if let (Clearing::Redrive, false, Some(cover)) = (clearing, *dry_run, &letter.cover)
                {
                    let (destination, message) = redriven(cover, letter.body.clone());
                    outbox.push(destination, message, letter);
                    continue;
                }
                letter
            } else {
                match outbox.next().await {
                    Some((letter, Ok(_receipt))) => letter,
                    Some((letter, Err(error @ BrokerError::Refused(_)))) => {
                        self.keep(&letter, &error.to_string());
                        continue;
                    }
                    Some((_, Err(error))) => return Err(connect::failure(&error)),
                    None => continue,
                }
            };
            let line = match common.json {
                true => letter.json(false),
                false => letter.line(),
            };
            printer.line(line).await?;
            self.removable.push((Name::of(&letter.id), letter.tags));
            self.cleared += 1;
        }
        match dry_run {
            true => Ok(()),
            false => shelf.remove(std::mem::take(&mut self.removable)).await,
        }
    }

    fn keep(&mut self, letter: &Letter, why: &str) {
        self.any_kept = true;
        let (id, why) = (OneLine(&letter.id), OneLine(why));
        remark(format_args!("{RED}kept{RED:#} {id}: {why}"));
    }
}

/// The message id is new, or NATS would drop it as a repeat. The key is the old one, so that Relay
/// sends nothing twice, even if this is interrupted and run again.
fn redriven(cover: &DeadLetter, body: Bytes) -> (Destination, Message) {
    if cover.kind == Kind::Event {
        let agent = cover.agent.as_deref().unwrap_or_default();
        return (Destination::Inbox, inbox::redriven(agent, &cover.id, body));
    }
    let (labels, command) = command::parse(&body);
    let message = Message {
        id: Some(Uuid::now_v7().to_string()),
        order_key: command::conversation(&labels, command.as_ref().ok()),
        body,
        ..Message::default()
    };
    let key = cover.idempotency_key.as_ref().unwrap_or(&cover.id);
    (Destination::Commands, message.with(KEY_HEADER, key.clone()))
}
