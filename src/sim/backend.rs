//! All that the simulator's routes serve: the agents, the faults and the request log.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::agent::Agent;
use super::options::Options;
use super::record::Request;
use super::request_faults::Faults;
use super::state::shared::SharedState;
use super::{ids, webhook_sender};

pub struct SimBackend {
    pub shared: Arc<SharedState>,
    pub agents: RwLock<Vec<Agent>>,
    pub faults: Faults,
    pub requests: Mutex<Vec<Request>>,
    /// Where all of the simulator's tasks run.
    pub runtime: Handle,
    /// One per agent.
    webhook_senders: Mutex<JoinSet<()>>,
}

impl SimBackend {
    pub fn new(options: Options, url: String, runtime: Handle) -> Self {
        Self {
            faults: Faults::new(options.seed),
            shared: Arc::new(SharedState::new(options, url)),
            agents: RwLock::default(),
            requests: Mutex::default(),
            runtime,
            webhook_senders: Mutex::default(),
        }
    }

    /// Starts or ends an outage for webhooks and sockets. An outage cuts the sockets.
    pub fn set_available(&self, up: bool) {
        self.shared.up.store(up, SeqCst);
        for agent in self.agents.read().iter() {
            if up {
                // Any update starts the webhooks that are due.
                agent.update(|_| ());
            } else {
                agent.drop_sockets();
            }
        }
    }

    pub fn add_agent(&self, token: Option<String>, id: Option<Arc<str>>) -> Agent {
        let mut agents = self.agents.write();
        let token = token.unwrap_or_else(|| format!("rly_live_sim_{}", agents.len() + 1));
        let id = id.unwrap_or_else(|| ids::new_id(self.shared.options.generation, "agt"));
        self.shared.tokens.write().insert(token.clone(), agents.len());
        let agent = Agent::new(self.shared.clone(), agents.len(), id, token);
        let sender = webhook_sender::run(agent.clone());
        self.webhook_senders.lock().spawn_on(sender, &self.runtime);
        agents.push(agent.clone());
        agent
    }

    pub fn authenticate(&self, token: &str) -> Option<Agent> {
        let index = *self.shared.tokens.read().get(token)?;
        self.agents.read().get(index).cloned()
    }
}
