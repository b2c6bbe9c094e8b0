//! What all agents have in common.

use std::{
    collections::{HashMap, HashSet},
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, OnceLock},
};

use parking_lot::{Mutex, RwLock};
use tokio::{
    runtime::Handle,
    sync::{broadcast, watch},
};

use super::{Agent, Happening, Options, Request, api::attachment::Attachment, fault::Faults, ids};

/// The agents, and what stands before them.
pub struct World {
    pub shared: Arc<Shared>,
    pub agents: RwLock<Vec<Agent>>,
    pub faults: Faults,
    pub requests: Mutex<Vec<Request>>,
}

/// What an agent can reach. It holds no agent, so there is no cycle.
pub struct Shared {
    pub options: Options,
    pub url: String,
    pub runtime: Handle,
    pub up: watch::Sender<bool>,
    pub happenings: broadcast::Sender<Happening>,
    /// The valid tokens, with their agent's place in [`World::agents`].
    pub tokens: RwLock<HashMap<String, usize>>,
    /// On `after` a message id is unique across all senders.
    pub minted: Mutex<HashSet<String>>,
    pub attachments: Mutex<HashMap<Arc<str>, Attachment>>,
    pub webhook_client: OnceLock<reqwest::Result<reqwest::Client>>,
}

impl World {
    pub fn new(options: Options, mut address: SocketAddr, runtime: Handle) -> Self {
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        Self {
            faults: Faults::new(options.seed),
            agents: RwLock::default(),
            requests: Mutex::default(),
            shared: Arc::new(Shared {
                options,
                url: format!("http://{address}"),
                runtime,
                up: watch::Sender::new(true),
                happenings: broadcast::Sender::new(4096),
                tokens: RwLock::default(),
                minted: Mutex::default(),
                attachments: Mutex::default(),
                webhook_client: OnceLock::new(),
            }),
        }
    }

    pub fn add_agent(&self, token: Option<String>, id: Option<Arc<str>>) -> Agent {
        let mut agents = self.agents.write();
        let token = token.unwrap_or_else(|| format!("rly_live_sim_{}", agents.len() + 1));
        let id = id.unwrap_or_else(|| ids::mint(self.shared.options.generation, "agt"));
        self.shared
            .tokens
            .write()
            .insert(token.clone(), agents.len());
        let agent = Agent::new(self.shared.clone(), agents.len(), id, token);
        agents.push(agent.clone());
        agent
    }

    pub fn authenticate(&self, token: &str) -> Option<Agent> {
        let index = *self.shared.tokens.read().get(token)?;
        self.agents.read().get(index).cloned()
    }
}

/// reqwest refuses to build a client, even for plain HTTP, until a provider is chosen.
pub fn http_client() -> reqwest::ClientBuilder {
    crate::choose_tls_provider();
    reqwest::Client::builder()
        .tls_certs_only([])
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .user_agent("relay-bridge-sim")
}
