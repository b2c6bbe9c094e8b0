//! A journal of identities for commands that have neither a position in a log nor an id.
//!
//! Each is saved before its command is performed, marked before the command is acknowledged, and
//! removed once the broker has confirmed that. One batch is acknowledged at a time, so a new leader
//! is in doubt about one batch at most. The broker's marker usually settles that doubt.

use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::command_identity::CommandIdentity;
use super::paged_table::{PagedTable, Slot};
use crate::bridge::state::State;
use crate::broker::{Commits, DeliveryTag, Receipt, Result, Settlement};

const KIND: &str = "commands";
/// Release 0.1.0 keeps no journal, and writes its instance's name here when it leads.
const LAST_LEADER: &str = "leader";
const KEEPS_A_JOURNAL: &str = "journal";
const LAST_WINDOW: &str = "window";
/// Each batch costs several writes.
const BATCH_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct JournalEntry {
    /// Counts up in the order of delivery.
    pub order: u64,
    /// The body's fingerprint.
    pub body: u64,
    pub identity: CommandIdentity,
    pub stage: EntryStage,
    /// What goes with its acknowledgement.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub marker: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EntryStage {
    Open,
    /// Its result is stored, or it is parked.
    Finished,
    /// Its acknowledgement may have reached the broker.
    Acknowledged,
}

/// What it takes to acknowledge a command.
#[derive(Clone, Copy)]
pub struct AckHandle {
    /// Counts the term's deliveries, from 1.
    pub number: u64,
    pub tag: DeliveryTag,
    pub entry: Option<Slot>,
}

pub struct Journal {
    pub table: PagedTable<JournalEntry>,
    batch: Mutex<Option<Batch>>,
    window: usize,
    /// Covers the results that earlier leaders recorded here.
    receipt: Receipt,
    /// Whether all that the last leader held can be delivered at once. Not if the window has shrunk.
    pub fits_window: bool,
    due_changed: Notify,
}

/// Commands that have a result, and are not acknowledged yet.
struct Batch {
    commands: Vec<(AckHandle, Receipt)>,
    due_at: Instant,
}

impl Journal {
    pub fn load(state: &State, window: usize) -> Result<Self> {
        let table = PagedTable::load(state, KIND)?;
        let last_window = state.get(LAST_WINDOW)?.unwrap_or(window);
        Ok(Self {
            fits_window: table.rows().len().min(last_window) <= window,
            table,
            batch: Mutex::default(),
            window,
            receipt: state.receipt(),
            due_changed: Notify::new(),
        })
    }

    /// Empties the journal if the last leader kept none. That leader may have finished what is
    /// listed, and with such an identity Relay would take a new, equal command for a repeat.
    pub async fn take_over(&self, state: &State) -> Result<()> {
        if self.fits_window && state.get(LAST_WINDOW)? != Some(self.window) {
            state.put(LAST_WINDOW, &self.window).await?;
        }
        if state.get::<String>(LAST_LEADER)?.as_deref() == Some(KEEPS_A_JOURNAL) {
            return Ok(());
        }
        for (slot, _) in self.table.rows() {
            self.table.remove(slot);
        }
        self.table.flush().await;
        state.put(LAST_LEADER, &KEEPS_A_JOURNAL).await
    }

    /// `Some` if the entry's command has a result.
    pub fn result_of(&self, entry: &JournalEntry) -> Option<Receipt> {
        (entry.stage != EntryStage::Open).then_some(self.receipt)
    }

    /// Acknowledges a command: with the next batch if it has an entry, and otherwise now.
    pub fn finish(&self, commits: &Commits, handle: AckHandle, receipt: Receipt) {
        let Some(slot) = handle.entry else {
            return commits.ack(handle.tag, Settlement::Stored(receipt));
        };
        self.table.update(slot, |entry| entry.stage = EntryStage::Finished);
        let mut batch = self.batch.lock();
        let batch = batch.get_or_insert_with(|| {
            self.due_changed.notify_one();
            Batch { commands: Vec::new(), due_at: Instant::now() + BATCH_FOR }
        });
        batch.commands.push((handle, receipt));
        // They take up the window, and must not slow a small one down.
        if batch.commands.len() == self.window.div_ceil(4) {
            batch.due_at = Instant::now();
            self.due_changed.notify_one();
        }
    }

    /// Waits until the batch is to be acknowledged. Cancel-safe.
    pub async fn due(&self) {
        loop {
            let due_at = self.batch.lock().as_ref().map(|batch| batch.due_at);
            let changed = self.due_changed.notified();
            match due_at {
                None => changed.await,
                Some(due_at) if due_at <= Instant::now() => return,
                Some(due_at) => timeout_at(due_at, changed).await.unwrap_or_default(),
            }
        }
    }

    /// Acknowledges the batch as a whole, and removes its entries.
    pub async fn acknowledge(&self, commits: &Commits) -> Result<()> {
        let Some(Batch { commands, .. }) = self.batch.lock().take() else {
            return Ok(());
        };
        let slots = || commands.iter().filter_map(|(handle, _)| handle.entry);
        let marker = uuid::Uuid::new_v4().as_u64_pair().1;
        for slot in slots() {
            self.table.update(slot, |entry| {
                (entry.stage, entry.marker) = (EntryStage::Acknowledged, Some(marker));
            });
        }
        self.table.flush().await;
        let settled = commands.iter().map(|&(it, receipt)| (it.tag, Settlement::Stored(receipt)));
        commits.ack_with_marker(settled.collect(), marker).await?;
        commits.commit().await?;
        slots().for_each(|slot| self.table.remove(slot));
        self.table.flush().await;
        Ok(())
    }
}
