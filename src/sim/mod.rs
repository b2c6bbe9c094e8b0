//! A strict Relay that runs on this machine: for tests, benchmarks, the demo, and users' CI.
//!
//! It shares no code with the rest of the crate, or both would share each mistake.
//! `docs/simulator.md` is the manual.
//!
//! ```no_run
//! # use std::time::Duration;
//! # use relay_bridge::sim::{Effect, Fault, Generation, Options, Route, Sim};
//! # async fn example() -> anyhow::Result<()> {
//! let sim = Sim::start(Options::new(Generation::Current))?;
//! let agent = sim.agent(); // Point a client at `sim.url()`, with `agent.token()`.
//! sim.inject(Fault::new(Route::Send, Effect::LoseResponse).times(1));
//!
//! agent.conversation("person").say("Hello");
//!
//! agent.wait_acknowledged(Duration::from_secs(10)).await?;
//! let answers = agent.wait_sent(1, Duration::from_secs(10)).await?;
//! assert_eq!(answers[0].text, "Hello to you");
//! # Ok(()) }
//! ```

mod agent;
mod api;
mod chat;
pub mod cli;
mod control;
mod conversation;
mod courier;
mod disruption;
mod envelope;
mod fault;
mod ids;
mod options;
mod queue;
mod rate;
mod record;
mod server;
mod signing;
mod state;
mod webhook;
mod world;

use std::{io, net::SocketAddr, sync::Arc};

use tokio::sync::broadcast;

pub use self::{
    agent::{Agent, TimedOut},
    conversation::Conversation,
    fault::{Effect, Fault, Injected, Route},
    options::{Generation, Heartbeat, Options, Spelling},
    record::{Action, Counts, Event, Happening, Request, Resync, Sent, Via, What},
    webhook::{WEBHOOK_SECRET, Webhook, WebhookError},
};
use self::{server::Server, world::World};

/// A running simulator. Dropping it stops it.
///
/// It serves from a thread of its own, so a caller may block, or pause its clock.
pub struct Sim {
    world: Arc<World>,
    first: Agent,
    server: Server,
}

impl Sim {
    /// Starts listening. Needs no runtime.
    pub fn start(options: Options) -> io::Result<Self> {
        let server = Server::bind(options.listen)?;
        let world = Arc::new(World::new(options, server.address(), server.runtime()));
        let options = &world.shared.options;
        let first = world.add_agent(options.tokens.first().cloned(), None);
        for index in 1..options.agents.max(options.tokens.len()) {
            world.add_agent(options.tokens.get(index).cloned(), None);
        }
        server.open(world.clone())?;
        Ok(Self {
            world,
            first,
            server,
        })
    }

    /// The base URL, such as `http://127.0.0.1:40123`.
    pub fn url(&self) -> &str {
        &self.world.shared.url
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    pub fn generation(&self) -> Generation {
        self.world.shared.options.generation
    }

    /// The first agent; there is always one.
    pub fn agent(&self) -> Agent {
        self.first.clone()
    }

    pub fn agents(&self) -> Vec<Agent> {
        self.world.agents.read().clone()
    }

    /// Adds an agent. The token and the id are made up unless given.
    pub fn add_agent(&self, token: Option<&str>, id: Option<&str>) -> Agent {
        self.world
            .add_agent(token.map(Into::into), id.map(Into::into))
    }

    /// Everything that happens from now on, for narration. A slow reader skips ahead.
    pub fn happenings(&self) -> broadcast::Receiver<Happening> {
        self.world.shared.happenings.subscribe()
    }

    /// Every request to Relay's API, in order of arrival.
    pub fn requests(&self) -> Vec<Request> {
        self.world.requests.lock().clone()
    }

    /// Applies a fault to the requests that it matches, until it is used up or cleared.
    pub fn inject(&self, fault: Fault) -> Injected {
        self.world.faults.inject(fault)
    }

    pub fn clear_faults(&self) {
        self.world.faults.clear();
    }

    /// Cuts every connection, refuses new ones and pauses webhooks. People can still speak.
    pub async fn go_down(&self) -> io::Result<()> {
        self.world.shared.up.send_replace(false);
        self.server.close().await
    }

    /// Listens again on the same port, with all state kept.
    pub fn come_back(&self) -> io::Result<()> {
        self.world.shared.up.send_replace(true);
        self.server.open(self.world.clone())
    }
}
