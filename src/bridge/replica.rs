//! What one process keeps from one broker session to the next.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::outbound::Senders;
use super::registry::AgentRegistry;
use super::state::origin_of;
use super::webhook_router::WebhookRouter;
use crate::broker::{BrokerError, Connector};
use crate::config::Config;
use crate::relay::Relay;
use crate::telemetry::health::{Condition, Health, Role};
use crate::telemetry::metrics::Metrics;
use crate::util::problem::Problem;

pub struct Replica {
    pub config: Arc<Config>,
    pub connector: Arc<dyn Connector>,
    /// Names this process in the lease.
    pub instance: String,
    pub health: Health,
    pub metrics: Arc<Metrics>,
    pub registry: Arc<AgentRegistry>,
    pub senders: Arc<Senders>,
    pub webhook_router: Arc<WebhookRouter>,
    pub webhook_server: TaskTracker,
    pub stop: CancellationToken,
    /// Until then an earlier leader may act.
    predecessor_gone_at: Mutex<Instant>,
}

/// Why a session with the broker is over.
pub enum SessionError {
    Broker(BrokerError),
    /// The prefix belongs to another Relay, or to a newer release.
    WrongPrefix(Problem),
}

impl From<BrokerError> for SessionError {
    fn from(error: BrokerError) -> Self {
        Self::Broker(error)
    }
}

impl Replica {
    pub fn new(
        config: Config,
        connector: Arc<dyn Connector>,
        relay: Relay,
        stop: CancellationToken,
    ) -> Self {
        let (instance, broker) = (instance_name(), &config.broker);
        let relay_url = config.relay.url.origin().ascii_serialization();
        let health = Health::new(&instance, &relay_url, broker.kind.name(), &broker.prefix);
        let metrics = Metrics::default();
        let registry = AgentRegistry::new(&config.agents, relay, &health, &metrics);
        let origin = origin_of(&config.relay.url);
        let webhook_router = WebhookRouter::new(broker.destinations.clone(), origin, stop.clone());
        Self {
            config: Arc::new(config),
            metrics: Arc::new(metrics),
            registry: Arc::new(registry),
            senders: Arc::default(),
            webhook_router: Arc::new(webhook_router),
            webhook_server: TaskTracker::new(),
            predecessor_gone_at: Mutex::new(Instant::now()),
            connector,
            instance,
            health,
            stop,
        }
    }

    /// How long to wait for the last leader's writes. If a session was lost during such a wait,
    /// the lease shows only this process's own claim, so the rest of that wait is remembered here.
    pub fn remaining_predecessor_wait(&self, wait: Duration) -> Duration {
        let (mut gone_at, now) = (self.predecessor_gone_at.lock(), Instant::now());
        *gone_at = (*gone_at).max(now + wait);
        *gone_at - now
    }

    /// A standby neither receives nor sends, so it checks each failing agent's token afresh.
    pub fn step_down(&self) {
        self.health.set_role(Role::Connecting);
        for status in self.health.status().agents {
            if *status.condition() != Condition::Working
                && let Some(agent) = self.registry.find(&status.name)
                && agent.identified.borrow().is_some()
            {
                agent.revalidate();
            }
        }
    }
}

/// The host's name, which in Kubernetes is the pod's, made unique to this run.
fn instance_name() -> String {
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "bridge".to_owned());
    format!("{host}-{:08x}", uuid::Uuid::new_v4().as_fields().0)
}
