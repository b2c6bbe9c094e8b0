//! Reads commands in the broker's order, and gives each its identity.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use async_stream::{stream, try_stream};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use xxhash_rust::xxh3::xxh3_64;

use super::acknowledged_entries::{self, Expected};
use super::command_identity::CommandIdentity;
use super::command_record::is_usable_header;
use super::journal::{AckHandle, EntryStage, Journal, JournalEntry};
use super::paged_table::{Slot, TableRevision};
use crate::bridge::term::Term;
use crate::broker::{Commits, Deliveries, Delivery, Receipt, Result};
use crate::model::command;
use crate::model::dead_letter::KEY_HEADER;

/// Redeliveries come in one burst, which is over after this many waits with no delivery. One long
/// wait would not do: a freeze of the process could use it up.
const SILENT_STEPS: usize = 10;
const SILENT_STEP: Duration = Duration::from_millis(200);
/// An entry whose command has not come again by now was acknowledged, or purged.
const EXPECT_FOR: Duration = Duration::from_secs(120);

/// A delivered command with its identity.
pub struct Arrival {
    pub delivery: Delivery,
    pub identity: CommandIdentity,
    /// See [`CommandRecord::is_unnamed`](super::command_record::CommandRecord).
    pub is_unnamed: bool,
    pub handle: AckHandle,
    /// `Some` if the journal says that an earlier leader stored its result, or parked it.
    pub result: Option<Receipt>,
}

/// Polling is cancel-safe.
pub type Arrivals<'a> = BoxStream<'a, Result<Arrival>>;

/// The commands, and a future that must run beside them. It ends only with an error.
pub fn open<'a>(
    term: &'a Term,
    journal: &'a Journal,
    commits: &'a Commits,
    mut deliveries: Deliveries,
) -> (Arrivals<'a>, impl Future<Output = Result<()>>) {
    let mut reader = CommandReader::new(journal, commits);
    let (arrivals, reading) = if term.session.has_log() {
        let arrivals = try_stream! {
            loop {
                yield reader.identify(deliveries.next().await?);
            }
        };
        (arrivals.boxed(), None)
    } else {
        // A broker without a log pushes the whole window, so reading ahead takes no more memory.
        // It leaves the fewest commands delivered but not saved.
        let (sender, mut unsaved) = mpsc::unbounded_channel::<(TableRevision, Box<Arrival>)>();
        let arrivals = stream! {
            while let Some((revision, arrival)) = unsaved.recv().await {
                journal.table.saved(revision).await;
                yield Ok(*arrival);
            }
            std::future::pending().await
        };
        (arrivals.boxed(), Some(reader.read_ahead(deliveries, sender)))
    };
    let reading = async move {
        if let Some(reading) = reading {
            term.stop.run_until_cancelled(reading).await.transpose()?;
        }
        std::future::pending().await
    };
    (arrivals, reading)
}

struct CommandReader<'a> {
    journal: &'a Journal,
    commits: &'a Commits,
    /// Earlier leaders' entries whose commands have not been redelivered, by fingerprint, oldest first.
    expected: HashMap<u64, VecDeque<(Slot, JournalEntry)>>,
    received: u64,
    last_order: u64,
    /// The journal's revision after the last new entry.
    last_entered: TableRevision,
}

impl<'a> CommandReader<'a> {
    fn new(journal: &'a Journal, commits: &'a Commits) -> Self {
        let rows = in_order(journal);
        let mut expected: HashMap<_, VecDeque<_>> = HashMap::new();
        for &(slot, entry) in &rows {
            expected.entry(entry.body).or_default().push_back((slot, entry));
        }
        Self {
            journal,
            commits,
            expected,
            received: 0,
            last_order: rows.last().map_or(0, |(_, entry)| entry.order),
            last_entered: 0,
        }
    }

    async fn read_ahead(
        mut self,
        mut deliveries: Deliveries,
        arrivals: mpsc::UnboundedSender<(TableRevision, Box<Arrival>)>,
    ) -> Result<()> {
        let expected_until = Instant::now() + EXPECT_FOR;
        loop {
            let may_expire = self.journal.fits_window && !self.expected.is_empty();
            let first = tokio::select! {
                biased;
                delivery = deliveries.next() => delivery?,
                () = sleep_until(expected_until), if may_expire => {
                    self.expect_no_more();
                    continue;
                }
            };
            let mut burst = vec![first];
            if self.received == 0 {
                self.recover(&mut burst, &mut deliveries).await?;
            }
            for delivery in burst {
                // Redeliveries come first. An entry left over could be taken for this command's.
                if !delivery.redelivered && self.journal.fits_window && !self.expected.is_empty() {
                    self.expect_no_more();
                }
                let arrival = Box::new(self.identify(delivery));
                arrivals.send((self.last_entered, arrival)).ok();
            }
        }
    }

