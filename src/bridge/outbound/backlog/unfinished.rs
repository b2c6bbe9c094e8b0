//! Where each unfinished command is: in an unacknowledged delivery, or in a page.
//!
//! Deliveries are parked oldest first, so every parked command precedes every delivered one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::manifest::{ManifestEntry, PageAddress, PageProgress, Progress};
use super::page::{self, Records};
use crate::bridge::outbound::command_record::{CommandNumber, CommandRecord};
use crate::bridge::outbound::journal::AckHandle;
use crate::bridge::outbound::paged_table::Slot;

#[derive(Default)]
pub struct Unfinished {
    last_number: CommandNumber,
    pub last_order: u64,
    pub delivered: BTreeMap<CommandNumber, Delivered>,
    pub delivered_bytes: usize,
    /// By the number of their first command.
    pub pages: BTreeMap<CommandNumber, Page>,
    /// The pages that differ from their entry in the manifest.
    pub unsaved: BTreeSet<CommandNumber>,
    pub parked: usize,
}

pub struct Delivered {
    record: Arc<CommandRecord>,
    handle: AckHandle,
    progress: Progress,
    pub read_at: Instant,
}

pub struct Page {
    pub order: u64,
    /// Each command's number, less that of the first. Empty if they follow one another.
    numbers: Vec<u32>,
    pub progress: PageProgress,
    pub contents: Contents,
    pub acknowledged: bool,
}

#[derive(Clone)]
pub enum Contents {
    /// On their way to the broker.
    Sealed(Records),
    Listed(Slot, PageAddress),
}

/// A page to be stored, and the deliveries to acknowledge afterwards.
pub struct SealedPage {
    pub first: CommandNumber,
    pub last: CommandNumber,
    pub order: u64,
    pub records: Records,
    pub handles: Vec<AckHandle>,
    pub bytes: usize,
}

pub enum Location<'a> {
    Delivered(&'a Arc<CommandRecord>),
    /// The page's first number, the page, and the command's index in it.
    Parked(CommandNumber, &'a Page, usize),
}

impl Page {
    pub fn entry(&self, address: PageAddress) -> ManifestEntry {
        let Self { order, acknowledged, .. } = *self;
        ManifestEntry { order, address, progress: self.progress.clone(), acknowledged }
    }
}

impl Unfinished {
    pub fn deliver(&mut self, record: Arc<CommandRecord>, handle: AckHandle) -> CommandNumber {
        self.last_number += 1;
        self.delivered_bytes += record.size();
        let (progress, read_at) = (Progress::Waiting, Instant::now());
        self.delivered.insert(self.last_number, Delivered { record, handle, progress, read_at });
        self.last_number
    }

    /// Takes over an earlier leader's page, and returns the number of its first command.
    pub fn inherit(&mut self, slot: Slot, entry: ManifestEntry) -> CommandNumber {
        let ManifestEntry { order, address, progress, acknowledged } = entry;
        let (first, count) = (self.last_number + 1, progress.0.len());
        self.last_number += count.max(1) as u64;
        self.last_order = order;
        self.parked += progress.unfinished();
        let (numbers, contents) = (Vec::new(), Contents::Listed(slot, address));
        self.pages.insert(first, Page { order, numbers, progress, contents, acknowledged });
        self.unsaved.insert(first);
        first
    }

    /// Moves the oldest deliveries to a new page.
    pub fn seal(&mut self) -> Option<SealedPage> {
        let first = *self.delivered.keys().next()?;
        let (mut numbers, mut progress) = (Vec::new(), Vec::new());
        let (mut records, mut handles, mut bytes, mut last) = (Vec::new(), Vec::new(), 0, first);
        while records.len() < page::MAX_COMMANDS
            && let Some(oldest) = self.delivered.first_entry()
            && let Ok(number) = u32::try_from(oldest.key() - first)
            && (records.is_empty() || bytes + oldest.get().record.size() <= page::MAX_BYTES)
        {
            last = *oldest.key();
            let delivered = oldest.remove();
            bytes += delivered.record.size();
            numbers.push(number);
            progress.push(delivered.progress);
            records.push(delivered.record);
            handles.push(delivered.handle);
        }
        if last - first + 1 == numbers.len() as u64 {
            numbers = Vec::new();
        }
        self.delivered_bytes -= bytes;
        self.parked += records.len();
        self.last_order += 1;
        let (order, records) = (self.last_order, Records::from(records));
        let (progress, contents) = (PageProgress(progress), Contents::Sealed(records.clone()));
        self.pages.insert(first, Page { order, numbers, progress, contents, acknowledged: false });
        Some(SealedPage { first, last, order, records, handles, bytes })
    }

    /// `None` once the command is finished.
    pub fn locate(&self, number: CommandNumber) -> Option<Location<'_>> {
        if let Some(delivered) = self.delivered.get(&number) {
            return Some(Location::Delivered(&delivered.record));
        }
        let (&first, page) = self.pages.range(..=number).next_back()?;
        let index = match u32::try_from(number - first).ok()? {
            distance if page.numbers.is_empty() => distance as usize,
            distance => page.numbers.binary_search(&distance).ok()?,
        };
        (*page.progress.0.get(index)? != Progress::Finished)
            .then_some(Location::Parked(first, page, index))
    }

    pub fn progress(&self, number: CommandNumber) -> Progress {
        match self.locate(number) {
            Some(Location::Delivered(_)) => self.delivered[&number].progress,
            Some(Location::Parked(_, page, index)) => page.progress.0[index],
            None => Progress::Finished,
        }
    }

    /// Returns the handle of a delivery that is now finished. A page keeps those of its commands.
    pub fn set_progress(&mut self, number: CommandNumber, progress: Progress) -> Option<AckHandle> {
        match self.locate(number)? {
            Location::Delivered(_) if progress == Progress::Finished => {
                let delivered = self.delivered.remove(&number)?;
                self.delivered_bytes -= delivered.record.size();
                return Some(delivered.handle);
            }
            Location::Delivered(_) => self.delivered.get_mut(&number)?.progress = progress,
            Location::Parked(first, _, index) => {
                self.pages.get_mut(&first)?.progress.0[index] = progress;
                self.unsaved.insert(first);
                self.parked -= usize::from(progress == Progress::Finished);
            }
        }
        None
    }
}
