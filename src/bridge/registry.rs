//! The configured agents, and who each one's token stands for at Relay.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use crate::config::AgentConfig;
use crate::relay::{Agent, ErrorKind, Relay, RelayError, RetryDelays};
use crate::telemetry::health::{AgentHealth, Condition, Health};
use crate::telemetry::metrics::{AgentMetrics, Metrics};
use crate::util::problem::Problem;

/// Keeps a thousand agents from opening a thousand connections at the start.
pub const IDENTIFY_AT_ONCE: usize = 32;
/// A standby makes no other request that would show a revoked token.
const STANDBY_ASKS_EVERY: Duration = Duration::from_secs(15);
/// With many agents, a standby asks less often.
const STANDBY_PAUSE_PER_AGENT: Duration = Duration::from_millis(500);
/// Refusals this far apart are not one lasting block.
const BLOCK_LAPSES_AFTER: Duration = Duration::from_secs(15 * 60);

pub struct AgentRegistry {
    relay: Relay,
    by_name: BTreeMap<String, Arc<RegisteredAgent>>,
    by_id: Mutex<HashMap<String, Arc<RegisteredAgent>>>,
    identifying: Semaphore,
    /// Why each agent was refused, until any one has started.
    refused_at_start: watch::Sender<Option<HashMap<String, Problem>>>,
}

pub struct RegisteredAgent {
    pub config: AgentConfig,
    pub health: AgentHealth,
    pub metrics: AgentMetrics,
    /// `None` until Relay has accepted the present token.
    pub identified: watch::Sender<Option<Arc<Agent>>>,
    /// The id under which the registry lists it.
    bound_id: Mutex<Option<String>>,
    /// When Relay first refused it, and when it last did.
    blocked: Mutex<Option<(Instant, Instant)>>,
    revalidation: Notify,
}

impl AgentRegistry {
    pub fn new(agents: &[AgentConfig], relay: Relay, health: &Health, metrics: &Metrics) -> Self {
        let register = |config: &AgentConfig| {
            let registered = RegisteredAgent {
                config: config.clone(),
                health: health.add_agent(&config.name, config.api, config.transport),
                metrics: metrics.add_agent(&config.name),
                identified: watch::Sender::new(None),
                bound_id: Mutex::new(None),
                blocked: Mutex::new(None),
                revalidation: Notify::new(),
            };
            (config.name.clone(), Arc::new(registered))
        };
        Self {
            relay,
            by_name: agents.iter().map(register).collect(),
            by_id: Mutex::default(),
            identifying: Semaphore::new(IDENTIFY_AT_ONCE),
            refused_at_start: watch::Sender::new(Some(HashMap::new())),
        }
    }

    pub fn agents(&self) -> impl ExactSizeIterator<Item = &Arc<RegisteredAgent>> {
        self.by_name.values()
    }

    /// The agent of a command that names none. There is one only if it is the only agent.
    pub fn default_agent(&self) -> Option<&Arc<RegisteredAgent>> {
        self.agents().next().filter(|_| self.agents().len() == 1)
    }

    pub fn find(&self, name_or_id: &str) -> Option<Arc<RegisteredAgent>> {
        let by_name = self.by_name.get(&name_or_id.to_ascii_lowercase()).cloned();
        by_name.or_else(|| self.by_id.lock().get(name_or_id).cloned())
    }

    pub fn knows_every_id(&self) -> bool {
        self.by_id.lock().len() == self.agents().len()
    }

    /// Resolves if Relay refuses every agent before any has started.
    pub async fn none_can_start(&self) -> Problem {
        let mut refusals = self.refused_at_start.subscribe();
        loop {
            if let Some(refused) = &*refusals.borrow_and_update()
                && refused.len() == self.agents().len()
                && let Some((name, problem)) = refused.iter().min_by_key(|(name, _)| *name)
            {
                let cause = format!("agent {name} cannot start: {}", problem.cause);
                return Problem::new(cause, &problem.fix);
            }
            refusals.changed().await.ok();
        }
    }

    /// Identifies one agent, and again whenever its token changes. Never returns.
    pub async fn keep_identified(self: Arc<Self>, registered: Arc<RegisteredAgent>) {
        let mut retries = RetryDelays::default();
        // Kept from one attempt to the next, so that no change falls between two.
        let mut token_changed = Box::pin(registered.config.token.changed());
        loop {
            let attempt = async {
                // Boxed, since thousands of agents spend their time in the wait that follows.
                match Box::pin(self.identify(&registered)).await {
                    Ok(()) => self.revalidation_due(&registered).await,
                    Err(error) => {
                        self.note_refusal(&registered, &error);
                        sleep(retries.after(&error)).await;
                    }
                }
            };
            tokio::select! {
                biased;
                () = &mut token_changed => {
                    token_changed.set(registered.config.token.changed());
                    registered.identified.send_replace(None);
                    retries.reset();
                }
                () = attempt => {}
            }
        }
    }

