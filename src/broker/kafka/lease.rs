//! The register's lease, and what its holder does to keep deposed leaders out.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::producer::Producer;
use super::state::State;
use super::upgrade;
use crate::broker::{Lease, RegisterLease, Result};

pub struct FencedLease {
    lease: RegisterLease<State>,
    state: State,
    producer: Arc<Producer>,
}

impl FencedLease {
    pub fn new(producer: &Arc<Producer>, state: &State, holder: &str) -> Self {
        Self {
            lease: RegisterLease::new(state.clone(), holder),
            state: state.clone(),
            producer: producer.clone(),
        }
    }
}

#[async_trait]
impl Lease for FencedLease {
    async fn acquire(&mut self) -> Result<Duration> {
        let wait = self.lease.acquire().await?;
        let claim = self.state.begin_term()?;
        upgrade::finish(&self.producer, self.state.has_kafkas_time()).await;
        // Longer only after a session of this process that has just ended.
        Ok(match wait {
            Duration::ZERO => wait,
            _ => wait.max(claim.earlier_writes_may_land_for()),
        })
    }

    async fn renew(&mut self) -> Result<()> {
        self.lease.renew().await?;
        self.state.restore().await
    }

    async fn release(&mut self) -> Result<()> {
        self.state.restore().await?;
        self.lease.release().await
    }

    async fn holder(&mut self) -> Result<Option<String>> {
        self.lease.holder().await
    }
}
