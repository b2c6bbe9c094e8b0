//! Scripted faults on HTTP requests.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::agent::Agent;
use super::conversation::Conversation;
use super::record::Route;

/// What a fault does to a request.
#[derive(Clone, Debug)]
pub enum Effect {
    /// Answers without doing anything. With no `body`, it is Relay's own error for that status.
    Answer { status: u16, retry_after: Option<u64>, body: Option<String> },
    /// Answers with a proxy's HTML page.
    Html(u16),
    /// Holds the request until the fault is cleared, then performs it if the client still waits.
    Hang,
    /// Performs the request, and answers this much later. Adds to any other fault.
    Delay(Duration),
    /// Performs the request, then closes the connection without an answer.
    LoseResponse,
    /// Closes the connection without doing anything.
    Reset,
}

impl Effect {
    /// Relay's own error for this status.
    pub fn status(status: u16) -> Self {
        Self::Answer { status, retry_after: None, body: None }
    }

    /// Relay's own error for this status, with `Retry-After`.
    pub fn retry_after(status: u16, seconds: u64) -> Self {
        Self::Answer { status, retry_after: Some(seconds), body: None }
    }

    pub fn body(status: u16, body: impl Into<String>) -> Self {
        Self::Answer { status, retry_after: None, body: Some(body.into()) }
    }
}

/// An effect, and the requests that get it: all on its route, unless narrowed.
#[derive(Clone, Debug)]
pub struct Fault {
    route: Route,
    effect: Effect,
    agent: Option<usize>,
    conversation_id: Option<String>,
    skip: usize,
    times: usize,
    share: f64,
}

impl Fault {
    pub fn new(route: Route, effect: Effect) -> Self {
        Self {
            route,
            effect,
            agent: None,
            conversation_id: None,
            skip: 0,
            times: usize::MAX,
            share: 1.0,
        }
    }

    pub fn times(self, times: usize) -> Self {
        Self { times, ..self }
    }

    /// Lets this many matching requests through first.
    pub fn after(self, skip: usize) -> Self {
        Self { skip, ..self }
    }

    /// Hits this share, from 0 to 1, of the matching requests, drawn from [`Options::seed`](super::Options::seed).
    pub fn share(self, share: f64) -> Self {
        Self { share, ..self }
    }

    pub fn agent(self, agent: &Agent) -> Self {
        Self { agent: Some(agent.index()), ..self }
    }

    pub fn conversation(self, conversation: &Conversation) -> Self {
        Self { conversation_id: Some(conversation.id().into()), ..self }
    }
}

/// A fault in force. Dropping this handle does not clear it.
#[derive(Clone, Debug, Default)]
pub struct Injected {
    hits: Arc<AtomicUsize>,
    cleared: CancellationToken,
}

impl Injected {
    /// How many requests it has hit.
    pub fn hits(&self) -> usize {
        self.hits.load(Relaxed)
    }

    pub fn clear(&self) {
        self.cleared.cancel();
    }

    pub(super) async fn cleared(&self) {
        self.cleared.cancelled().await;
    }
}

/// The faults in force.
pub struct Faults(Mutex<FaultList>);

struct FaultList {
    faults: Vec<(Fault, Injected)>,
    /// Parent of each fault's token, so that used-up faults release their hanging requests too.
    all: CancellationToken,
    random: fastrand::Rng,
}

/// What the faults do to one request.
#[derive(Default)]
pub struct FaultOutcome {
    pub delay: Duration,
    pub effect: Option<(Effect, Injected)>,
}

impl Faults {
    pub fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self(Mutex::new(FaultList { faults: Vec::new(), all: CancellationToken::new(), random }))
    }

    pub fn inject(&self, fault: Fault) -> Injected {
        let mut list = self.0.lock();
        let injected = Injected { hits: Arc::default(), cleared: list.all.child_token() };
        list.faults.push((fault, injected.clone()));
        injected
    }

    pub fn clear(&self) {
        std::mem::take(&mut self.0.lock().all).cancel();
    }

    /// Every matching delay applies, and the oldest other fault that matches.
    pub fn apply(
        &self,
        route: Option<Route>,
        agent: Option<usize>,
        conversation_id: impl Fn() -> Option<String>,
    ) -> FaultOutcome {
        let FaultList { faults, random, .. } = &mut *self.0.lock();
        faults.retain(|(fault, injected)| {
            injected.hits() < fault.times && !injected.cleared.is_cancelled()
        });
        let mut outcome = FaultOutcome::default();
        for (fault, injected) in faults {
            let matches = (outcome.effect.is_none() || matches!(fault.effect, Effect::Delay(_)))
                && (fault.route == Route::Any || Some(fault.route) == route)
                && (fault.agent.is_none() || fault.agent == agent)
                && (fault.conversation_id.is_none() || fault.conversation_id == conversation_id());
            if matches && fault.skip > 0 {
                fault.skip -= 1;
            } else if matches && random.f64() < fault.share {
                injected.hits.fetch_add(1, Relaxed);
                match &fault.effect {
                    Effect::Delay(delay) => outcome.delay = outcome.delay.saturating_add(*delay),
                    effect => outcome.effect = Some((effect.clone(), injected.clone())),
                }
            }
        }
        outcome
    }
}
