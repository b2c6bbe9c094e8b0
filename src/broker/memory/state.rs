//! One prefix's lease register and saved state, in memory.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};

use crate::broker::error::{BrokerError, Result};
use crate::broker::register_lease::Revision;

#[derive(Default)]
pub struct PrefixState {
    pub values: HashMap<String, Bytes>,
    lease: Option<(Revision, Vec<u8>)>,
    /// The session that wrote the lease last.
    leader: u64,
    sessions_opened: u64,
}

/// One session's access to a [`PrefixState`].
#[derive(Clone)]
pub struct StateHandle {
    state: Arc<Mutex<PrefixState>>,
    session: u64,
}

impl StateHandle {
    pub fn new(state: Arc<Mutex<PrefixState>>) -> Self {
        let session = {
            let mut state = state.lock();
            state.sessions_opened += 1;
            state.sessions_opened
        };
        Self { state, session }
    }

    pub fn values(&self) -> HashMap<String, Bytes> {
        self.state.lock().values.clone()
    }

    pub fn lease(&self) -> Option<(Revision, Vec<u8>)> {
        self.state.lock().lease.clone()
    }

    pub fn replace_lease(&self, expected: Revision, value: Vec<u8>) -> Option<Revision> {
        let mut state = self.state.lock();
        if state.lease.as_ref().map_or(0, |(revision, _)| *revision) != expected {
            return None;
        }
        state.lease = Some((expected + 1, value));
        state.leader = self.session;
        Some(expected + 1)
    }

    /// Fails once another session has taken the lease, which fences a deposed leader.
    pub fn as_leader(&self) -> Result<MutexGuard<'_, PrefixState>> {
        Some(self.state.lock())
            .filter(|state| state.leader == self.session)
            .ok_or_else(|| BrokerError::unavailable("this session does not hold the lease"))
    }
}
