//! A table that is saved in the broker's state a page at a time, for the next leader.
//!
//! Changes that are made while one write is on its way go together in the next. A write of several
//! pages is not atomic.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::bridge::state::{self, State};
use crate::broker::{BrokerError, Result};
use crate::util::watched::Watched;

const ROWS_PER_PAGE: usize = 64;

/// Where a row is. The lowest free slot is used first, because a state key cannot be deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(usize);

/// Counts the changes to a table.
pub type TableRevision = u64;

pub struct PagedTable<T> {
    kind: &'static str,
    rows: Mutex<Rows<T>>,
    changed: Notify,
    saved: Watched<TableRevision>,
}

struct Rows<T> {
    slots: Vec<Option<T>>,
    free: BTreeSet<usize>,
    unsaved_pages: BTreeSet<usize>,
    revision: TableRevision,
    /// The page of the last inserted row, and the revision after it.
    last_insert: (usize, TableRevision),
}

#[derive(Serialize, Deserialize)]
struct TablePage<R> {
    page: u16,
    rows: R,
}

impl<T: Clone + Serialize + DeserializeOwned> PagedTable<T> {
    /// Reads the values whose keys start with `kind`.
    pub fn load(state: &State, kind: &'static str) -> Result<Self> {
        let mut slots = Vec::new();
        for TablePage { page, mut rows } in state.take_all::<TablePage<Vec<Option<T>>>>(kind)? {
            let first = usize::from(page) * ROWS_PER_PAGE;
            rows.resize(ROWS_PER_PAGE, None);
            slots.resize(slots.len().max(first + ROWS_PER_PAGE), None);
            slots[first..first + ROWS_PER_PAGE].clone_from_slice(&rows);
        }
        let rows = Rows {
            free: (0..slots.len()).filter(|&at| slots[at].is_none()).collect(),
            unsaved_pages: BTreeSet::new(),
            revision: 0,
            last_insert: (0, 0),
            slots,
        };
        Ok(Self { kind, rows: Mutex::new(rows), changed: Notify::new(), saved: Watched::default() })
    }

    pub fn rows(&self) -> Vec<(Slot, T)> {
        let rows = self.rows.lock();
        let slots = rows.slots.iter().enumerate();
        slots.filter_map(|(at, row)| Some((Slot(at), row.clone()?))).collect()
    }

    pub fn insert(&self, row: T) -> Slot {
        let mut rows = self.rows.lock();
        let at = rows.free.pop_first().unwrap_or_else(|| {
            rows.slots.push(None);
            rows.slots.len() - 1
        });
        rows.slots[at] = Some(row);
        self.note_change(&mut rows, at);
        rows.last_insert = (at / ROWS_PER_PAGE, rows.revision);
        Slot(at)
    }

    /// Waits until a row that is inserted now cannot be saved without the last one.
    pub async fn order_next_insert(&self) {
        let (next, (page, revision)) = {
            let rows = self.rows.lock();
            (rows.free.first().copied().unwrap_or(rows.slots.len()), rows.last_insert)
        };
        if next / ROWS_PER_PAGE != page {
            self.saved(revision).await;
        }
    }

    pub fn is_empty(&self) -> bool {
        let rows = self.rows.lock();
        rows.free.len() == rows.slots.len()
    }

    pub fn update(&self, Slot(at): Slot, change: impl FnOnce(&mut T)) {
        let mut rows = self.rows.lock();
        if let Some(row) = &mut rows.slots[at] {
            change(row);
            self.note_change(&mut rows, at);
        }
    }

    pub fn remove(&self, Slot(at): Slot) {
        let mut rows = self.rows.lock();
        rows.slots[at] = None;
        rows.free.insert(at);
        self.note_change(&mut rows, at);
    }

    fn note_change(&self, rows: &mut Rows<T>, at: usize) {
        rows.unsaved_pages.insert(at / ROWS_PER_PAGE);
        rows.revision += 1;
        self.changed.notify_one();
    }

    pub fn revision(&self) -> TableRevision {
        self.rows.lock().revision
    }

    /// Waits until the broker holds the changes up to `revision`.
    pub async fn saved(&self, revision: TableRevision) {
        let is_saved = |saved: &_| (*saved >= revision).then_some(());
        self.saved.wait_for(is_saved).await;
    }

    /// Waits until the broker holds the changes so far.
    pub async fn flush(&self) {
        self.saved(self.revision()).await;
    }

    /// The table's only writer. Runs until a write fails.
    pub async fn keep_saving(&self, state: &State) -> BrokerError {
        loop {
            self.changed.notified().await;
            let (revision, pages) = self.take_unsaved();
            let writes = pages.iter().map(|(key, page)| state.save(key, page.clone()));
            if let Err(error) = try_join_all(writes).await {
                return error;
            }
            self.saved.set(revision);
        }
    }

    fn take_unsaved(&self) -> (TableRevision, Vec<(String, Bytes)>) {
        let mut rows = self.rows.lock();
        let pages = std::mem::take(&mut rows.unsaved_pages).into_iter().map(|page| {
            let slots = rows.slots.chunks(ROWS_PER_PAGE).nth(page).unwrap_or_default();
            let used = slots.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
            let value = TablePage { page: page as u16, rows: &slots[..used] };
            (format!("{}.{page}", self.kind), state::encode(&value))
        });
        (rows.revision, pages.collect())
    }
}
