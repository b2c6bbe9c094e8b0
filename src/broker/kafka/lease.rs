//! Kafka's lease: a [`RegisterLease`] whose holder also fences out deposed leaders.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::fence_upgrade;
use super::metadata::MetadataClient;
use super::state_topic::StateTopic;
use super::topic::Topics;
use crate::broker::register_lease::RegisterLease;
use crate::broker::{Lease, Result};

pub struct FencedLease {
    pub lease: RegisterLease<Arc<StateTopic>>,
    pub state: Arc<StateTopic>,
    pub metadata: MetadataClient,
    pub topics: Arc<Topics>,
}

#[async_trait]
impl Lease for FencedLease {
    async fn acquire(&mut self) -> Result<Duration> {
        let wait = self.lease.acquire().await?;
        let claim = self.state.begin_term()?;
        fence_upgrade::finish(&self.metadata, &self.topics, self.state.has_log_append_time()).await;
        // The fence makes the wait longer only if this same process has just held the lease.
        Ok(match wait {
            Duration::ZERO => wait,
            _ => wait.max(claim.earlier_writes_may_land_for()),
        })
    }

    async fn renew(&mut self) -> Result<()> {
        self.lease.renew().await?;
        self.state.restore_overwritten().await
    }

    async fn release(&mut self) -> Result<()> {
        self.state.restore_overwritten().await?;
        self.lease.release().await
    }

    async fn holder(&mut self) -> Result<Option<String>> {
        self.lease.holder().await
    }
}
