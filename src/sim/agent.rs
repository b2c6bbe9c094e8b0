//! The handle on one agent: its people, its events, and what Relay heard from it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{Notify, futures::Notified, oneshot};

use super::{
    Action, Conversation, Counts, Event, Resync, Sent,
    ids::Millis,
    queue::Heading,
    state::{State, Waiter},
    world::Shared,
};

/// One simulated agent. Clones are cheap and refer to the same one.
#[derive(Clone)]
pub struct Agent(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    index: usize,
    id: Arc<str>,
    handle: Arc<str>,
    state: Mutex<State>,
    news: Notify,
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

    /// The direct conversation with the person whose handle is `name`, made if need be.
    pub fn conversation(&self, name: &str) -> Conversation {
        Conversation::open(self, name, false)
    }

    /// The group of this name, made if need be.
    pub fn group(&self, name: &str) -> Conversation {
        Conversation::open(self, name, true)
    }

    /// Emits an event of any type, in this generation's envelope.
    pub fn emit(&self, event_type: &str, data: &Value) -> Event {
        self.update(|state| state.emit_data(event_type, None, data))
    }

    /// Emits exactly these bytes, valid or not. `id` becomes the `webhook-id` header.
    ///
    /// On `after`, an envelope's `sequence` should be [`Counts::emitted`] plus one.
    pub fn emit_raw(&self, id: &str, body: impl Into<Bytes>) -> Event {
        #[derive(Default, serde::Deserialize)]
        struct Typed {
            event_type: String,
        }
        let body = body.into();
        let Typed { event_type } = serde_json::from_slice(&body).unwrap_or_default();
        let heading = Heading {
            id: id.into(),
            event_type: event_type.into(),
            conversation_id: None,
            message_id: None,
            created_at: Millis::now(),
        };
        self.update(|state| state.enqueue(heading, body))
    }

    pub fn counts(&self) -> Counts {
        self.read(|state| state.counts)
    }

    /// Every event, oldest first, with its fate so far.
    pub fn events(&self) -> Vec<Event> {
        self.events_from(0)
    }

    /// The events whose [`Event::index`] is at least `index`.
    pub fn events_from(&self, index: usize) -> Vec<Event> {
        self.read(|state| state.events.get(index..).unwrap_or_default().to_vec())
    }

    pub fn is_acknowledged(&self, event: &Event) -> bool {
        self.read(|state| {
            state
                .events
                .get(event.index)
                .is_some_and(|event| event.acknowledged.is_some())
        })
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
            state.waiters.push(Waiter {
                condition: Box::new(condition),
                met,
            })
        });
        match tokio::time::timeout(timeout, counts).await {
            Ok(Ok(counts)) => Ok(counts),
            _ => Err(TimedOut {
                waited: timeout,
                counts: Box::new(self.counts()),
            }),
        }
    }

    /// Waits until no event is pending. [`Counts::lost`] says how many ended unacknowledged.
    pub async fn wait_acknowledged(&self, timeout: Duration) -> Result<Counts, TimedOut> {
        self.wait_until(timeout, |counts| counts.pending() == 0)
            .await
    }

    /// Waits until the transcript holds at least `count` sends, and returns all of it.
    pub async fn wait_sent(&self, count: usize, timeout: Duration) -> Result<Vec<Sent>, TimedOut> {
        self.wait_until(timeout, move |counts| counts.sent >= count)
            .await?;
        Ok(self.transcript())
    }
}

impl Agent {
    pub(super) fn new(shared: Arc<Shared>, index: usize, id: Arc<str>, token: String) -> Self {
        let handle: Arc<str> = format!("agent-{}", index + 1).into();
        let state = Mutex::new(State::new(
            shared.clone(),
            id.clone(),
            handle.clone(),
            token,
        ));
        Self(Arc::new(Inner {
            shared,
            index,
            id,
            handle,
            state,
            news: Notify::new(),
        }))
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    pub(super) fn index(&self) -> usize {
        self.0.index
    }

    pub(super) fn read<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.0.state.lock())
    }

    /// Changes the state, then wakes whoever the change concerns.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.state.lock();
        let result = change(&mut state);
        state.wake_waiters();
        let couriers = state.hire_couriers();
        let news = std::mem::take(&mut state.news);
        drop(state);
        if news {
            self.0.news.notify_waiters();
        }
        for _ in 0..couriers {
            self.shared()
                .runtime
                .spawn(super::courier::courier(self.clone()));
        }
        result
    }

    /// Completes at the first news after this call, so call it before looking at the state.
    pub(super) fn news(&self) -> Notified<'_> {
        self.0.news.notified()
    }
}