    async fn revalidation_due(&self, registered: &RegisteredAgent) {
        let pause = STANDBY_ASKS_EVERY.max(STANDBY_PAUSE_PER_AGENT * self.agents().len() as u32);
        while timeout(pause, registered.revalidation.notified()).await.is_err()
            && !registered.health.is_on_standby()
        {}
    }

    async fn identify(&self, registered: &Arc<RegisteredAgent>) -> Result<(), RelayError> {
        let _turn = self.identifying.acquire().await;
        // Detecting the API version again could disturb the leader's poll.
        let known = registered.identified.borrow().as_deref().map(Agent::api_version);
        let config =
            AgentConfig { api: known.or(registered.config.api), ..registered.config.clone() };
        let agent = Agent::identify(&self.relay, &config).await?;
        self.bind(&agent.id, registered)?;
        registered.health.set_identity(&agent.id, agent.api_version(), agent.transport);
        agent.check_transport().await?;

        registered.health.set_receiving(Condition::Working);
        registered.health.set_sending(Condition::Working);
        registered.unblock();
        self.refused_at_start.send_replace(None);
        if registered.identified.borrow().is_none() {
            let (api, transport) = (agent.api_version().name(), agent.transport.name());
            info!(
                agent = registered.config.name,
                id = agent.id,
                api,
                transport,
                "Relay accepts the token"
            );
            registered.identified.send_replace(Some(Arc::new(agent)));
        }
        Ok(())
    }

    /// Refuses a second token for one agent id, which would open a second socket or poll.
    fn bind(&self, id: &str, registered: &Arc<RegisteredAgent>) -> Result<(), RelayError> {
        let (mut by_id, mut bound_id) = (self.by_id.lock(), registered.bound_id.lock());
        if let Some(former) = bound_id.take() {
            by_id.remove(&former);
        }
        match by_id.entry(id.to_owned()).or_insert_with(|| registered.clone()) {
            holder if Arc::ptr_eq(holder, registered) => {
                *bound_id = Some(id.to_owned());
                Ok(())
            }
            holder => Err(RelayError::Setup(same_agent_as(&holder.config.name))),
        }
    }

    fn note_refusal(&self, registered: &RegisteredAgent, error: &RelayError) {
        registered.health.set_receiving(condition_after(error));
        if error.kind() != ErrorKind::Transient {
            registered.block();
            self.refused_at_start.send_modify(|refused| {
                if let Some(refused) = refused {
                    refused.insert(registered.config.name.clone(), error.problem());
                }
            });
        }
    }
}

impl RegisteredAgent {
    /// Waits until Relay has accepted the token. The returned future resolves when the token changes.
    pub async fn wait_identified(&self) -> (Arc<Agent>, impl Future<Output = ()> + use<>) {
        let mut changes = self.identified.subscribe();
        loop {
            let agent = changes.borrow_and_update().clone();
            if let Some(agent) = agent {
                return (agent, async move { changes.changed().await.unwrap_or_default() });
            }
            changes.changed().await.ok();
        }
    }

    /// Triggers a new check of the token at Relay.
    pub fn revalidate(&self) {
        self.revalidation.notify_one();
    }

    pub fn block(&self) {
        let (mut blocked, now) = (self.blocked.lock(), Instant::now());
        let lasting = blocked.filter(|(_, last)| now - *last < BLOCK_LAPSES_AFTER);
        *blocked = Some((lasting.map_or(now, |(since, _)| since), now));
    }

    pub fn unblock(&self) {
        *self.blocked.lock() = None;
    }

    /// How long this agent has been unable to send because of its setup.
    pub fn blocked_for(&self) -> Duration {
        self.blocked.lock().map_or(Duration::ZERO, |(since, _)| since.elapsed())
    }
}

/// An agent's health after a failure that no single message caused.
pub fn condition_after(error: &RelayError) -> Condition {
    match error.kind() {
        ErrorKind::Transient => Condition::Retrying(error.problem()),
        ErrorKind::Permanent | ErrorKind::Configuration => Condition::Blocked(error.problem()),
    }
}

pub fn same_agent_as(other: &str) -> Problem {
    Problem::new(
        format!("its token stands for the same agent as that of {other}"),
        "Remove one of the two from `[[agents]]`.",
    )
}
