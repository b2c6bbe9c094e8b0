//! The health of the broker session and of each agent. An outage and its recovery are logged once.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use crate::model::api::{ApiVersion, Transport};
use crate::util::problem::Problem;

/// A snapshot of one replica's health, as `/status` shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReplicaStatus {
    /// This replica's name, as the lease shows it.
    pub instance: String,
    pub started_at: Timestamp,
    pub role: Role,
    /// The replica that holds the lease. A standby cannot tell on RabbitMQ.
    pub leader: Option<String>,
    pub relay_url: String,
    pub broker_kind: String,
    pub prefix: String,
    pub broker: Condition,
    /// Existing broker settings that break a guarantee.
    pub warnings: Vec<Problem>,
    /// How many the broker holds. `None` before the first count, and while counting fails.
    pub dead_letters: Option<u64>,
    /// In the order in which they were added.
    pub agents: Vec<AgentStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// No session with the broker.
    Connecting,
    Standby,
    Leader,
    Stopping,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentStatus {
    pub name: String,
    pub id: Option<String>,
    pub api: Option<ApiVersion>,
    pub transport: Option<Transport>,
    /// Whether Relay accepts the token, and on the leader whether the socket or poll works.
    pub receiving: Condition,
    pub sending: Condition,
}

/// Whether one part of the bridge works.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum Condition {
    Starting,
    Working,
    /// A transient failure.
    Retrying(Problem),
    /// A failure that an operator has to fix.
    Blocked(Problem),
}

impl Condition {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Working => "working",
            Self::Retrying(_) => "retrying",
            Self::Blocked(_) => "blocked",
        }
    }

    pub fn problem(&self) -> Option<&Problem> {
        match self {
            Self::Retrying(problem) | Self::Blocked(problem) => Some(problem),
            Self::Starting | Self::Working => None,
        }
    }

    /// Logs a change of state, but not each new wording of the same outage.
    fn change(&mut self, new: Self, part: &str, agent: Option<&str>) {
        let same_outage = match (&*self, &new) {
            (Self::Retrying(_), Self::Retrying(_)) => true,
            (Self::Blocked(old), Self::Blocked(new)) => old.fix == new.fix,
            _ => false,
        };
        if *self != new && !same_outage {
            match (self.problem(), new.problem()) {
                (_, Some(Problem { cause, fix })) => warn!(agent, cause, fix, "{part} has stopped"),
                (Some(_), None) => info!(agent, "{part} has recovered"),
                (None, None) => {}
            }
        }
        *self = new;
    }
}

impl AgentStatus {
    /// The worse of the two directions.
    pub fn condition(&self) -> &Condition {
        match (&self.receiving, &self.sending) {
            (Condition::Blocked(_), _) | (_, Condition::Starting | Condition::Working) => {
                &self.receiving
            }
            (_, sending) => sending,
        }
    }
}

impl ReplicaStatus {
    /// Why this replica should get no traffic; empty when it is ready.
    ///
    /// One working agent is enough. Otherwise one revoked token would stop every agent's webhooks.
    pub fn reasons_not_ready(&self) -> Vec<String> {
        let explain = |part: &str, condition: &Condition| match condition.problem() {
            Some(problem) => format!("{part}: {problem}"),
            None => format!("{part}: starting"),
        };
        // Webhooks need only the broker, so they outlast an outage of Relay's API.
        let works = |agent: &AgentStatus| match agent.receiving {
            Condition::Working => !matches!(agent.sending, Condition::Blocked(_)),
            Condition::Retrying(_) => agent.transport == Some(Transport::Webhook),
            Condition::Starting | Condition::Blocked(_) => false,
        };
        if self.role == Role::Stopping {
            vec!["stopping".to_owned()]
        } else if self.broker != Condition::Working {
            vec![explain("broker", &self.broker)]
        } else if self.role == Role::Connecting {
            vec!["broker: connecting".to_owned()]
        } else if self.agents.iter().any(works) {
            Vec::new()
        } else {
            let agents = self.agents.iter();
            agents
                .map(|agent| explain(&format!("agent {}", agent.name), agent.condition()))
                .collect()
        }
    }
}

