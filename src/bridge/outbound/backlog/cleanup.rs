//! Removes the blobs of pages that the manifest no longer lists.

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::manifest::{ManifestEntry, PageAddress};
use super::page_store::PageStore;
use crate::bridge::outbound::paged_table::PagedTable;
use crate::broker::{BrokerError, Result};

const REMOVALS_AT_ONCE: usize = 8;

#[derive(Default)]
pub struct Cleanup {
    unlisted: Mutex<Vec<PageAddress>>,
    added: Notify,
}

impl Cleanup {
    /// Call it after the page's entry has been removed.
    pub fn add(&self, address: PageAddress) {
        self.unlisted.lock().push(address);
        self.added.notify_one();
    }

    /// Runs until a call fails.
    pub async fn run(
        &self,
        store: Option<&PageStore>,
        manifest: &PagedTable<ManifestEntry>,
    ) -> BrokerError {
        if let Some(store) = store {
            let listed = manifest.rows().into_iter().map(|(_, entry)| entry.address.id).collect();
            let inherited = async {
                manifest.flush().await;
                store.remove_unlisted(listed).await
            };
            if let Err(error) = tokio::try_join!(biased; inherited, self.remove(store, manifest)) {
                return error;
            }
        }
        std::future::pending().await
    }

    async fn remove(&self, store: &PageStore, manifest: &PagedTable<ManifestEntry>) -> Result<()> {
        loop {
            self.added.notified().await;
            let pages = std::mem::take(&mut *self.unlisted.lock());
            let blobs = Vec::from_iter(pages.iter().flat_map(PageAddress::blobs));
            // A page that is listed and gone would look lost.
            manifest.flush().await;
            let remove = |blob| async move { store.remove(&blob).await };
            stream::iter(blobs).map(Ok).try_for_each_concurrent(REMOVALS_AT_ONCE, remove).await?;
        }
    }
}
