//! Holds every unfinished command, so that the bridge can always read on.
//!
//! A command starts as an unacknowledged delivery, and most finish that way. When many wait, or one
//! waits for long, they are *parked*: copied to pages in the backlog's destination, and then
//! acknowledged. A parked command's body is fetched again when its turn comes.

mod cleanup;
mod manifest;
mod page;
mod page_store;
mod parking;
mod recovery;
mod unfinished;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use self::cleanup::Cleanup;
pub use self::manifest::Progress;
use self::manifest::{KIND, ManifestEntry};
use self::page_store::PageStore;
pub use self::parking::Parker;
pub use self::recovery::{Recovered, Recovery};
use self::unfinished::{Contents, Location, Unfinished};
use super::command_record::{CommandNumber, CommandRecord};
use super::journal::AckHandle;
use super::paged_table::PagedTable;
use crate::bridge::term::Term;
use crate::broker::{BrokerError, Result};
use crate::util::watched::Watched;

/// With parking, a wider window would only take memory.
const MAX_PULLED: usize = 2000;
/// A broker without a log pushes the whole window, whatever the commands' size.
const MAX_PUSHED: usize = 500;
/// Bounds the deliveries by size, as the window does by number. With no parking, they need more.
const WINDOW_BYTES: usize = 8 * 1024 * 1024;
const WINDOW_BYTES_WITHOUT_PARKING: usize = 64 * 1024 * 1024;
/// Each takes about 60 bytes of memory.
const MAX_PARKED: usize = 4_000_000;
const SAVE_PROGRESS_EVERY: Duration = Duration::from_secs(1);

pub struct Backlog {
    /// How many deliveries may be unacknowledged.
    pub window: usize,
    has_log: bool,
    store: Option<Arc<PageStore>>,
    manifest: PagedTable<ManifestEntry>,
    unfinished: Mutex<Unfinished>,
    /// The deliveries that are sealed in a page and not yet acknowledged, and their size.
    sealed: Mutex<(usize, usize)>,
    /// Every command up to this one is finished, or in a listed page and acknowledged.
    parked_until: Watched<CommandNumber>,
    cancelled: Mutex<Cancellations>,
    cleanup: Cleanup,
    may_need_parking: Notify,
    room_made: Notify,
    progress_made: Notify,
}

#[derive(Default)]
struct Cancellations {
    /// Only a page can record a cancellation, so all up to this one must be parked.
    newest: CommandNumber,
    without_result: Vec<CommandNumber>,
}

impl Backlog {
    /// It is empty until [`Recovery`] has read the pages that earlier leaders left.
    pub async fn open(term: &Term) -> Result<Self> {
        let (store, window) = (PageStore::open(term).await?, term.config.outbound.window);
        let max_window = if term.session.has_log() { MAX_PULLED } else { MAX_PUSHED };
        Ok(Self {
            window: if store.is_some() { window.min(max_window) } else { window },
            has_log: term.session.has_log(),
            store: store.map(Arc::new),
            manifest: PagedTable::load(&term.state, KIND)?,
            unfinished: Mutex::default(),
            sealed: Mutex::default(),
            parked_until: Watched::default(),
            cancelled: Mutex::default(),
            cleanup: Cleanup::default(),
            may_need_parking: Notify::new(),
            room_made: Notify::new(),
            progress_made: Notify::new(),
        })
    }

    pub fn can_park(&self) -> bool {
        self.store.is_some()
    }

    pub fn has_pages(&self) -> bool {
        !self.manifest.is_empty()
    }

    pub fn count_parked(&self) -> usize {
        self.unfinished.lock().parked
    }

    pub fn has_room(&self) -> bool {
        let (unfinished, (sealed, sealed_bytes)) = (self.unfinished.lock(), *self.sealed.lock());
        let max_bytes = if self.can_park() { WINDOW_BYTES } else { WINDOW_BYTES_WITHOUT_PARKING };
        unfinished.delivered.len() + sealed < self.window
            && unfinished.delivered_bytes + sealed_bytes < max_bytes
            && unfinished.parked < MAX_PARKED
    }

