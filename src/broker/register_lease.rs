//! A lease that is kept in a compare-and-set register.

use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::error::{BrokerError, Result};
use super::lease::{LEASE_DURATION, LONGEST_WRITE, Lease};
use super::session::with_deadline;
use crate::util::json;

/// Counts the changes of a register. Zero: never written.
pub type Revision = u64;

#[async_trait]
pub trait Register: Send {
    /// The newest value. It may be stale; `replace` then returns `None`.
    async fn read(&mut self) -> Result<Option<(Revision, Vec<u8>)>>;

    /// Writes `value` if the register is still at `expected`, and returns its new revision.
    async fn replace(&mut self, expected: Revision, value: Vec<u8>) -> Result<Option<Revision>>;
}

/// A lease for brokers that have a [`Register`]. No two clocks are compared: a standby only times
/// how long the register has stood still.
pub struct RegisterLease<R> {
    register: R,
    holder: String,
    revision: Revision,
}

#[derive(Serialize, Deserialize)]
struct Claim {
    version: u32,
    /// `None` after a clean release.
    holder: Option<String>,
}

impl<R: Register> RegisterLease<R> {
    const LOOK_EVERY: Duration = Duration::from_millis(200);

    pub fn new(register: R, holder: &str) -> Self {
        Self { register, holder: holder.to_owned(), revision: 0 }
    }

    async fn claim(&mut self, holder: Option<String>) -> Result<bool> {
        let claim = json::to_bytes(&Claim { version: 1, holder }).into();
        let written = with_deadline(self.register.replace(self.revision, claim)).await?;
        self.revision = written.unwrap_or(self.revision);
        Ok(written.is_some())
    }

    async fn claim_again(&mut self, holder: Option<String>) -> Result<()> {
        let held = self.claim(holder).await?;
        held.then_some(())
            .ok_or_else(|| BrokerError::unavailable("another replica has taken the lease"))
    }

    /// The wait that taking over from `claim` would need, or `None` while it still stands.
    fn takeover(&self, claim: &[u8], unchanged_for: Duration) -> Option<Duration> {
        match serde_json::from_slice(claim).map(|claim: Claim| claim.holder) {
            Ok(None) => Some(Duration::ZERO),
            // This process's own earlier session, which it has closed.
            Ok(Some(holder)) if holder == self.holder => Some(LONGEST_WRITE),
            _ => (unchanged_for >= LEASE_DURATION).then_some(LONGEST_WRITE),
        }
    }
}

#[async_trait]
impl<R: Register> Lease for RegisterLease<R> {
    async fn acquire(&mut self) -> Result<Duration> {
        let mut changed_at = Instant::now();
        loop {
            let found = with_deadline(self.register.read()).await?;
            let revision = found.as_ref().map_or(0, |(revision, _)| *revision);
            if revision != self.revision {
                (self.revision, changed_at) = (revision, Instant::now());
            }
            let wait = match &found {
                None => Some(Duration::ZERO),
                Some((_, claim)) => self.takeover(claim, changed_at.elapsed()),
            };
            if let Some(wait) = wait
                && self.claim(Some(self.holder.clone())).await?
            {
                return Ok(wait);
            }
            sleep(Self::LOOK_EVERY).await;
        }
    }

    async fn renew(&mut self) -> Result<()> {
        self.claim_again(Some(self.holder.clone())).await
    }

    async fn release(&mut self) -> Result<()> {
        self.claim_again(None).await
    }

    async fn holder(&mut self) -> Result<Option<String>> {
        let found = self.register.read().await?;
        Ok(found.and_then(|(_, claim)| serde_json::from_slice::<Claim>(&claim).ok()?.holder))
    }
}

#[cfg(test)]
mod tests;
