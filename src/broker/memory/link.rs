//! The network between one client and the in-memory broker, and the faults that a test puts on it.

use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::broker::error::{BrokerError, Result};
use crate::broker::failure_latch::FailureLatch;
use crate::model::destination::DestinationKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteKind {
    /// For the backlog, the `put` of a blob.
    Publish(DestinationKind),
    /// An acknowledgement, a commit, or the removal of dead letters.
    Acknowledge,
    RemoveBlob,
    SaveState,
    Lease,
}

impl WriteKind {
    /// Whether it publishes a message, as opposed to a blob.
    pub(super) fn is_message(self) -> bool {
        matches!(self, Self::Publish(kind) if kind != DestinationKind::Backlog)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteFault {
    /// Stored after this long, and confirmed.
    Delay(Duration),
    /// Not stored, and the session goes on. Only a message can be refused.
    Refuse,
    /// Not stored, and the session ends.
    Fail,
    /// Not stored, and never answered.
    LoseRequest,
    /// Stored, and never answered.
    LoseConfirmation,
    /// The session ends at once, and the write arrives after this long. It is stored only if that
    /// is within [`LONGEST_WRITE`](crate::broker::LONGEST_WRITE).
    LandLate(Duration),
}

/// What became of the messages published on one link.
#[derive(Clone, Copy, Debug, Default)]
pub struct LinkCounts {
    /// Sent, and so far without an answer.
    pub in_doubt: usize,
    /// Stored after their session had ended.
    pub landed_late: usize,
}

/// Starts out healthy, and without latency.
#[derive(Default)]
pub struct SimulatedLink {
    conditions: Mutex<Conditions>,
    pub(super) counts: Mutex<LinkCounts>,
    healed: Notify,
}

#[derive(Default)]
struct Conditions {
    is_cut: bool,
    is_held: bool,
    max_latency: Duration,
    scripted_faults: Vec<(WriteKind, WriteFault)>,
    random_faults: Vec<WriteFault>,
    random_share: f64,
    random: Rng,
    sessions: Vec<FailureLatch>,
}

impl SimulatedLink {
    /// Each request and each answer takes a random time up to `max`.
    pub fn set_latency(&self, max: Duration) {
        self.conditions.lock().max_latency = max;
    }

    /// Applies `fault` to the next write of this kind.
    pub fn inject(&self, kind: WriteKind, fault: WriteFault) {
        self.conditions.lock().scripted_faults.push((kind, fault));
    }

    /// Applies one of `faults` to this share of all writes, from 0 to 1.
    pub fn inject_randomly(&self, share: f64, faults: &[WriteFault]) {
        let mut conditions = self.conditions.lock();
        conditions.random_share = share;
        conditions.random_faults = faults.to_vec();
    }

    /// Ends the link's sessions, and refuses new ones. Writes that are on their way may still land.
    pub fn cut(&self) {
        self.conditions.lock().is_cut = true;
        self.end_sessions();
    }

    /// Ends the link's sessions, as the end of their process does.
    pub fn end_sessions(&self) {
        for session in self.conditions.lock().sessions.drain(..) {
            session.fail(link_is_cut());
        }
    }

    /// Holds every request and answer back, without an error.
    pub fn hold(&self) {
        self.conditions.lock().is_held = true;
    }

    /// Ends every fault, and delivers what was held back.
    pub fn heal(&self) {
        let mut conditions = self.conditions.lock();
        (conditions.is_cut, conditions.is_held) = (false, false);
        conditions.scripted_faults.clear();
        conditions.random_faults.clear();
        self.healed.notify_waiters();
    }

    pub fn counts(&self) -> LinkCounts {
        *self.counts.lock()
    }

    /// Returns the new session's latch, which [`Self::end_sessions`] will fail.
    pub(super) fn open_session(&self) -> Result<FailureLatch> {
        let mut conditions = self.conditions.lock();
        if conditions.is_cut {
            return Err(link_is_cut());
        }
        let latch = FailureLatch::default();
        conditions.sessions.retain(|open| open.check().is_ok());
        conditions.sessions.push(latch.clone());
        Ok(latch)
    }

    pub(super) fn next_fault(&self, kind: WriteKind) -> Option<WriteFault> {
        let conditions = &mut *self.conditions.lock();
        let scripted = &mut conditions.scripted_faults;
        let fault = match scripted.iter().position(|(target, _)| *target == kind) {
            Some(index) => scripted.remove(index).1,
            None if conditions.random.f64() < conditions.random_share => {
                *conditions.random.choice(&conditions.random_faults)?
            }
            None => return None,
        };
        (fault != WriteFault::Refuse || kind.is_message()).then_some(fault)
    }

    /// Takes as long as one request or answer does, and `delay` more.
    pub(super) async fn cross(&self, delay: Duration) {
        let latency = {
            let conditions = &mut *self.conditions.lock();
            conditions.max_latency.mul_f64(conditions.random.f64())
        };
        if !(latency + delay).is_zero() {
            sleep(latency + delay).await;
        }
        loop {
            let healed = self.healed.notified();
            if !self.conditions.lock().is_held {
                return;
            }
            healed.await;
        }
    }
}

fn link_is_cut() -> BrokerError {
    BrokerError::unavailable("the link is cut")
}