    /// Waits until [`Self::has_room`] may have changed. Cancel-safe.
    pub async fn room_made(&self) {
        self.room_made.notified().await;
    }

    pub fn add(&self, record: Arc<CommandRecord>, handle: AckHandle) -> CommandNumber {
        let mut unfinished = self.unfinished.lock();
        let number = unfinished.deliver(record, handle);
        if unfinished.delivered.len() == 1 || self.is_filling_up(&unfinished) {
            self.may_need_parking.notify_one();
        }
        number
    }

    /// `None` if the command has been finished meanwhile.
    pub async fn record(&self, number: CommandNumber) -> Result<Option<Arc<CommandRecord>>> {
        let (contents, index, count) = match self.unfinished.lock().locate(number) {
            None => return Ok(None),
            Some(Location::Delivered(record)) => return Ok(Some(record.clone())),
            Some(Location::Parked(_, page, index)) => {
                (page.contents.clone(), index, page.progress.0.len())
            }
        };
        let records = match (contents, &self.store) {
            (Contents::Sealed(records), _) => Some(records),
            (Contents::Listed(_, address), Some(store)) => {
                if index == 0 {
                    self.prefetch_after(number, store);
                }
                store.get(&address, count).await?
            }
            (Contents::Listed(..), None) => None,
        };
        match records {
            // The next term counts what is lost, and goes on without it.
            None if self.progress(number) != Progress::Finished => Err(BrokerError::setup(
                "the broker has removed commands that were parked",
                "Let no retention, limit or purge remove anything from the backlog.",
            )),
            records => Ok(records.and_then(|records| records.get(index).cloned())),
        }
    }

    /// Pages are mostly needed in order, and a lane would otherwise stand still for each fetch.
    fn prefetch_after(&self, number: CommandNumber, store: &Arc<PageStore>) {
        if let Some((_, next)) = self.unfinished.lock().pages.range(number + 1..).next()
            && let Contents::Listed(_, address) = &next.contents
            && next.progress.unfinished() > 1
        {
            let (store, address, count) = (store.clone(), address.clone(), next.progress.0.len());
            tokio::spawn(async move { store.get(&address, count).await });
        }
    }

    /// Whether two commands are in one page.
    pub fn share_a_page(&self, one: CommandNumber, other: CommandNumber) -> bool {
        let unfinished = self.unfinished.lock();
        let page = |number| unfinished.pages.range(..=number).next_back().map(|(first, _)| first);
        page(one) == page(other)
    }

    pub fn progress(&self, number: CommandNumber) -> Progress {
        self.unfinished.lock().progress(number)
    }

    /// From now on the command cannot be cancelled. Returns false if it has been.
    pub fn start(&self, number: CommandNumber) -> bool {
        self.advance(number, Progress::Started) || self.progress(number) == Progress::Started
    }

    /// Relay has refused every request for the command so far, so it can be cancelled again.
    pub fn undo_start(&self, number: CommandNumber) {
        self.set_progress(number, Progress::Waiting);
    }

    /// Returns false if the command has started.
    pub fn cancel(&self, number: CommandNumber) -> bool {
        let is_cancelled = self.advance(number, Progress::Cancelled);
        if is_cancelled {
            let (parked, mut cancelled) = (self.count_parked(), self.cancelled.lock());
            // Growing by doubling would briefly take three times the memory.
            if cancelled.without_result.len() == MAX_PULLED {
                cancelled.without_result.reserve_exact(parked);
            }
            cancelled.newest = cancelled.newest.max(number);
            cancelled.without_result.push(number);
            self.may_need_parking.notify_one();
        }
        is_cancelled
    }

    /// Moves a command that is waiting on to `progress`.
    fn advance(&self, number: CommandNumber, progress: Progress) -> bool {
        let is_waiting = self.progress(number) == Progress::Waiting;
        if is_waiting {
            self.set_progress(number, progress);
        }
        is_waiting
    }

