//! The configured agents, and who each one's token stands for at Relay.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use crate::admin::health::{AgentHealth, Condition, Health};
use crate::admin::metrics::{AgentMetrics, Metrics};
use crate::config::{AgentConfig, Config};
use crate::problem::Problem;
use crate::relay::{Agent, ErrorKind, Relay, RelayError, Retries};

/// A thousand agents must not open a thousand connections at once just to say hello.
pub const IDENTIFY_AT_ONCE: usize = 32;
/// A standby makes no other request that would show a revoked token.
const STANDBY_ASKS_EVERY: Duration = Duration::from_secs(15);
/// Stretches that time for a large fleet.
const STANDBY_PAUSE_PER_AGENT: Duration = Duration::from_millis(500);
/// Refusals this far apart are not one lasting block.
const BLOCK_LAPSES_AFTER: Duration = Duration::from_secs(15 * 60);

pub struct Roster {
    pub members: Vec<Arc<Member>>,
    relay: Relay,
    by_name: HashMap<String, Arc<Member>>,
    by_id: Mutex<HashMap<String, Arc<Member>>>,
    identifying: Semaphore,
    /// Why each agent was refused, until any one has started.
    refused_at_start: watch::Sender<Option<HashMap<String, Problem>>>,
}

pub struct Member {
    pub config: AgentConfig,
    pub health: AgentHealth,
    pub metrics: AgentMetrics,
    /// `None` until Relay has accepted the present token.
    pub agent: watch::Sender<Option<Arc<Agent>>>,
    /// The id under which the roster lists it.
    bound_id: Mutex<Option<String>>,
    /// When Relay first refused it, and when it last did.
    blocked: Mutex<Option<(Instant, Instant)>>,
    doubted: Notify,
}

impl Roster {
    pub fn new(config: &Config, health: &Health, metrics: &Metrics) -> Result<Self, Problem> {
        let agents = config.agents.iter().zip(&metrics.agents).enumerate();
        let members = agents.map(|(index, (config, metrics))| Member {
            config: config.clone(),
            health: health.agent(index),
            metrics: metrics.clone(),
            agent: watch::Sender::new(None),
            bound_id: Mutex::new(None),
            blocked: Mutex::new(None),
            doubted: Notify::new(),
        });
        let members: Vec<_> = members.map(Arc::new).collect();
        let named = |member: &Arc<Member>| (member.config.name.clone(), member.clone());
        Ok(Self {
            relay: Relay::new(&config.relay)?,
            by_name: members.iter().map(named).collect(),
            by_id: Mutex::default(),
            identifying: Semaphore::new(IDENTIFY_AT_ONCE),
            refused_at_start: watch::Sender::new(Some(HashMap::new())),
            members,
        })
    }

    pub fn find(&self, name_or_id: &str) -> Option<Arc<Member>> {
        let by_name = self.by_name.get(&name_or_id.to_ascii_lowercase()).cloned();
        by_name.or_else(|| self.by_id.lock().get(name_or_id).cloned())
    }

    pub fn knows_every_id(&self) -> bool {
        self.by_id.lock().len() == self.members.len()
    }

    /// Resolves if Relay refuses every agent before any has started.
    pub async fn none_can_start(&self) -> Problem {
        let mut refusals = self.refused_at_start.subscribe();
        loop {
            if let Some(refused) = &*refusals.borrow_and_update()
                && refused.len() == self.members.len()
                && let Some((name, problem)) = refused.iter().min_by_key(|(name, _)| *name)
            {
                let cause = format!("agent {name} cannot start: {}", problem.cause);
                return Problem::new(cause, &problem.fix);
            }
            refusals.changed().await.ok();
        }
    }

    /// Identifies one member, and again whenever its token changes. Never returns.
    pub async fn keep_identified(self: Arc<Self>, member: Arc<Member>) {
        let mut retries = Retries::default();
        // Kept from one attempt to the next, so that no change falls between two.
        let mut token_changed = Box::pin(member.config.token.changed());
        loop {
            let attempt = async {
                match self.identify(&member).await {
                    Ok(()) => self.reason_to_ask_again(&member).await,
                    Err(error) => {
                        self.note_refusal(&member, &error);
                        sleep(retries.after(&error)).await;
                    }
                }
            };
            tokio::select! {
                biased;
                () = &mut token_changed => {
                    token_changed.set(member.config.token.changed());
                    member.agent.send_replace(None);
                    retries.reset();
                }
                () = attempt => {}
            }
        }
    }

