//! Keeps one agent's events coming: runs its socket or poll, or watches its webhooks for silence.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::refused::Route;
use super::{Intake, gap};
use crate::admin::health::Condition;
use crate::config::Transport;
use crate::event::source_of;
use crate::relay::{Agent, RelayError, Retries};
use crate::roster::{Member, condition};
use crate::source::{Acked, Gap, Halted, Sink, SourceError};
use crate::state::agent_key;

/// A connection that has lasted this long has worked, even if no event came.
const STEADY_AFTER: Duration = Duration::from_secs(30);
/// Just after a takeover, the rival may be the predecessor's last poll.
const PREDECESSOR_POLLS_FOR: Duration = Duration::from_secs(45);
const YIELD_TO_RIVAL_FOR: Duration = Duration::from_secs(5 * 60);
const LISTEN_FOR_SILENCE_EVERY: Duration = Duration::from_secs(60);

pub struct Feed {
    pub intake: Intake,
    pub agent: Arc<Agent>,
    pub route: Arc<Route>,
    pub source: String,
    member: Arc<Member>,
    /// Whether the source has worked since its last failure.
    connected: AtomicBool,
}

/// Runs until the term ends. A new token starts the feed anew, since it may be another agent's.
pub async fn run(intake: Intake, member: Arc<Member>) {
    let stop = intake.term.stop.child_token();
    while let Some((agent, replaced)) = stop.run_until_cancelled(member.identified()).await {
        let feed = Feed {
            intake: intake.clone(),
            source: source_of(&agent.id),
            route: Route::of(&member),
            member: member.clone(),
            connected: AtomicBool::new(false),
            agent,
        };
        tokio::select! {
            _ = feed.keep_going() => return,
            () = replaced => {}
        }
    }
}

impl Feed {
    async fn keep_going(&self) -> Result<(), Halted> {
        let (stop, transport) = (self.intake.term.stop.child_token(), self.agent.transport);
        let ledger = &self.intake.ledger;
        let by_handle = self.agent.handle.as_ref() == Some(&self.agent.id);
        let home = by_handle.then_some(&*self.source);
        ledger.memory().house(&self.route.agent, home);
        let changed = (ledger.memory().change(&self.source)).begin(
            &self.route.agent,
            transport,
            Timestamp::now(),
        );
        ledger.note_change();
        if changed {
            self.expect_old_events().await?;
        }

        let (began, mut retries, mut met_rival) = (Instant::now(), Retries::default(), false);
        loop {
            self.still_leads()?;
            let (started, settled_before) = (Instant::now(), self.settled_events());
            let ended = match transport {
                Transport::Webhook => stop
                    .run_until_cancelled(self.watch())
                    .await
                    .unwrap_or(Ok(())),
                Transport::Websocket | Transport::Poll => self.agent.pull(self, &stop).await,
            };
            let error = match ended {
                Ok(()) => return Ok(()),
                Err(SourceError::Halted(halted)) => return Err(halted),
                Err(SourceError::Relay(error)) => error,
            };
            // Connecting is not enough: a failure right after each `ready` would loop at full speed.
            let steady =
                self.connected.swap(false, Ordering::Relaxed) && started.elapsed() > STEADY_AFTER;
            if steady || self.settled_events() > settled_before {
                retries.reset();
            }
            let wait = match error {
                RelayError::Rival if !met_rival && began.elapsed() < PREDECESSOR_POLLS_FOR => {
                    met_rival = true;
                    continue;
                }
                RelayError::Rival => YIELD_TO_RIVAL_FOR,
                _ => retries.after(&error),
            };
            self.member.health.set_receiving(condition(&error));
            if stop.run_until_cancelled(sleep(wait)).await.is_none() {
                return Ok(());
            }
        }
    }

    fn settled_events(&self) -> u64 {
        let metrics = &self.route.metrics;
        metrics.events_published.get() + metrics.events_excluded.get()
    }

    /// Looks at history after each silence that outlasts Relay's retries, and once per such span
    /// while it goes on.
    async fn watch(&self) -> Result<(), SourceError> {
        let retries = self.agent.webhook_retries();
        loop {
            let now = Timestamp::now();
            let silence = self.intake.ledger.memory().agent(&self.source).silence(now);
            let wait = if silence >= retries {
                let until = now.checked_sub(retries).unwrap_or(now);
                self.fill(Gap::Silence { until }).await?;
                retries
            } else {
                self.intake
                    .ledger
                    .memory()
                    .agent(&self.source)
                    .forgive_silence();
                LISTEN_FOR_SILENCE_EVERY
            };
            self.connected(0);
            sleep(wait).await;
        }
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

    fn still_leads(&self) -> Result<(), Halted> {
        Ok(self.intake.session().check()?)
    }

    fn connected(&self, window: usize) {
        if !self.connected.swap(true, Ordering::Relaxed) {
            self.intake
                .ledger
                .memory()
                .change(&self.source)
                .fit_window(window);
            self.member.health.set_receiving(Condition::Working);
        }
    }

    fn position(&self) -> Result<Option<String>, Halted> {
        Ok(self.intake.term.state.get(&self.position_key())?)
    }

    async fn keep_position(&self, position: &str) -> Result<(), Halted> {
        Ok(self
            .intake
            .term
            .state
            .put(&self.position_key(), &position)
            .await?)
    }

    async fn expect_old_events(&self) -> Result<(), Halted> {
        let ledger = &self.intake.ledger;
        ledger
            .memory()
            .change(&self.source)
            .expect_old_events(Timestamp::now());
        ledger.saved().await?;
        Ok(ledger.recall().await?)
    }

    async fn fill(&self, gap: Gap) -> Result<(), SourceError> {
        let filled = self
            .intake
            .term
            .stop
            .run_until_cancelled(gap::fill(self, gap));
        filled.await.unwrap_or(Err(Halted.into()))
    }
}
