//! The identities of commands that have neither a place in a log nor an id.
//!
//! Each is saved before its command is performed, marked as finished before the command is
//! acknowledged, and removed once the broker has confirmed that. One batch is acknowledged at a
//! time, so a new leader is in doubt about one batch at most.

use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::identity::Identity;
use super::table::{Slot, Table};
use crate::broker::{Commits, DeliveryTag, Receipt, Result};
use crate::state::State;

const KIND: &str = "commands";
/// Release 0.1.0 keeps no journal, and writes its instance's name here when it leads.
const LAST_LEADER: &str = "leader";
const KEEPS_A_JOURNAL: &str = "journal";
const LAST_WINDOW: &str = "window";
const GATHER_FOR: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Entry {
    /// Counts up in the order of delivery.
    pub order: u64,
    /// The body's fingerprint.
    pub body: u64,
    pub identity: Identity,
    /// It has a result, and may have been acknowledged.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub finished: bool,
}

/// What it takes to acknowledge a command.
#[derive(Clone, Copy)]
pub struct Handle {
    /// Counts the term's deliveries, from 1.
    pub number: u64,
    pub tag: DeliveryTag,
    pub entry: Option<Slot>,
}

pub struct Journal {
    pub table: Table<Entry>,
    /// Have a result, and are not acknowledged yet.
    finished: Mutex<Vec<(Handle, Receipt)>>,
    window: usize,
    /// Whether all that the last leader held can be delivered at once. Not if the window has shrunk.
    pub fits_window: bool,
    batch_begun: Notify,
    batch_filled: Notify,
}

impl Journal {
    pub fn load(state: &State, window: usize) -> Result<Self> {
        let table = Table::load(state, KIND)?;
        let last_window = state.get(LAST_WINDOW)?.unwrap_or(window);
        Ok(Self {
            fits_window: table.rows().len().min(last_window) <= window,
            table,
            finished: Mutex::default(),
            window,
            batch_begun: Notify::new(),
            batch_filled: Notify::new(),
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

    /// Acknowledges a command, now or with the next batch. One without an entry waits for those
    /// that finished before it, or a successor could repeat them after it.
    pub fn finish(&self, commits: &Commits, handle: Handle, receipt: Receipt) {
        let mut finished = self.finished.lock();
        if handle.entry.is_none() && finished.is_empty() {
            return commits.ack(handle.tag, receipt);
        }
        finished.push((handle, receipt));
        self.batch_begun.notify_one();
        // They take up the window, and must not slow a small one down.
        if finished.len() * 4 >= self.window {
            self.batch_filled.notify_one();
        }
    }

    /// Waits until a batch is worth acknowledging.
    pub async fn due(&self) {
        while self.finished.lock().is_empty() {
            self.batch_begun.notified().await;
        }
        timeout(GATHER_FOR, self.batch_filled.notified()).await.ok();
    }

    /// Acknowledges what is finished. Returns the entries to remove after the next commit.
    pub async fn acknowledge(&self, commits: &Commits) -> Vec<Slot> {
        let mut batch = self.finished.lock().clone();
        if batch.is_empty() {
            return Vec::new();
        }
        batch.sort_by_key(|(handle, _)| handle.number);
        let slots: Vec<_> = batch
            .iter()
            .filter_map(|(handle, _)| handle.entry)
            .collect();
        for &slot in &slots {
            self.table.update(slot, |entry| entry.finished = true);
        }
        self.table.flush().await;
        self.finished.lock().drain(..batch.len());
        for (handle, receipt) in batch {
            commits.ack(handle.tag, receipt);
        }
        slots
    }

    /// Returns once the entries are gone from the broker.
    pub async fn remove(&self, slots: &[Slot]) {
        for &slot in slots {
            self.table.remove(slot);
        }
        if !slots.is_empty() {
            self.table.flush().await;
        }
    }
}
