//! How the bridge is doing. Logs say once what broke and once that it has recovered.

use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use crate::config::{Config, Generation, Transport};
use crate::problem::Problem;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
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
    /// Existing broker settings that break a promise.
    pub warnings: Vec<Problem>,
    /// `None` until the broker has been asked, and while it does not say.
    pub dead_letters: Option<u64>,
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
    pub api: Option<Generation>,
    pub transport: Option<Transport>,
    /// The token, and on the leader the socket or poll.
    pub receiving: Condition,
    pub sending: Condition,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum Condition {
    Starting,
    Working,
    /// Expected to pass by itself.
    Retrying(Problem),
    /// Someone has to act.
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

impl Status {
    /// Why this replica should get no traffic; empty when it is ready.
    ///
    /// One working agent is enough, or its neighbour's revoked token would cost it its webhooks.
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

#[derive(Clone, Debug)]
pub struct Health(Arc<Mutex<Status>>);

impl Health {
    pub fn new(config: &Config, instance: &str) -> Self {
        let agents = config.agents.iter().map(|agent| AgentStatus {
            name: agent.name.clone(),
            id: None,
            api: agent.api,
            transport: agent.transport,
            receiving: Condition::Starting,
            sending: Condition::Working,
        });
        Self(Arc::new(Mutex::new(Status {
            instance: instance.to_owned(),
            started_at: Timestamp::now(),
            role: Role::Connecting,
            leader: None,
            relay_url: config.relay.url.origin().ascii_serialization(),
            broker_kind: config.broker.kind.name().to_owned(),
            prefix: config.broker.prefix.clone(),
            broker: Condition::Starting,
            warnings: Vec::new(),
            dead_letters: None,
            agents: agents.collect(),
        })))
    }

    pub fn status(&self) -> Status {
        self.0.lock().clone()
    }

    /// `Stopping` is final.
    pub fn set_role(&self, role: Role) {
        let mut status = self.0.lock();
        if status.role != Role::Stopping {
            status.role = role;
            status.leader = (role == Role::Leader).then(|| status.instance.clone());
        }
    }

    /// Whom the lease names. A leader knows better.
    pub fn set_leader(&self, holder: Option<String>) {
        let mut status = self.0.lock();
        if status.role == Role::Standby {
            status.leader = holder;
        }
    }

    pub fn set_broker(&self, condition: Condition) {
        let mut status = self.0.lock();
        status.broker.change(condition, "the broker session", None);
    }

    pub fn set_warnings(&self, warnings: Vec<Problem>) {
        let mut status = self.0.lock();
        for Problem { cause, fix } in warnings.iter().filter(|new| !status.warnings.contains(new)) {
            warn!(cause, fix, "a broker setting breaks a promise");
        }
        status.warnings = warnings;
    }

    pub fn set_dead_letters(&self, count: impl Into<Option<u64>>) {
        self.0.lock().dead_letters = count.into();
    }

    /// The part that belongs to `config.agents[index]`.
    pub fn agent(&self, index: usize) -> AgentHealth {
        AgentHealth {
            health: self.clone(),
            index,
        }
    }
}

#[derive(Clone)]
pub struct AgentHealth {
    health: Health,
    index: usize,
}

impl AgentHealth {
    fn update(&self, change: impl FnOnce(&mut AgentStatus)) {
        if let Some(agent) = self.health.0.lock().agents.get_mut(self.index) {
            change(agent);
        }
    }

    pub fn is_on_standby(&self) -> bool {
        self.health.0.lock().role == Role::Standby
    }

    pub fn set_identity(&self, id: &str, api: Generation, transport: Transport) {
        self.update(|agent| {
            agent.id = Some(id.to_owned());
            agent.api = Some(api);
            agent.transport = Some(transport);
        });
    }

    pub fn set_receiving(&self, condition: Condition) {
        self.update(|agent| {
            agent
                .receiving
                .change(condition, "receiving", Some(&agent.name))
        });
    }

    pub fn set_sending(&self, condition: Condition) {
        self.update(|agent| {
            agent
                .sending
                .change(condition, "sending", Some(&agent.name))
        });
    }
}
