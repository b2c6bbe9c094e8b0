//! One agent's event feed: the sink that its socket or poll delivers to.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::{MappedMutexGuard, MutexGuard};
use tokio::sync::watch;
use tokio::time::Instant;

use super::context::InboundContext;
use super::coverage::{GapReason, OpenGap};
use super::dedupe_cache::AgentCache;
use super::receiving_agent::ReceivingAgent;
use super::reconcile_signals::ReconcileSignals;
use crate::bridge::registry::RegisteredAgent;
use crate::bridge::state::agent_key;
use crate::model::api::Transport;
use crate::model::event::source_of;
use crate::relay::Agent;
use crate::relay::source::{Acked, Capacity, Gap, Halted, Resume, Sink};
use crate::telemetry::health::Condition;
use crate::util::clock;

pub struct AgentFeed {
    pub inbound: InboundContext,
    pub agent: Arc<Agent>,
    pub recipient: Arc<ReceivingAgent>,
    /// The CloudEvents `source` of the agent's events, which keys its saved state.
    pub agent_source: String,
    pub signals: ReconcileSignals,
    /// When the term began, or the token came.
    pub began: Instant,
    pub registered: Arc<RegisteredAgent>,
    /// Whether the source has worked since its last failure.
    pub connected: AtomicBool,
}

impl AgentFeed {
    pub fn new(
        inbound: &InboundContext,
        registered: &Arc<RegisteredAgent>,
        agent: Arc<Agent>,
        began: Instant,
    ) -> Self {
        Self {
            inbound: inbound.clone(),
            agent_source: source_of(&agent.id),
            recipient: ReceivingAgent::of(registered),
            signals: ReconcileSignals::default(),
            registered: registered.clone(),
            connected: AtomicBool::new(false),
            began,
            agent,
        }
    }

    /// Records the agent's name and transport. After a change of transport, Relay may repeat old events.
    pub async fn begin(&self) -> Result<(), Halted> {
        let (name, transport) = (&self.recipient.agent, self.agent.transport);
        let by_handle = self.agent.handle.as_ref() == Some(&self.agent.id);
        let alias = by_handle.then_some(&*self.agent_source);
        self.inbound.checkpointer.cache().set_alias(name, alias);
        let Some(before) = self.cache_for_update().record.set_agent(name, transport) else {
            return Ok(());
        };
        if transport == Transport::Webhook {
            self.cache_for_update().coverage().webhooks_began_at = Some(clock::now());
        } else if before == Transport::Webhook {
            self.add_gap(OpenGap::suspected(GapReason::WebhookSilence));
        }
        Box::pin(self.expect_old_events()).await
    }

    /// This agent's part of the dedupe cache. Do not hold it across an `await`.
    pub fn cache(&self) -> MappedMutexGuard<'_, AgentCache> {
        MutexGuard::map(self.inbound.checkpointer.cache(), |all| all.agent(&self.agent_source))
    }

    /// Like [`Self::cache`], for a change that the next checkpoint will save.
    pub fn cache_for_update(&self) -> MappedMutexGuard<'_, AgentCache> {
        self.inbound.checkpointer.note_change();
        MutexGuard::map(self.inbound.checkpointer.cache(), |all| {
            all.agent_for_update(&self.agent_source)
        })
    }

    pub fn add_gap(&self, open_gap: OpenGap) {
        self.cache_for_update().coverage().add_gap(open_gap);
        self.signals.gap_opened();
    }

    fn position_key(&self) -> String {
        agent_key("position", &self.agent_source)
    }
}

#[async_trait]
impl Sink for AgentFeed {
    fn offer(&self, body: Bytes) -> Acked {
        self.inbound.offer(self.recipient.clone(), body)
    }

    fn capacity(&self) -> &Capacity {
        &self.inbound.capacity
    }

    fn still_leads(&self) -> Result<(), Halted> {
        Ok(self.inbound.session().check()?)
    }

    fn connected(&self, window: usize, resume: Resume) {
        if self.connected.swap(true, Ordering::Relaxed) {
            return;
        }
        let mut agent = self.cache_for_update();
        let is_new = agent.is_new();
        let may_have_other_consumer = match resume {
            Resume::AckedThrough(sequence) => {
                agent.coverage().acked_through.replace(sequence) < Some(sequence)
            }
            Resume::Unknown => true,
            Resume::OwnPosition => false,
        };
        agent.record.set_window(window);
        agent.streaming = true;
        drop(agent);
        if may_have_other_consumer && !is_new {
            self.add_gap(OpenGap::suspected(GapReason::OtherConsumer));
        }
        self.registered.health.set_receiving(Condition::Working);
    }

    fn acknowledging(&self, through: u64) {
        self.cache_for_update().coverage().acked_through = Some(through);
    }

    fn caught_up(&self) {
        self.signals.caught_up();
    }

    fn awaits_catch_up(&self) -> watch::Receiver<bool> {
        self.signals.awaits_catch_up()
    }

    fn position(&self) -> Result<Option<String>, Halted> {
        Ok(self.inbound.term.state.get(&self.position_key())?)
    }

    async fn save_position(&self, position: &str) -> Result<(), Halted> {
        let state = &self.inbound.term.state;
        Ok(state.put(&self.position_key(), &position).await?)
    }

    async fn expect_old_events(&self) -> Result<(), Halted> {
        self.cache_for_update().record.expect_old_events(clock::now());
        let checkpointer = &self.inbound.checkpointer;
        checkpointer.saved().await?;
        Ok(checkpointer.load_ids().await?)
    }

    async fn report(&self, gap: Gap) -> Result<(), Halted> {
        let (reason, name, certain) = match gap {
            Gap::FullSync { through } => {
                (GapReason::FullSync, format!("full_sync:{through}"), true)
            }
            Gap::CursorExpired { cursor } => {
                (GapReason::CursorExpired, format!("cursor_expired:{cursor}"), true)
            }
            Gap::Missing { after, through, certain } => {
                (GapReason::SequenceHole, format!("sequence_hole:{after}-{through}"), certain)
            }
        };
        if !certain && self.cache().is_new() {
            return Ok(());
        }
        self.add_gap(OpenGap::new(reason, name, certain));
        if !certain {
            return Ok(());
        }
        let staged = self.signals.stage_history();
        let stop = &self.inbound.term.stop;
        stop.run_until_cancelled(staged).await.unwrap_or(Err(Halted))
    }
}
