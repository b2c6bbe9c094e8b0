//! Keeps one agent's events coming: runs its socket or poll, and its checks against history.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::{MappedMutexGuard, MutexGuard};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::Intake;
use super::coverage::{Doubt, Reason};
use super::memory::AgentMemory;
use super::reconcile::{self, Signals};
use super::refused::Route;
use crate::admin::health::Condition;
use crate::config::Transport;
use crate::event::source_of;
use crate::relay::{Agent, RelayError, Retries};
use crate::roster::{Member, condition};
use crate::source::{Acked, Capacity, Gap, Halted, Resume, Sink, SourceError};
use crate::state::agent_key;

/// A connection that has lasted this long has worked, even if no event came.
const STEADY_AFTER: Duration = Duration::from_secs(30);
/// The waits after another poll has evicted this one several times in a row. A deposed leader's
/// poll may arrive at any time, but it comes once; a real rival comes back.
const YIELD_TO_RIVAL_FOR: [u64; 4] = [0, 5, 30, 300];

pub struct Feed {
    pub intake: Intake,
    pub agent: Arc<Agent>,
    pub route: Arc<Route>,
    pub source: String,
    pub signals: Signals,
    /// When the term began, or the token came.
    pub began: Instant,
    pub member: Arc<Member>,
    /// Whether the source has worked since its last failure.
    connected: AtomicBool,
}

/// Runs until the term ends. A new token starts the feed anew, since it may be another agent's.
pub async fn run(intake: Intake, member: Arc<Member>, mut began: Instant) {
    let stop = intake.term.stop.child_token();
    while let Some((agent, replaced)) = stop.run_until_cancelled(member.identified()).await {
        let feed = Feed {
            intake: intake.clone(),
            source: source_of(&agent.id),
            route: Route::of(&member),
            signals: Signals::default(),
            began,
            member: member.clone(),
            connected: AtomicBool::new(false),
            agent,
        };
        tokio::select! {
            _ = feed.keep_going() => return,
            () = replaced => feed.memory().streaming = false,
        }
        began = Instant::now();
    }
}

impl Feed {
    async fn keep_going(&self) -> Result<(), Halted> {
        self.begin().await?;
        tokio::select! {
            biased;
            ended = self.keep_receiving() => ended,
            halted = reconcile::run(self) => Err(halted),
        }
    }

    async fn begin(&self) -> Result<(), Halted> {
        let (name, transport) = (&self.route.agent, self.agent.transport);
        let by_handle = self.agent.handle.as_ref() == Some(&self.agent.id);
        let home = by_handle.then_some(&*self.source);
        self.intake.ledger.memory().house(name, home);
        let Some(before) = self.change().recent.begin(name, transport) else {
            return Ok(());
        };
        if transport == Transport::Webhook {
            self.change().coverage().webhooks_began_at = Some(Timestamp::now());
        } else if before == Transport::Webhook {
            self.raise(Doubt::suspected(Reason::WebhookSilence));
        }
        Box::pin(self.expect_old_events()).await
    }

    async fn keep_receiving(&self) -> Result<(), Halted> {
        let stop = self.intake.term.stop.child_token();
        if self.agent.transport == Transport::Webhook {
            self.member.health.set_receiving(Condition::Working);
            stop.cancelled().await;
            return Ok(());
        }
        let (mut retries, mut evictions) = (Retries::default(), 0);
        loop {
            self.still_leads()?;
            let (started, settled_before) = (Instant::now(), self.settled_events());
            let error = match self.agent.pull(self, &stop).await {
                Ok(()) => return Ok(()),
                Err(SourceError::Halted(halted)) => return Err(halted),
                Err(SourceError::Relay(error)) => error,
            };
            self.memory().streaming = false;
            // Connecting is not enough: a failure right after each `ready` would loop at full speed.
            let steady =
                self.connected.swap(false, Ordering::Relaxed) && started.elapsed() > STEADY_AFTER;
            if steady {
                evictions = 0;
            }
            if steady || self.settled_events() > settled_before {
                retries.reset();
            }
            let wait = match error {
                RelayError::Rival => {
                    let seconds = YIELD_TO_RIVAL_FOR[evictions];
                    evictions = (evictions + 1).min(YIELD_TO_RIVAL_FOR.len() - 1);
                    Duration::from_secs(seconds)
                }
                _ => retries.after(&error),
            };
            if !wait.is_zero() {
                self.member.health.set_receiving(condition(&error));
            }
            if stop.run_until_cancelled(sleep(wait)).await.is_none() {
                return Ok(());
            }
        }
    }

