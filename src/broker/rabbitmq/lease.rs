//! The state queue, which elects the leader and gives its state to the holder of the lease alone.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio_util::sync::DropGuard;

use super::client::AmqpClient;
use super::held_lease::HeldLease;
use super::publisher::ExchangePublisher;
use crate::broker::{BrokerError, LEASE_DURATION, LONGEST_WRITE, Lease, Result};

pub struct StateQueue {
    client: Arc<AmqpClient>,
    publisher: Arc<ExchangePublisher>,
    held: Mutex<Weak<HeldLease>>,
}

impl StateQueue {
    pub async fn open(
        client: &Arc<AmqpClient>,
        direct_patterns: Option<Vec<String>>,
    ) -> Result<Arc<Self>> {
        let exchange = &client.config.state_name;
        Ok(Arc::new(Self {
            client: Arc::clone(client),
            publisher: ExchangePublisher::open(client, exchange, direct_patterns, None).await?,
            held: Mutex::default(),
        }))
    }

    pub fn lease(self: &Arc<Self>, holder: &str) -> impl Lease + use<> {
        QueueLease {
            queue: Arc::clone(self),
            holder: Bytes::copy_from_slice(holder.as_bytes()),
            held: None,
        }
    }

    /// Empty for all but the holder: reading the queue would take its records away.
    pub fn load(&self) -> Result<HashMap<String, Bytes>> {
        self.client.latch.check()?;
        Ok(self.held_lease().map(|held| held.values()).unwrap_or_default())
    }

    pub async fn save(&self, key: &str, value: Bytes) -> Result<()> {
        self.client.latch.check()?;
        self.held_lease().ok_or_else(BrokerError::not_holder)?.save(key, value).await
    }

    pub fn is_idle(&self) -> bool {
        self.publisher.is_idle()
    }

    fn held_lease(&self) -> Option<Arc<HeldLease>> {
        self.held.lock().upgrade().filter(|held| !held.is_released())
    }
}

/// The claim in the queue is the holder's name, or empty after a clean release.
struct QueueLease {
    queue: Arc<StateQueue>,
    holder: Bytes,
    held: Option<(Arc<HeldLease>, DropGuard)>,
}

#[async_trait]
impl Lease for QueueLease {
    async fn acquire(&mut self) -> Result<Duration> {
        self.held = None;
        let queue = &*self.queue;
        let acquiring = HeldLease::acquire(&queue.client, &queue.publisher, self.holder.clone());
        let (held, guard, previous) = queue.client.run(acquiring).await?;
        *queue.held.lock() = Arc::downgrade(&held);
        self.held = Some((held, guard));
        Ok(match previous.unwrap_or_default() {
            nobody if nobody.is_empty() => Duration::ZERO,
            same if same == self.holder => LONGEST_WRITE,
            // It may have renewed just now, and not know yet that its connection is gone.
            _ => LEASE_DURATION + LONGEST_WRITE,
        })
    }

    async fn renew(&mut self) -> Result<()> {
        let (held, _) = self.held.as_ref().ok_or_else(BrokerError::not_holder)?;
        held.claim(self.holder.clone()).await
    }

    async fn release(&mut self) -> Result<()> {
        let (held, _release_afterwards) = self.held.take().ok_or_else(BrokerError::not_holder)?;
        held.claim(Bytes::new()).await
    }
}