/// The live [`ReplicaStatus`]. Clones share it.
#[derive(Clone, Debug)]
pub struct Health(Arc<Mutex<IndexedStatus>>);

#[derive(Debug)]
struct IndexedStatus {
    status: ReplicaStatus,
    /// Where each name is in `status.agents`.
    agent_index: HashMap<Arc<str>, usize>,
}

impl Health {
    pub fn new(instance: &str, relay_url: &str, broker_kind: &str, prefix: &str) -> Self {
        let status = ReplicaStatus {
            instance: instance.to_owned(),
            started_at: Timestamp::now(),
            role: Role::Connecting,
            leader: None,
            relay_url: relay_url.to_owned(),
            broker_kind: broker_kind.to_owned(),
            prefix: prefix.to_owned(),
            broker: Condition::Starting,
            warnings: Vec::new(),
            dead_letters: None,
            agents: Vec::new(),
        };
        Self(Arc::new(Mutex::new(IndexedStatus { status, agent_index: HashMap::new() })))
    }

    /// The handle of the agent called `name`. A name that is already listed keeps its entry.
    pub fn add_agent(
        &self,
        name: &str,
        api: Option<ApiVersion>,
        transport: Option<Transport>,
    ) -> AgentHealth {
        let handle = AgentHealth { health: self.clone(), name: name.into() };
        let IndexedStatus { status, agent_index } = &mut *self.0.lock();
        agent_index.entry(handle.name.clone()).or_insert_with(|| {
            status.agents.push(AgentStatus {
                name: name.to_owned(),
                id: None,
                api,
                transport,
                receiving: Condition::Starting,
                sending: Condition::Working,
            });
            status.agents.len() - 1
        });
        handle
    }

    pub fn status(&self) -> ReplicaStatus {
        self.0.lock().status.clone()
    }

    /// `Stopping` is final.
    pub fn set_role(&self, role: Role) {
        let status = &mut self.0.lock().status;
        if status.role != Role::Stopping {
            status.role = role;
            status.leader = (role == Role::Leader).then(|| status.instance.clone());
        }
    }

    /// Records the lease's holder as a standby sees it. In any other role, it is ignored.
    pub fn set_leader(&self, holder: Option<String>) {
        let status = &mut self.0.lock().status;
        if status.role == Role::Standby {
            status.leader = holder;
        }
    }

    pub fn set_broker(&self, condition: Condition) {
        let status = &mut self.0.lock().status;
        status.broker.change(condition, "the broker session", None);
    }

    /// Logs the warnings that are new.
    pub fn set_warnings(&self, warnings: Vec<Problem>) {
        let status = &mut self.0.lock().status;
        for Problem { cause, fix } in warnings.iter().filter(|new| !status.warnings.contains(new)) {
            warn!(cause, fix, "a broker setting breaks a guarantee");
        }
        status.warnings = warnings;
    }

    pub fn set_dead_letters(&self, count: impl Into<Option<u64>>) {
        self.0.lock().status.dead_letters = count.into();
    }
}

/// Updates one agent's entry in [`Health`].
#[derive(Clone)]
pub struct AgentHealth {
    health: Health,
    name: Arc<str>,
}

impl AgentHealth {
    fn update(&self, change: impl FnOnce(&mut AgentStatus)) {
        let mut shared = self.health.0.lock();
        if let Some(&index) = shared.agent_index.get(&self.name) {
            change(&mut shared.status.agents[index]);
        }
    }

    pub fn is_on_standby(&self) -> bool {
        self.health.0.lock().status.role == Role::Standby
    }

    pub fn set_identity(&self, id: &str, api: ApiVersion, transport: Transport) {
        self.update(|agent| {
            agent.id = Some(id.to_owned());
            agent.api = Some(api);
            agent.transport = Some(transport);
        });
    }

    pub fn set_receiving(&self, condition: Condition) {
        let name = Some(&*self.name);
        self.update(|agent| agent.receiving.change(condition, "receiving", name));
    }

    pub fn set_sending(&self, condition: Condition) {
        let name = Some(&*self.name);
        self.update(|agent| agent.sending.change(condition, "sending", name));
    }
}
