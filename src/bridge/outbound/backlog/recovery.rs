//! Takes over the pages of earlier leaders, and recognises parked commands that are delivered again.
//!
//! That happens if a leader is lost between listing a page and acknowledging its commands.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::task::coop::consume_budget;
use tokio::time::Instant;
use tracing::{info, warn};

use super::Backlog;
use super::manifest::{ManifestEntry, Progress};
use super::page::Records;
use crate::bridge::outbound::command_identity::CommandIdentity;
use crate::bridge::outbound::command_record::{CommandNumber, CommandRecord};
use crate::bridge::outbound::paged_table::Slot;
use crate::bridge::term::Term;
use crate::broker::{BrokerError, Offsets, Result, SeekPosition};

const FETCHES_AT_ONCE: usize = 4;
/// Without a log, a command that has not come again by now was acknowledged.
const EXPECT_FOR: Duration = Duration::from_secs(120);

/// A command that an earlier leader has parked.
pub struct Recovered {
    pub number: CommandNumber,
    pub record: Arc<CommandRecord>,
}

pub struct Recovery<'a> {
    term: &'a Term,
    backlog: &'a Backlog,
    expected: Mutex<ExpectedCopies>,
    began_at: Instant,
}

/// The parked commands that may be delivered again.
#[derive(Default)]
struct ExpectedCopies {
    counts: HashMap<CommandIdentity, usize>,
    /// Their pages.
    pages: Vec<CommandNumber>,
    /// On a log, past the last of them.
    until: Offsets,
}

impl<'a> Recovery<'a> {
    pub fn new(term: &'a Term, backlog: &'a Backlog) -> Self {
        Self { term, backlog, expected: Mutex::default(), began_at: Instant::now() }
    }

    /// Calls `each` with every parked command, finished or not, in order. `committed` is where the
    /// subscription starts.
    pub async fn read(&self, committed: &Offsets, mut each: impl FnMut(Recovered)) -> Result<()> {
        let (term, mut entries) = (self.term, self.backlog.manifest.rows());
        if entries.is_empty() {
            return Ok(());
        }
        let Some(store) = &self.backlog.store else {
            return Err(BrokerError::setup(
                format!(
                    "commands are parked in {}, which is unusable",
                    term.destinations().backlog
                ),
                "Restore it and its permissions, as `relay-bridge check --requirements` prints them.",
            ));
        };
        let end = term.session.offsets(&term.destinations().commands, SeekPosition::End).await?;
        entries.sort_by_key(|(_, entry)| entry.order);
        let fetch = |(slot, entry): (Slot, ManifestEntry)| async move {
            let records = store.fetch(&entry.address, entry.progress.0.len()).await?;
            Ok::<_, BrokerError>((slot, entry, records))
        };
        let (mut pages, mut lost) = (stream::iter(entries).map(fetch).buffered(FETCHES_AT_ONCE), 0);
        while let Some((slot, mut entry, records)) = pages.try_next().await? {
            if records.is_none() {
                lost += entry.progress.unfinished() as u64;
                entry.progress.0.fill(Progress::Finished);
            }
            let records = records.unwrap_or_default();
            let first = self.inherit(slot, entry, &records, (committed, &end));
            for (number, record) in (first..).zip(records.iter().cloned()) {
                if self.backlog.progress(number) == Progress::Cancelled {
                    self.backlog.cancelled.lock().without_result.push(number);
                }
                each(Recovered { number, record });
                self.backlog.parked_until.set(number);
                // The lease is renewed on this thread too.
                consume_budget().await;
            }
        }
        self.backlog.progress_made.notify_one();
        info!(commands = self.backlog.count_parked(), "took the parked commands over");
        if lost > 0 {
            term.metrics.commands_removed.inc_by(lost);
            let fix = "Find the retention, limit or purge that did it, and publish again the \
                       commands that have no result.";
            warn!(count = lost, fix, "the broker removed commands while they were parked");
        }
        Ok(())
    }

    fn inherit(
        &self,
        slot: Slot,
        mut entry: ManifestEntry,
        records: &Records,
        (committed, end): (&Offsets, &Offsets),
    ) -> CommandNumber {
        let (mut expected, mut is_expected) = (self.expected.lock(), false);
        for record in records.iter() {
            // Offsets decide on a log, which may have gone back since the acknowledgement.
            match record.log_position.map(|it| it.position) {
                Some(at) => {
                    let unread = committed.offset(at.partition)..end.offset(at.partition);
                    if !unread.contains(&at.offset) {
                        continue;
                    }
                    expected.until.advance_past(at);
                }
                None if entry.acknowledged => continue,
                None => {}
            }
            *expected.counts.entry(record.redelivery_key()).or_default() += 1;
            is_expected = true;
        }
        entry.acknowledged = !is_expected;
        let first = self.backlog.unfinished.lock().inherit(slot, entry);
        expected.pages.extend(is_expected.then_some(first));
        first
    }

    /// Whether a delivery is a copy of a parked command.
    pub fn is_parked(&self, record: &CommandRecord, may_be_repeat: bool) -> bool {
        let mut expected = self.expected.lock();
        // Redeliveries come first.
        if !may_be_repeat {
            expected.counts = HashMap::new();
        }
        if expected.counts.is_empty() {
            return false;
        }
        let key = record.redelivery_key();
        let Some(count) = expected.counts.remove(&key) else {
            return false;
        };
        expected.counts.extend((count > 1).then_some((key, count - 1)));
        true
    }

    /// Whether the next commit will cover every copy of a parked command. Only without a log.
    pub fn has_seen_every_copy(&self) -> bool {
        let expected = self.expected.lock();
        let has_seen = expected.counts.is_empty() || self.began_at.elapsed() >= EXPECT_FOR;
        !self.term.session.has_log() && !expected.pages.is_empty() && has_seen
    }

    /// `had_seen_every_copy` is from before the commit.
    pub fn note_commit(&self, committed: &Offsets, had_seen_every_copy: bool) {
        let mut expected = self.expected.lock();
        let has_passed = self.term.session.has_log() && committed.reaches(&expected.until);
        if has_passed {
            expected.counts = HashMap::new();
        }
        if (has_passed || had_seen_every_copy) && !expected.pages.is_empty() {
            self.backlog.note_acknowledged(expected.pages.drain(..));
        }
    }
}