    /// The command has a result. Returns what it takes to acknowledge it, unless it is parked.
    pub fn finish(&self, number: CommandNumber) -> Option<AckHandle> {
        self.room_made.notify_one();
        self.set_progress(number, Progress::Finished)
    }

    fn set_progress(&self, number: CommandNumber, progress: Progress) -> Option<AckHandle> {
        let mut unfinished = self.unfinished.lock();
        let handle = unfinished.set_progress(number, progress);
        if !unfinished.unsaved.is_empty() {
            self.progress_made.notify_one();
        }
        handle
    }

    /// The commands that were cancelled since the last call, in order.
    pub fn take_cancelled(&self) -> Vec<CommandNumber> {
        let mut numbers = std::mem::take(&mut self.cancelled.lock().without_result);
        numbers.sort_unstable();
        numbers
    }

    /// Waits until no crash can undo the cancellations so far.
    pub async fn save_cancellations(&self) {
        let newest = self.cancelled.lock().newest;
        self.save_parked(newest).await;
    }

    /// Waits until the broker holds the progress of a command that is parked, or is about to be.
    pub async fn save_parked(&self, number: CommandNumber) {
        self.parked_until.wait_for(|&until| (until >= number).then_some(())).await;
        self.save().await;
    }

    /// Waits until the broker holds the progress of all listed pages, and unlists the finished ones.
    pub async fn save(&self) {
        self.update_manifest();
        self.manifest.flush().await;
    }

    fn update_manifest(&self) {
        let mut unfinished = self.unfinished.lock();
        for first in std::mem::take(&mut unfinished.unsaved) {
            let Some(page) = unfinished.pages.get(&first) else { continue };
            let Contents::Listed(slot, address) = page.contents.clone() else { continue };
            let is_finished = page.progress.unfinished() == 0;
            if is_finished && let Some(store) = &self.store {
                store.uncache(&address);
            }
            // Until then, only the page can tell that a redelivered command is finished.
            if is_finished && page.acknowledged {
                unfinished.pages.remove(&first);
                self.manifest.remove(slot);
                self.cleanup.add(address);
            } else {
                self.manifest.update(slot, |entry| *entry = page.entry(address));
            }
        }
    }

    /// The commands of these pages will not be delivered again.
    fn note_acknowledged(&self, pages: impl Iterator<Item = CommandNumber>) {
        let mut unfinished = self.unfinished.lock();
        for first in pages {
            unfinished.pages.entry(first).and_modify(|page| page.acknowledged = true);
            unfinished.unsaved.insert(first);
            self.progress_made.notify_one();
        }
        drop(unfinished);
        // Until this is saved, a successor could take an equal new command for a redelivery.
        if !self.has_log {
            self.update_manifest();
        }
    }

    /// Saves the manifest. Runs until a write fails.
    pub async fn maintain(&self, term: &Term) -> BrokerError {
        let keep_updating = async {
            loop {
                self.progress_made.notified().await;
                sleep(SAVE_PROGRESS_EVERY).await;
                self.update_manifest();
            }
        };
        tokio::select! {
            biased;
            error = self.manifest.keep_saving(&term.state) => error,
            never = keep_updating => never,
        }
    }

    /// Removes the blobs of finished pages. Runs until a call fails.
    pub async fn clean_up(&self) -> BrokerError {
        self.cleanup.run(self.store.as_deref(), &self.manifest).await
    }

    /// Saves all progress, and hands the pages over to the next leader.
    pub async fn close(&self) {
        self.save().await;
        if let Some(store) = &self.store {
            store.close().await;
        }
    }

    fn is_filling_up(&self, unfinished: &Unfinished) -> bool {
        unfinished.delivered.len() >= self.window.div_ceil(2)
            || unfinished.delivered_bytes >= WINDOW_BYTES / 2
    }
}
