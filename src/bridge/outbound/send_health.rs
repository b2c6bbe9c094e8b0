//! Whether an agent can send, as `/readyz` and `status` show it.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::bridge::registry::{RegisteredAgent, condition_after};
use crate::relay::{ErrorKind, RelayError};
use crate::telemetry::health::Condition;

/// Failures among successes are routine. Nothing but failures for this long is an outage.
const OUTAGE_AFTER: Duration = Duration::from_secs(3);
/// Keeps the condition steady from one command that fails to the next.
const LINGER_FOR: Duration = Duration::from_secs(3);

pub struct SendHealth {
    registered: Arc<RegisteredAgent>,
    state: Mutex<Failures>,
}

#[derive(Default)]
struct Failures {
    since: Option<Instant>,
    is_token_refused: bool,
    /// How many commands have begun to retry, and how many of them have ended.
    begun: u64,
    ended: u64,
}

/// Held by a command from its first failure to its end.
pub struct Retrying(Arc<SendHealth>);

impl SendHealth {
    pub fn new(registered: Arc<RegisteredAgent>) -> Arc<Self> {
        let state = Mutex::default();
        Arc::new(Self { registered, state })
    }

    pub fn note_success(&self) {
        self.registered.unblock();
        if self.state.lock().since.take().is_some() {
            self.registered.health.set_sending(Condition::Working);
        }
    }

    pub fn retrying(self: &Arc<Self>) -> Retrying {
        self.state.lock().begun += 1;
        Retrying(self.clone())
    }

    /// Clears the failure once no command is retrying. Only a send could show that sending works
    /// again, and none may ever come.
    fn clear_if_idle(&self, begun: u64) {
        let mut state = self.state.lock();
        if state.begun != begun || state.since.is_none() {
            return;
        }
        if state.is_token_refused {
            // A refused token can be checked without a send.
            self.registered.revalidate();
        } else {
            state.since = None;
            self.registered.health.set_sending(Condition::Working);
        }
    }
}

impl Retrying {
    pub fn note_failure(&self, error: &RelayError) {
        if error.status() == Some(StatusCode::TOO_MANY_REQUESTS) {
            return;
        }
        let (registered, mut state) = (&self.0.registered, self.0.state.lock());
        let failing_for = state.since.get_or_insert_with(Instant::now).elapsed();
        state.is_token_refused = error.status() == Some(StatusCode::UNAUTHORIZED);
        if error.kind() == ErrorKind::Configuration {
            registered.block();
            registered.health.set_sending(condition_after(error));
        } else if failing_for >= OUTAGE_AFTER && !error.awaits_upload() {
            registered.health.set_sending(condition_after(error));
        }
    }
}

impl Drop for Retrying {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.ended += 1;
        if state.ended == state.begun && state.since.is_some() {
            let (health, begun) = (self.0.clone(), state.begun);
            drop(state);
            tokio::spawn(async move {
                sleep(LINGER_FOR).await;
                health.clear_if_idle(begun);
            });
        }
    }
}
