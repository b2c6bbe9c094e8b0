//! Gives each delivery its identity, in the broker's order.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use async_stream::{stream, try_stream};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use xxhash_rust::xxh3::xxh3_64;

use super::identity::Identity;
use super::job::is_usable;
use super::journal::{Entry, Handle, Journal, Stage};
use super::redelivery::{self, Expected};
use super::table::{Revision, Slot};
use crate::broker::{Deliveries, Delivery, Result};
use crate::command;
use crate::dead_letter::KEY_HEADER;
use crate::term::Term;

/// Redeliveries come in one burst, which is over after this many silent steps. Unlike one long
/// wait, they are not used up by a freeze of the process.
const SILENT_STEPS: usize = 10;
const SILENT_STEP: Duration = Duration::from_millis(200);
/// An entry whose command has not come again by now was acknowledged, or purged.
const EXPECT_FOR: Duration = Duration::from_secs(120);

pub struct Arrival {
    pub delivery: Delivery,
    pub identity: Identity,
    pub handle: Handle,
    /// The journal says that an earlier leader stored its result.
    pub has_result: bool,
}

/// Polling is cancel-safe.
pub type Arrivals<'a> = BoxStream<'a, Result<Arrival>>;

/// The commands, and a future that must run beside them. It ends only with an error.
pub fn open<'a>(
    term: &'a Term,
    journal: &'a Journal,
    mut deliveries: Deliveries,
) -> (Arrivals<'a>, impl Future<Output = Result<()>>) {
    let mut intake = Intake::new(journal);
    let (arrivals, reading) = if term.session.broker().log().is_some() {
        let arrivals = try_stream! {
            loop {
                yield intake.identify(deliveries.next().await?);
            }
        };
        (arrivals.boxed(), None)
    } else {
        // Such a broker pushes the whole window, so reading ahead takes no more memory, and it
        // leaves the fewest commands delivered but not saved.
        let (sender, mut unsaved) = mpsc::unbounded_channel::<(Revision, Box<Arrival>)>();
        let arrivals = stream! {
            while let Some((revision, arrival)) = unsaved.recv().await {
                journal.table.saved(revision).await;
                yield Ok(*arrival);
            }
            std::future::pending().await
        };
        (
            arrivals.boxed(),
            Some(intake.read_ahead(deliveries, sender)),
        )
    };
    let reading = async move {
        if let Some(reading) = reading {
            term.stop.run_until_cancelled(reading).await.transpose()?;
        }
        std::future::pending().await
    };
    (arrivals, reading)
}

struct Intake<'a> {
    journal: &'a Journal,
    /// What earlier leaders left and has not come again, by fingerprint, oldest first.
    expected: HashMap<u64, VecDeque<(Slot, Entry)>>,
    received: u64,
    last_order: u64,
    /// The journal's revision after the last new entry.
    last_entered: Revision,
}

impl<'a> Intake<'a> {
    fn new(journal: &'a Journal) -> Self {
        let rows = in_order(journal);
        let mut expected: HashMap<_, VecDeque<_>> = HashMap::new();
        for &(slot, entry) in &rows {
            expected
                .entry(entry.body)
                .or_default()
                .push_back((slot, entry));
        }
        Self {
            journal,
            expected,
            received: 0,
            last_order: rows.last().map_or(0, |(_, entry)| entry.order),
            last_entered: 0,
        }
    }

    async fn read_ahead(
        mut self,
        mut deliveries: Deliveries,
        arrivals: mpsc::UnboundedSender<(Revision, Box<Arrival>)>,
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
        let rows = in_order(self.journal);
        if !rows
            .iter()
            .any(|(_, entry)| entry.stage == Stage::Acknowledged)
        {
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

        let expected = |(_, entry): &(Slot, Entry)| Expected {
            body: entry.body,
            in_doubt: entry.stage == Stage::Acknowledged,
        };
        let expected: Vec<_> = rows.iter().map(expected).collect();
        for at in redelivery::acknowledged(&expected, &bodies, self.journal.fits_window) {
            let (slot, entry) = rows[at];
            self.take_expected(entry.body, |other| other == slot);
            self.journal.table.remove(slot);
        }
        self.last_entered = self.journal.table.revision();
        Ok(())
    }

    fn identify(&mut self, delivery: Delivery) -> Arrival {
        let named = Identity::of(&delivery);
        let body = named.map_or_else(|| fingerprint(&delivery), |_| None);
        let row = body.map(|body| {
            let known = delivery
                .redelivered
                .then(|| self.take_expected(body, |_| true));
            known.flatten().unwrap_or_else(|| self.enter(body))
        });
        let saved = row.map(|(_, entry)| entry.identity);
        self.received += 1;
        Arrival {
            identity: named.or(saved).unwrap_or_else(Identity::random),
            has_result: row.is_some_and(|(_, entry)| entry.stage != Stage::Open),
            handle: Handle {
                number: self.received,
                tag: delivery.tag,
                entry: row.map(|(slot, _)| slot),
            },
            delivery,
        }
    }

    fn take_expected(&mut self, body: u64, fits: impl Fn(Slot) -> bool) -> Option<(Slot, Entry)> {
        let equal = self.expected.get_mut(&body)?;
        let row = equal.remove(equal.iter().position(|(slot, _)| fits(*slot))?);
        if equal.is_empty() {
            self.expected.remove(&body);
        }
        row
    }

    fn enter(&mut self, body: u64) -> (Slot, Entry) {
        self.last_order += 1;
        let entry = Entry {
            order: self.last_order,
            body,
            identity: Identity::random(),
            stage: Stage::Open,
        };
        let slot = self.journal.table.insert(entry);
        self.last_entered = self.journal.table.revision();
        (slot, entry)
    }
}

fn in_order(journal: &Journal) -> Vec<(Slot, Entry)> {
    let mut rows = journal.table.rows();
    rows.sort_by_key(|(_, entry)| entry.order);
    rows
}

/// `None` for a command that needs no entry: it has an identity, or a key that does the same job.
/// A request needs one in any case, because its route may take no key.
fn fingerprint(delivery: &Delivery) -> Option<u64> {
    if Identity::of(delivery).is_some() {
        return None;
    }
    let message = &delivery.stored.message;
    let (labels, _) = command::parse(&message.body);
    let has_key =
        labels.idempotency_key.is_some() || message.header(KEY_HEADER).is_some_and(is_usable);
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
