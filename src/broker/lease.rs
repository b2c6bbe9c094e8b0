//! Leader election: one process at a time holds a prefix's lease.

use std::time::Duration;

use async_trait::async_trait;

use super::error::Result;

/// A leader stops by itself this long after the start of its last confirmed renewal.
pub const LEASE_DURATION: Duration = Duration::from_secs(6);

/// How long a write may still be on its way after its session was closed.
pub const LONGEST_WRITE: Duration = Duration::from_secs(2);

#[async_trait]
pub trait Election: Send + Sync {
    /// The prefix's lease, as seen by the process called `holder`.
    async fn lease(&self, holder: &str) -> Result<Box<dyn Lease>>;
}

#[async_trait]
pub trait Lease: Send {
    /// Waits until this process holds the lease, noticing a release within half a second.
    ///
    /// Returns how much longer a predecessor's writes may land: zero on a first start and after a
    /// clean release. The holder renews meanwhile, but does not act.
    async fn acquire(&mut self) -> Result<Duration>;

    /// `Ok` proves that the lease was still held when the call began.
    async fn renew(&mut self) -> Result<()>;

    /// Hands the lease over cleanly: the holder has stopped, and all its writes have settled.
    async fn release(&mut self) -> Result<()>;

    /// Who took the lease last, where the broker can tell. For display only: it may be stale.
    async fn holder(&mut self) -> Result<Option<String>> {
        Ok(None)
    }
}
