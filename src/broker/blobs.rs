//! Blobs that are written once and fetched in any order. They hold the backlog of commands.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::error::Result;
use super::receipt::Receipt;
use crate::model::destination::Destination;

#[async_trait]
pub trait BlobStorage: Send + Sync {
    /// Only the leader calls it, once in a session. It is cheap while the store is not used.
    async fn open_blobs(&self, destination: &Destination) -> Result<Arc<dyn BlobStore>>;
}

/// Where a blob is. It stays valid for later leaders.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BlobAddress {
    /// Matches `[a-z0-9-]{1,64}`, and is never used twice.
    pub id: String,
    /// Zero on a broker without a log.
    pub offset: u64,
}

/// Calls may run at once. None has a deadline from its caller, since a search may take long:
/// each fails by itself once the broker has not answered for ten seconds. The store keeps no
/// body in memory, beyond a few megabytes.
#[async_trait]
pub trait BlobStore: Send + Sync {
    /// Durably stores any bytes, up to the destination's size limit less 1 KiB. Returns the offset.
    async fn put(&self, id: &str, body: Bytes) -> Result<(u64, Receipt)>;

    /// Quickest in the order of the `put` calls. `None` only if the blob is gone for certain.
    async fn get(&self, address: &BlobAddress) -> Result<Option<Bytes>>;

    /// Removing a blob that is gone is no error. A crash may undo the removal.
    async fn remove(&self, address: &BlobAddress) -> Result<()>;

    /// At least every blob that was stored before this session, and has not been removed.
    fn list(&self) -> BoxStream<'static, Result<BlobAddress>>;

    /// Lets the next leader have the blobs at once. Dropping the store does too, a moment later.
    async fn close(&self) {}
}