    fn expect_no_more(&mut self) {
        let unseen = self.expected.drain().flat_map(|(_, entries)| entries);
        unseen.for_each(|(slot, _)| self.journal.table.remove(slot));
        self.last_entered = self.journal.table.revision();
    }

    /// Reads the redeliveries into `burst`, and removes the entries that they show to be gone.
    async fn recover(&mut self, burst: &mut Vec<Delivery>, rest: &mut Deliveries) -> Result<()> {
        let is_in_doubt =
            |(_, entry): &(Slot, JournalEntry)| entry.stage == EntryStage::Acknowledged;
        let mut rows = in_order(self.journal);
        if rows.iter().any(is_in_doubt)
            && let marker @ Some(_) = self.commits.last_marker().await?
        {
            rows.extract_if(.., |(_, entry)| entry.marker == marker)
                .for_each(|row| self.forget(row));
        }
        if !rows.iter().any(is_in_doubt) {
            return Ok(());
        }
        let mut bodies = Vec::new();
        while let Some(last) = burst.last().filter(|last| last.redelivered) {
            bodies.extend(fingerprint(last));
            if bodies.len() == rows.len() {
                break;
            }
            let Some(next) = next_of_burst(rest).await? else {
                break;
            };
            burst.push(next);
        }

        let expected =
            |row: &(_, JournalEntry)| Expected { body: row.1.body, in_doubt: is_in_doubt(row) };
        let expected: Vec<_> = rows.iter().map(expected).collect();
        for at in acknowledged_entries::acknowledged(&expected, &bodies, self.journal.fits_window) {
            self.forget(rows[at]);
        }
        Ok(())
    }

    /// The entry's command was acknowledged, and will not come again.
    fn forget(&mut self, (slot, entry): (Slot, JournalEntry)) {
        self.take_expected(entry.body, |other| other == slot);
        self.journal.table.remove(slot);
        self.last_entered = self.journal.table.revision();
    }

    fn identify(&mut self, delivery: Delivery) -> Arrival {
        let named = CommandIdentity::of(&delivery);
        let body = named.map_or_else(|| fingerprint(&delivery), |_| None);
        let row = body.map(|body| {
            let known = delivery.redelivered.then(|| self.take_expected(body, |_| true));
            known.flatten().unwrap_or_else(|| self.enter(body))
        });
        let saved = row.map(|(_, entry)| entry.identity);
        self.received += 1;
        Arrival {
            identity: named.or(saved).unwrap_or_else(CommandIdentity::random),
            is_unnamed: named.or(saved).is_none(),
            result: row.and_then(|(_, entry)| self.journal.result_of(&entry)),
            handle: AckHandle {
                number: self.received,
                tag: delivery.tag,
                entry: row.map(|(slot, _)| slot),
            },
            delivery,
        }
    }

    fn take_expected(
        &mut self,
        body: u64,
        fits: impl Fn(Slot) -> bool,
    ) -> Option<(Slot, JournalEntry)> {
        let equal = self.expected.get_mut(&body)?;
        let row = equal.remove(equal.iter().position(|(slot, _)| fits(*slot))?);
        if equal.is_empty() {
            self.expected.remove(&body);
        }
        row
    }

    fn enter(&mut self, body: u64) -> (Slot, JournalEntry) {
        self.last_order += 1;
        let entry = JournalEntry {
            order: self.last_order,
            body,
            identity: CommandIdentity::random(),
            stage: EntryStage::Open,
            marker: None,
        };
        let slot = self.journal.table.insert(entry);
        self.last_entered = self.journal.table.revision();
        (slot, entry)
    }
}

fn in_order(journal: &Journal) -> Vec<(Slot, JournalEntry)> {
    let mut rows = journal.table.rows();
    rows.sort_by_key(|(_, entry)| entry.order);
    rows
}

/// `None` for a command that needs no entry: it has an identity, or a key that does the same job.
/// A request needs one in any case, because its route may take no key.
fn fingerprint(delivery: &Delivery) -> Option<u64> {
    if CommandIdentity::of(delivery).is_some() {
        return None;
    }
    let message = &delivery.stored.message;
    let (labels, _) = command::parse(&message.body);
    let has_key = labels.idempotency_key.is_some()
        || message.header(KEY_HEADER).is_some_and(is_usable_header);
    (!has_key || labels.action.as_deref() == Some("request")).then(|| xxh3_64(&message.body))
}

async fn next_of_burst(deliveries: &mut Deliveries) -> Result<Option<Delivery>> {
    for _ in 0..SILENT_STEPS {
        if let Ok(delivery) = timeout(SILENT_STEP, deliveries.next()).await {
            return delivery.map(Some);
        }
    }
    Ok(None)
}
