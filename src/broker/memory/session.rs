//! Carries one session's reads and writes over a [`SimulatedLink`].

use std::collections::HashMap;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{self, BoxFuture, FutureExt};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::link::{SimulatedLink, WriteFault, WriteKind};
use crate::broker::error::{BrokerError, Result};
use crate::broker::failure_latch::FailureLatch;
use crate::broker::lease::LONGEST_WRITE;
use crate::model::destination::Destination;

/// Writes of one sequence land in the order of the calls, and none lands after one that was lost.
#[derive(PartialEq, Eq, Hash)]
pub enum WriteSequence {
    Partition(Destination, u32),
    Acknowledgements(Destination),
}

pub struct LinkSession {
    pub latch: FailureLatch,
    link: Arc<SimulatedLink>,
    /// Each resolves when the newest write of its sequence has landed, and fails if that is lost.
    newest_writes: Mutex<HashMap<WriteSequence, oneshot::Receiver<()>>>,
}

impl LinkSession {
    pub fn open(link: &Arc<SimulatedLink>) -> Result<Self> {
        Ok(Self {
            latch: link.open_session()?,
            link: link.clone(),
            newest_writes: Mutex::default(),
        })
    }

    /// Runs `query` when the request reaches the broker.
    pub async fn read<T>(&self, query: impl FnOnce() -> Result<T>) -> Result<T> {
        let round_trip = async {
            self.link.cross(Duration::ZERO).await;
            let answer = query();
            self.link.cross(Duration::ZERO).await;
            answer
        };
        self.latch.guard(round_trip).await
    }

    /// Sends a write at once, and runs `apply` if it reaches the broker. As on a real network, the
    /// write goes on when its caller is dropped.
    pub fn write<T: Send + 'static>(
        &self,
        kind: WriteKind,
        sequence: Option<WriteSequence>,
        apply: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> BoxFuture<'static, Result<T>> {
        if let Err(cause) = self.latch.check() {
            return future::err(cause).boxed();
        }
        let fault = self.link.next_fault(kind);
        match fault {
            Some(WriteFault::Refuse) => {
                return future::err(BrokerError::Refused("an injected fault".into())).boxed();
            }
            Some(WriteFault::Fail | WriteFault::LandLate(_)) => {
                self.latch.fail(BrokerError::unavailable("an injected fault"));
            }
            _ => {}
        }
        let counted = usize::from(kind.is_message());
        self.link.counts.lock().in_doubt += counted;

        let (link, latch) = (self.link.clone(), self.latch.clone());
        let arrival = self.send(fault, sequence, move || {
            link.counts.lock().landed_late += counted * usize::from(latch.check().is_err());
            apply()
        });
        let arrival = tokio::spawn(arrival);

        let link = self.link.clone();
        let confirmation = async move {
            match arrival.await {
                Ok(Some(answer)) if fault != Some(WriteFault::LoseConfirmation) => {
                    link.cross(Duration::ZERO).await;
                    link.counts.lock().in_doubt -= counted;
                    answer
                }
                _ => pending().await,
            }
        };
        let latch = self.latch.clone();
        async move { latch.guard(confirmation).await }.boxed()
    }

    /// The write's way to the broker. Gives `None` if it is lost.
    fn send<T, F: FnOnce() -> T>(
        &self,
        fault: Option<WriteFault>,
        sequence: Option<WriteSequence>,
        apply: F,
    ) -> impl Future<Output = Option<T>> + use<T, F> {
        let (landed, has_landed) = oneshot::channel();
        let previous = sequence.and_then(|key| self.newest_writes.lock().insert(key, has_landed));
        let (link, latch) = (self.link.clone(), self.latch.clone());
        let arrive = async move {
            let delay = match fault {
                Some(WriteFault::Fail | WriteFault::LoseRequest) => return None,
                Some(WriteFault::Delay(delay) | WriteFault::LandLate(delay)) => delay,
                _ => Duration::ZERO,
            };
            link.cross(delay).await;
            if let Some(previous) = previous {
                previous.await.ok()?;
            }
            let answer = apply();
            landed.send(()).ok();
            Some(answer)
        };
        // The contract's limit on late writes, which each real adapter enforces in its own way.
        let too_late = async move {
            latch.failed().await;
            sleep(LONGEST_WRITE).await;
        };
        async move {
            tokio::select! {
                biased;
                () = too_late => None,
                answer = arrive => answer,
            }
        }
    }
}
