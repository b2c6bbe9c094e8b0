//! Stores pages as blobs, and keeps the last few that were used in memory.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::manifest::PageAddress;
use super::page::{self, Records};
use crate::bridge::term::Term;
use crate::broker::{BlobAddress, BlobStore, BrokerError, Receipt, Result, Session};

const MAX_BLOB_BYTES: usize = 512 * 1024;
/// What the contract reserves of a destination's size limit.
const BLOB_OVERHEAD: usize = 1024;
/// Agents work through different pages, so there are two more for each, up to the maximum.
const MIN_CACHED: usize = 12;
const MAX_CACHED: usize = 512;

/// Those who want one page share one fetch.
type CachedPage = Arc<OnceCell<Option<Records>>>;

pub struct PageStore {
    session: Session,
    blobs: Arc<dyn BlobStore>,
    blob_bytes: usize,
    /// Starts the ids of this term's pages.
    id_prefix: String,
    /// The least recently used first.
    cache: Mutex<VecDeque<(String, CachedPage)>>,
    max_cached: usize,
}

impl PageStore {
    /// `None` if the bridge runs without a backlog destination.
    pub async fn open(term: &Term) -> Result<Option<Self>> {
        let (session, destination) = (&term.session, &term.destinations().backlog);
        if !session.serves(destination) {
            return Ok(None);
        }
        let size_limit = session.publisher().size_limit(destination)?;
        Ok(Some(Self {
            blobs: session.call(session.blob_storage().open_blobs(destination)).await?,
            session: session.clone(),
            blob_bytes: size_limit.saturating_sub(BLOB_OVERHEAD).clamp(1, MAX_BLOB_BYTES),
            id_prefix: format!("{:016x}", uuid::Uuid::new_v4().as_u64_pair().1),
            cache: Mutex::default(),
            max_cached: (MIN_CACHED + 2 * term.registry.agents().len()).min(MAX_CACHED),
        }))
    }

    pub async fn put(&self, order: u64, records: &Records) -> Result<(PageAddress, Receipt)> {
        let (id, page) = (format!("{}-{order}", self.id_prefix), page::encode(records));
        let pieces = page.chunks(self.blob_bytes).enumerate().map(async |(piece, bytes)| {
            let id = PageAddress::blob_id(&id, piece);
            self.call(self.blobs.put(&id, page.slice_ref(bytes))).await
        });
        let (offsets, receipts): (_, Vec<_>) = try_join_all(pieces).await?.into_iter().unzip();
        let receipt = *receipts.first().ok_or_else(|| page::damaged(&id))?;
        // The oldest pages are needed first, so a new one takes the place of none.
        let mut cache = self.cache.lock();
        if cache.len() < MIN_CACHED && records.len() > 1 {
            cache.push_front((id.clone(), Arc::new(Some(records.clone()).into())));
        }
        Ok((PageAddress { id, offsets }, receipt))
    }

    /// `None` if the broker no longer has the page. `count` is how many commands it must have.
    pub async fn get(&self, address: &PageAddress, count: usize) -> Result<Option<Records>> {
        // A page of one command may be large, and is needed once.
        if count == 1 {
            return self.fetch(address, count).await;
        }
        let cell = {
            let mut cache = self.cache.lock();
            let cached = cache.iter().rposition(|(id, _)| *id == address.id);
            let entry = cached.and_then(|at| cache.remove(at));
            let (id, cell) = entry.unwrap_or_else(|| (address.id.clone(), Arc::default()));
            if cache.len() >= self.max_cached {
                cache.pop_front();
            }
            cache.push_back((id, cell.clone()));
            cell
        };
        cell.get_or_try_init(|| self.fetch(address, count)).await.cloned()
    }

    /// Like [`Self::get`], past the cache.
    pub async fn fetch(&self, address: &PageAddress, count: usize) -> Result<Option<Records>> {
        let mut page = Vec::new();
        for blob in address.blobs() {
            let Some(piece) = self.call(self.blobs.get(&blob)).await? else {
                return Ok(None);
            };
            page.extend_from_slice(&piece);
        }
        let records = page::decode(&address.id, &page)?;
        (records.len() == count).then_some(Some(records)).ok_or_else(|| page::damaged(&address.id))
    }

    pub fn uncache(&self, address: &PageAddress) {
        self.cache.lock().retain(|(id, _)| *id != address.id);
    }

    pub async fn remove(&self, blob: &BlobAddress) -> Result<()> {
        self.call(self.blobs.remove(blob)).await
    }

    /// Removes what earlier leaders stored and did not list, or unlisted and did not remove.
    /// A successor's blobs are safe: the lease is checked after each is found.
    pub async fn remove_unlisted(&self, listed: HashSet<String>) -> Result<()> {
        let mut blobs = self.blobs.list();
        while let Some(blob) = self.call(blobs.try_next()).await? {
            if !blob.id.starts_with(&self.id_prefix)
                && !listed.contains(PageAddress::page_of(&blob))
            {
                self.remove(&blob).await?;
            }
        }
        Ok(())
    }

    pub async fn close(&self) {
        self.blobs.close().await;
    }

    /// Like [`Session::call`], but the store has its own deadlines, and a refusal ends the session.
    async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.session.check()?;
        self.session.fail_on_error(call.await.map_err(|error| match error {
            BrokerError::Refused(cause) => BrokerError::setup(
                format!("the broker refuses a page of the backlog: {cause}"),
                "Let the backlog's destination take messages of 513 KiB.",
            ),
            other => other,
        }))
    }
}