    /// What the leader knows of this agent. Do not hold it across an `await`.
    pub fn memory(&self) -> MappedMutexGuard<'_, AgentMemory> {
        MutexGuard::map(self.intake.ledger.memory(), |all| all.agent(&self.source))
    }

    /// Like [`Self::memory`], for a change that the next checkpoint will save.
    pub fn change(&self) -> MappedMutexGuard<'_, AgentMemory> {
        self.intake.ledger.note_change();
        MutexGuard::map(self.intake.ledger.memory(), |all| all.change(&self.source))
    }

    pub fn raise(&self, doubt: Doubt) {
        self.change().coverage().raise(doubt);
        self.signals.doubt_raised();
    }

    fn settled_events(&self) -> u64 {
        let metrics = &self.route.metrics;
        metrics.events_published.get() + metrics.events_excluded.get()
    }

    fn position_key(&self) -> String {
        agent_key("position", &self.source)
    }
}

#[async_trait]
impl Sink for Feed {
    fn offer(&self, body: Bytes) -> Acked {
        self.intake.offer(self.route.clone(), body)
    }

    fn capacity(&self) -> &Capacity {
        &self.intake.capacity
    }

    fn still_leads(&self) -> Result<(), Halted> {
        Ok(self.intake.session().check()?)
    }

    fn connected(&self, window: usize, resume: Resume) {
        if self.connected.swap(true, Ordering::Relaxed) {
            return;
        }
        let mut agent = self.change();
        let is_new = agent.is_new();
        let in_doubt = match resume {
            Resume::AckedThrough(sequence) => {
                agent.coverage().acked_through.replace(sequence) < Some(sequence)
            }
            Resume::Unknown => true,
            Resume::OwnPosition => false,
        };
        agent.recent.fit_window(window);
        agent.streaming = true;
        drop(agent);
        if in_doubt && !is_new {
            self.raise(Doubt::suspected(Reason::OtherConsumer));
        }
        self.member.health.set_receiving(Condition::Working);
    }

    fn acknowledging(&self, through: u64) {
        self.change().coverage().acked_through = Some(through);
    }

    fn caught_up(&self) {
        self.signals.caught_up();
    }

    fn awaits_catch_up(&self) -> watch::Receiver<bool> {
        self.signals.awaits_catch_up()
    }

    fn position(&self) -> Result<Option<String>, Halted> {
        Ok(self.intake.term.state.get(&self.position_key())?)
    }

    async fn keep_position(&self, position: &str) -> Result<(), Halted> {
        let state = &self.intake.term.state;
        Ok(state.put(&self.position_key(), &position).await?)
    }

    async fn expect_old_events(&self) -> Result<(), Halted> {
        self.change().recent.expect_old_events(Timestamp::now());
        let ledger = &self.intake.ledger;
        ledger.saved().await?;
        Ok(ledger.recall().await?)
    }

    async fn report(&self, gap: Gap) -> Result<(), Halted> {
        let (reason, name, certain) = match gap {
            Gap::FullSync { through } => (Reason::FullSync, format!("full_sync:{through}"), true),
            Gap::CursorExpired { cursor } => (
                Reason::CursorExpired,
                format!("cursor_expired:{cursor}"),
                true,
            ),
            Gap::Hole {
                after,
                through,
                certain,
            } => (
                Reason::SequenceHole,
                format!("sequence_hole:{after}-{through}"),
                certain,
            ),
        };
        if !certain && self.memory().is_new() {
            return Ok(());
        }
        self.raise(Doubt::new(reason, name, certain));
        if !certain {
            return Ok(());
        }
        let held = self.signals.hold_history();
        let stop = &self.intake.term.stop;
        stop.run_until_cancelled(held).await.unwrap_or(Err(Halted))
    }
}
