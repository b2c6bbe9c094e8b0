//! The handle on one agent: its events, and what Relay has received from it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::futures::Notified;
use tokio::sync::{Notify, oneshot};

use super::record::{Action, Counts, Event, Resync, Sent};
use super::state::shared::SharedState;
use super::state::{AgentState, CountsWaiter};

/// One simulated agent. Clones are cheap and refer to the same one.
#[derive(Clone)]
pub struct Agent(Arc<AgentInner>);

struct AgentInner {
    shared: Arc<SharedState>,
    index: usize,
    id: Arc<str>,
    handle: Arc<str>,
    state: Mutex<AgentState>,
    changed: Notify,
    webhook_due: Notify,
}

#[derive(Debug, thiserror::Error)]
#[error("the simulator waited {waited:?} in vain; it has {counts:?}")]
pub struct TimedOut {
    pub waited: Duration,
    pub counts: Box<Counts>,
}

impl Agent {
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// `agent-1`, `agent-2` and so on.
    pub fn handle(&self) -> &str {
        &self.0.handle
    }

    pub fn token(&self) -> String {
        self.read(|state| state.token.clone())
    }

    pub fn counts(&self) -> Counts {
        self.read(|state| state.counts)
    }

    /// Every event, oldest first, with its status so far.
    pub fn events(&self) -> Vec<Event> {
        self.events_from(0)
    }

    /// The events whose [`Event::index`] is at least `index`.
    pub fn events_from(&self, index: usize) -> Vec<Event> {
        self.read(|state| state.events.get(index..).unwrap_or_default().to_vec())
    }

    pub fn is_acknowledged(&self, event: &Event) -> bool {
        let acknowledged = |state: &AgentState| state.events.get(event.index)?.acknowledged;
        self.read(acknowledged).is_some()
    }

    /// The agent's sends in all conversations, in the order in which Relay accepted them.
    pub fn transcript(&self) -> Vec<Sent> {
        self.read(|state| state.transcript.clone())
    }

    pub fn actions(&self) -> Vec<Action> {
        self.read(|state| state.actions.clone())
    }

    pub fn resyncs(&self) -> Vec<Resync> {
        self.read(|state| state.resyncs.clone())
    }

    /// What the client did that no correct client does, such as acknowledging an unsent event.
    pub fn violations(&self) -> Vec<String> {
        self.read(|state| state.violations.clone())
    }

    /// Waits until the counts meet a condition, which must not call the simulator.
    pub async fn wait_until(
        &self,
        timeout: Duration,
        condition: impl Fn(&Counts) -> bool + Send + 'static,
    ) -> Result<Counts, TimedOut> {
        let (met, counts) = oneshot::channel();
        self.update(|state| {
            state.waiters.push(CountsWaiter { condition: Box::new(condition), met })
        });
        match tokio::time::timeout(timeout, counts).await {
            Ok(Ok(counts)) => Ok(counts),
            _ => Err(TimedOut { waited: timeout, counts: Box::new(self.counts()) }),
        }
    }

    /// Waits until no event is pending. [`Counts::lost`] says how many ended unacknowledged.
    pub async fn wait_acknowledged(&self, timeout: Duration) -> Result<Counts, TimedOut> {
        self.wait_until(timeout, |counts| counts.pending() == 0).await
    }

    /// Waits until the transcript holds at least `count` sends, and returns all of it.
    pub async fn wait_sent(&self, count: usize, timeout: Duration) -> Result<Vec<Sent>, TimedOut> {
        self.wait_until(timeout, move |counts| counts.sent >= count).await?;
        Ok(self.transcript())
    }

    pub(super) fn new(shared: Arc<SharedState>, index: usize, id: Arc<str>, token: String) -> Self {
        let handle: Arc<str> = format!("agent-{}", index + 1).into();
        let state = AgentState::new(shared.clone(), id.clone(), handle.clone(), token);
        Self(Arc::new(AgentInner {
            shared,
            index,
            id,
            handle,
            state: Mutex::new(state),
            changed: Notify::new(),
            webhook_due: Notify::new(),
        }))
    }

    pub(super) fn shared(&self) -> &SharedState {
        &self.0.shared
    }

    pub(super) fn index(&self) -> usize {
        self.0.index
    }

    pub(super) fn read<T>(&self, look: impl FnOnce(&AgentState) -> T) -> T {
        look(&self.0.state.lock())
    }

    /// Changes the state, then wakes whoever the change concerns.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut AgentState) -> T) -> T {
        let mut state = self.0.state.lock();
        let result = change(&mut state);
        state.wake_waiters();
        let webhook_due = state.has_webhook_due();
        let changed = std::mem::take(&mut state.changed);
        drop(state);
        if changed {
            self.0.changed.notify_waiters();
        }
        if webhook_due {
            self.0.webhook_due.notify_one();
        }
        result
    }

    /// Completes at the first change after this call, so call it before reading the state.
    pub(super) fn changed(&self) -> Notified<'_> {
        self.0.changed.notified()
    }

    /// Completes once a webhook attempt may have come due. Only one task may wait here.
    pub(super) async fn webhook_due(&self) {
        self.0.webhook_due.notified().await;
    }
}
