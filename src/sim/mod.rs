//! A strict Relay that runs on this machine: for tests, benchmarks, the demo, and users' CI.
//!
//! It shares no wire code with the bridge's client, or both would share each mistake.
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
mod agent_faults;
mod api;
mod backend;
pub mod cli;
mod control;
mod conversation;
mod envelope;
mod event_lifecycle;
mod ids;
mod options;
mod port;
mod record;
mod request_faults;
mod server;
mod signing;
mod socket_queue;
mod state;
mod webhook_sender;
mod webhook_subscriptions;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use tokio::io::DuplexStream;
use tokio::runtime::Handle;
use tokio::sync::broadcast;

pub use self::agent::{Agent, TimedOut};
use self::backend::SimBackend;
pub use self::conversation::Conversation;
pub use self::options::{Generation, Heartbeat, Options, Spelling};
use self::port::Port;
pub use self::record::{Action, Counts, Event, Happening, Request, Resync, Route, Sent, Via, What};
pub use self::request_faults::{Effect, Fault, Injected};
use self::server::HttpServer;
pub use self::signing::WebhookError;
pub use self::webhook_subscriptions::{WEBHOOK_SECRET, Webhook};

/// How much an in-process connection buffers in each direction.
const STREAM_BUFFER_BYTES: usize = 256 * 1024;

/// A running simulator. Dropping it stops it.
pub struct Sim {
    backend: Arc<SimBackend>,
    first: Agent,
    server: Arc<HttpServer>,
    /// `None` for [`Sim::in_process`].
    port: Option<Port>,
}

impl Sim {
    /// Starts listening. It serves from a thread of its own, so the caller needs no runtime, and
    /// may block.
    pub fn start(options: Options) -> io::Result<Self> {
        let port = Port::bind(options.listen)?;
        let mut address = port.address;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let backend = SimBackend::new(options, format!("http://{address}"), port.runtime.clone());
        let sim = Self::new(backend, Some(port));
        sim.come_back()?;
        Ok(sim)
    }

    /// Starts with no port and no thread: clients connect through [`dialer`](Self::dialer). It runs
    /// on the caller's runtime, whose clock may be paused, and panics outside a runtime.
    pub fn in_process(options: Options) -> Self {
        let url = "http://relay.invalid".to_owned();
        Self::new(SimBackend::new(options, url, Handle::current()), None)
    }

    fn new(backend: SimBackend, port: Option<Port>) -> Self {
        let backend = Arc::new(backend);
        let options = &backend.shared.options;
        let first = backend.add_agent(options.tokens.first().cloned(), None);
        for index in 1..options.agents.max(options.tokens.len()) {
            backend.add_agent(options.tokens.get(index).cloned(), None);
        }
        Self { server: Arc::new(HttpServer::new(backend.clone())), backend, first, port }
    }

    /// A function that opens an in-memory HTTP connection to the simulator. It fails while the
    /// simulator is down, and after it has been dropped.
    pub fn dialer(&self) -> impl Fn() -> io::Result<DuplexStream> + Clone + Send + Sync + use<> {
        let server = self.server.clone();
        move || {
            let (client_end, server_end) = tokio::io::duplex(STREAM_BUFFER_BYTES);
            server.accept(server_end).map(|()| client_end)
        }
    }

    /// The base URL, such as `http://127.0.0.1:40123`.
    pub fn url(&self) -> &str {
        &self.backend.shared.url
    }

    /// The address that it listens on. With no port, this is [`Options::listen`].
    pub fn address(&self) -> SocketAddr {
        let listen = self.backend.shared.options.listen;
        self.port.as_ref().map_or(listen, |port| port.address)
    }

    pub fn generation(&self) -> Generation {
        self.backend.shared.options.generation
    }

    /// The first agent; there is always one.
    pub fn agent(&self) -> Agent {
        self.first.clone()
    }

    pub fn agents(&self) -> Vec<Agent> {
        self.backend.agents.read().clone()
    }

    /// Adds an agent. The token and the id are made up unless given.
    pub fn add_agent(&self, token: Option<&str>, id: Option<&str>) -> Agent {
        self.backend.add_agent(token.map(Into::into), id.map(Into::into))
    }

    /// Everything that happens from now on. A slow reader skips ahead.
    pub fn happenings(&self) -> broadcast::Receiver<Happening> {
        self.backend.shared.happenings.subscribe()
    }

    /// Every request to Relay's API, in order of arrival.
    pub fn requests(&self) -> Vec<Request> {
        self.backend.requests.lock().clone()
    }

    /// Applies a fault to the requests that it matches, until it is used up or cleared.
    pub fn inject(&self, fault: Fault) -> Injected {
        self.backend.faults.inject(fault)
    }

    pub fn clear_faults(&self) {
        self.backend.faults.clear();
    }

    /// Cuts every connection, refuses new ones and pauses webhooks. People can still speak.
    pub async fn go_down(&self) -> io::Result<()> {
        if let Some(port) = &self.port {
            port.close().await?;
        }
        self.server.go_down().shutdown().await;
        Ok(())
    }

    /// Listens again on the same port, with all state kept.
    pub fn come_back(&self) -> io::Result<()> {
        self.backend.set_available(true);
        let open = |port: &Port| port.open(self.server.clone());
        self.port.as_ref().map_or(Ok(()), open)
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        self.server.go_down();
    }
}
