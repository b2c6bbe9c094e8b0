//! The lease, and the state that only its holder sees.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use super::publisher::Publisher;
use super::session::Session;
use super::tenure::{Resigning, Tenure, lost};
use crate::broker::{LEASE_TERM, LONGEST_WRITE, Lease, Result};

pub struct StateQueue {
    session: Arc<Session>,
    publisher: Arc<Publisher>,
    tenure: Mutex<Weak<Tenure>>,
}

impl StateQueue {
    pub async fn open(session: &Arc<Session>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            session: Arc::clone(session),
            publisher: Publisher::open(session, &session.config.names.state, None).await?,
            tenure: Mutex::default(),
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
        self.session.ending.check()?;
        Ok(self.tenure().map(|held| held.values()).unwrap_or_default())
    }

    pub async fn save(&self, key: &str, value: Bytes) -> Result<()> {
        self.session.ending.check()?;
        self.tenure().ok_or_else(lost)?.save(key, value).await
    }

    pub fn is_idle(&self) -> bool {
        self.publisher.is_idle()
    }

    fn tenure(&self) -> Option<Arc<Tenure>> {
        self.tenure.lock().upgrade().filter(|held| !held.is_over())
    }
}

/// The claim in the queue is the holder's name, or empty after a clean release.
struct QueueLease {
    queue: Arc<StateQueue>,
    holder: Bytes,
    held: Option<Resigning>,
}

#[async_trait]
impl Lease for QueueLease {
    async fn acquire(&mut self) -> Result<Duration> {
        self.held = None;
        let StateQueue {
            session,
            publisher,
            tenure,
        } = &*self.queue;
        let begun = Tenure::begin(session, publisher, self.holder.clone());
        let (held, previous) = session.run(begun).await?;
        *tenure.lock() = Arc::downgrade(&held.0);
        self.held = Some(held);
        Ok(match previous.unwrap_or_default() {
            nobody if nobody.is_empty() => Duration::ZERO,
            same if same == self.holder => LONGEST_WRITE,
            // It may have renewed just now, and not know yet that its connection is gone.
            _ => LEASE_TERM + LONGEST_WRITE,
        })
    }

    async fn renew(&mut self) -> Result<()> {
        let held = self.held.as_ref().ok_or_else(lost)?;
        held.0.claim(self.holder.clone()).await
    }

    async fn release(&mut self) -> Result<()> {
        let held = self.held.take().ok_or_else(lost)?;
        held.0.claim(Bytes::new()).await
    }
}
