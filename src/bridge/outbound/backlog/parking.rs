//! Parks deliveries: stores them in pages, lists the pages, and only then acknowledges them.

use std::ops::RangeInclusive;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{Instant, timeout_at};

use super::Backlog;
use super::unfinished::{Contents, SealedPage};
use crate::bridge::outbound::command_record::CommandNumber;
use crate::bridge::outbound::journal::AckHandle;
use crate::broker::{Receipt, Result};

/// An unfinished delivery makes a new leader read all later commands and results again, and those
/// results expire.
const PARK_AFTER: Duration = Duration::from_secs(60);
/// A write's deadline includes its wait behind the others, so these must cross a slow link in time.
const ROUND_BYTES: usize = 2 * 1024 * 1024;

/// One round of parking runs at a time.
pub struct Parker<'a> {
    backlog: &'a Backlog,
    /// The pages whose deliveries have been handed out for acknowledgement.
    listed: Vec<RangeInclusive<CommandNumber>>,
}

impl<'a> Parker<'a> {
    pub fn new(backlog: &'a Backlog) -> Self {
        Self { backlog, listed: Vec::new() }
    }

    /// Waits until there is something to park. Cancel-safe.
    pub async fn due(&self) {
        let backlog = self.backlog;
        loop {
            let changed = backlog.may_need_parking.notified();
            match self.due_at().filter(|_| backlog.can_park()) {
                None => changed.await,
                Some(due_at) if due_at <= Instant::now() => return,
                Some(due_at) => timeout_at(due_at, changed).await.unwrap_or_default(),
            }
        }
    }

    fn due_at(&self) -> Option<Instant> {
        let cancelled = self.backlog.cancelled.lock().newest;
        let unfinished = self.backlog.unfinished.lock();
        let (&number, oldest) = unfinished.delivered.first_key_value()?;
        let is_urgent = number <= cancelled || self.backlog.is_filling_up(&unfinished);
        Some(if is_urgent { oldest.read_at } else { oldest.read_at + PARK_AFTER })
    }

    /// Parks the oldest deliveries, and returns them to be acknowledged. The pages are not listed
    /// before `settled` has resolved.
    pub async fn park(
        &mut self,
        settled: impl Future<Output = Result<()>>,
    ) -> Result<Vec<(AckHandle, Receipt)>> {
        let backlog = self.backlog;
        let Some(store) = &backlog.store else {
            return Ok(Vec::new());
        };
        let pages = self.seal();
        let stored = try_join_all(pages.iter().map(|page| store.put(page.order, &page.records)));
        let (stored, ()) = tokio::try_join!(biased; stored, settled)?;

        let mut parked = Vec::new();
        for (sealed, (address, receipt)) in pages.iter().zip(stored) {
            // A successor takes listed commands for earlier than all redelivered ones.
            backlog.manifest.order_next_insert().await;
            let mut unfinished = backlog.unfinished.lock();
            if let Some(page) = unfinished.pages.get_mut(&sealed.first) {
                let slot = backlog.manifest.insert(page.entry(address.clone()));
                page.contents = Contents::Listed(slot, address);
            }
            self.listed.push(sealed.first..=sealed.last);
            parked.extend(sealed.handles.iter().map(|&handle| (handle, receipt)));
        }
        backlog.save().await;
        *backlog.sealed.lock() = (0, 0);
        backlog.room_made.notify_one();
        Ok(parked)
    }

    fn seal(&self) -> Vec<SealedPage> {
        let mut unfinished = self.backlog.unfinished.lock();
        let (mut pages, mut sealed) = (Vec::new(), self.backlog.sealed.lock());
        while sealed.1 < ROUND_BYTES
            && let Some(page) = unfinished.seal()
        {
            *sealed = (sealed.0 + page.handles.len(), sealed.1 + page.bytes);
            pages.push(page);
        }
        pages
    }

    /// The broker has confirmed the acknowledgement of all that [`Self::park`] has returned.
    pub fn note_commit(&mut self) {
        if let Some(&newest) = self.listed.last().map(RangeInclusive::end) {
            self.backlog.note_acknowledged(self.listed.drain(..).map(|page| *page.start()));
            self.backlog.parked_until.set(newest);
        }
    }
}