    async fn reason_to_ask_again(&self, member: &Member) {
        let pause = STANDBY_ASKS_EVERY.max(STANDBY_PAUSE_PER_AGENT * self.members.len() as u32);
        while timeout(pause, member.doubted.notified()).await.is_err()
            && !member.health.is_on_standby()
        {}
    }

    async fn identify(&self, member: &Arc<Member>) -> Result<(), RelayError> {
        let _turn = self.identifying.acquire().await;
        // Detecting the generation again could disturb the leader's poll.
        let known = member.agent.borrow().as_deref().map(Agent::generation);
        let config = AgentConfig {
            api: known.or(member.config.api),
            ..member.config.clone()
        };
        let agent = Agent::identify(&self.relay, &config).await?;
        self.bind(&agent.id, member)?;
        (member.health).set_identity(&agent.id, agent.generation(), agent.transport);
        agent.check_transport().await?;

        member.health.set_receiving(Condition::Working);
        member.health.set_sending(Condition::Working);
        member.unblock();
        self.refused_at_start.send_replace(None);
        if member.agent.borrow().is_none() {
            let (api, transport) = (agent.generation().name(), agent.transport.name());
            info!(
                agent = member.config.name,
                id = agent.id,
                api,
                transport,
                "Relay accepts the token"
            );
            member.agent.send_replace(Some(Arc::new(agent)));
        }
        Ok(())
    }

    /// Two members with one id would be two sockets or pollers.
    fn bind(&self, id: &str, member: &Arc<Member>) -> Result<(), RelayError> {
        let (mut by_id, mut bound_id) = (self.by_id.lock(), member.bound_id.lock());
        if let Some(former) = bound_id.take() {
            by_id.remove(&former);
        }
        match by_id.entry(id.to_owned()).or_insert_with(|| member.clone()) {
            holder if Arc::ptr_eq(holder, member) => {
                *bound_id = Some(id.to_owned());
                Ok(())
            }
            holder => Err(RelayError::Setup(same_agent_as(&holder.config.name))),
        }
    }

    fn note_refusal(&self, member: &Member, error: &RelayError) {
        member.health.set_receiving(condition(error));
        if error.kind() != ErrorKind::Passing {
            member.block();
            self.refused_at_start.send_modify(|refused| {
                if let Some(refused) = refused {
                    refused.insert(member.config.name.clone(), error.problem());
                }
            });
        }
    }
}

impl Member {
    /// Waits until the member is identified. The future beside it resolves when that ends.
    pub async fn identified(&self) -> (Arc<Agent>, impl Future<Output = ()> + use<>) {
        let mut changes = self.agent.subscribe();
        loop {
            let agent = changes.borrow_and_update().clone();
            if let Some(agent) = agent {
                return (
                    agent,
                    async move { changes.changed().await.unwrap_or_default() },
                );
            }
            changes.changed().await.ok();
        }
    }

    /// Asks Relay about the token again, since what a former leader last saw may no longer hold.
    pub fn doubt(&self) {
        self.doubted.notify_one();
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
        (self.blocked.lock()).map_or(Duration::ZERO, |(since, _)| since.elapsed())
    }
}

/// What a failure means for an agent's health, where no single message is to blame.
pub fn condition(error: &RelayError) -> Condition {
    match error.kind() {
        ErrorKind::Passing => Condition::Retrying(error.problem()),
        ErrorKind::ThisMessage | ErrorKind::ThisSetup => Condition::Blocked(error.problem()),
    }
}

pub fn same_agent_as(other: &str) -> Problem {
    Problem::new(
        format!("its token stands for the same agent as that of {other}"),
        "Remove one of the two from `[[agents]]`.",
    )
}
