//! The connections to Relay, shared by all agents.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::Version;
use parking_lot::Mutex;
use reqwest::{Certificate, Client, ClientBuilder, redirect};

use crate::config::RelayConfig;
use crate::problem::{Problem, describe};

pub const TIMEOUT: Duration = Duration::from_secs(15);

/// The least that RFC 9113 advises a server to allow, and what many allow at most.
const STREAMS_PER_CONNECTION: usize = 100;

pub struct Pool {
    pub config: RelayConfig,
    /// Speaks whichever version of HTTP the server prefers.
    first: Arc<Client>,
    /// A client has one HTTP/2 connection, and queues what exceeds its streams. Sends would wait
    /// there behind other agents' long polls.
    further: Mutex<Vec<Arc<Client>>>,
    speaks_http2: AtomicBool,
    /// An upgrade needs HTTP/1.1.
    upgrading: OnceLock<Result<Client, Problem>>,
}

impl Pool {
    pub fn new(config: &RelayConfig) -> Result<Self, Problem> {
        Ok(Self {
            config: config.clone(),
            first: Arc::new(build(config, |builder| builder)?),
            further: Mutex::default(),
            speaks_http2: AtomicBool::new(false),
            upgrading: OnceLock::new(),
        })
    }

    /// A client with room for one more request. Hold it until the answer has been read.
    pub fn lend(&self) -> Result<Arc<Client>, Problem> {
        let has_room = |client: &Arc<Client>| Arc::strong_count(client) <= STREAMS_PER_CONNECTION;
        if has_room(&self.first) || !self.speaks_http2.load(Ordering::Relaxed) {
            return Ok(self.first.clone());
        }
        let mut further = self.further.lock();
        if let Some(client) = further.iter().find(|client| has_room(client)) {
            return Ok(client.clone());
        }
        // A client that has yet to learn the version opens a connection for each waiting request.
        let client = Arc::new(build(&self.config, ClientBuilder::http2_prior_knowledge)?);
        further.push(client.clone());
        Ok(client)
    }

    pub fn note_answer_in(&self, version: Version) {
        (self.speaks_http2).store(version == Version::HTTP_2, Ordering::Relaxed);
    }

    pub fn upgrading(&self) -> Result<&Client, Problem> {
        let build = || build(&self.config, ClientBuilder::http1_only);
        (self.upgrading.get_or_init(build).as_ref()).map_err(Problem::clone)
    }
}

fn build(
    config: &RelayConfig,
    adjust: impl FnOnce(ClientBuilder) -> ClientBuilder,
) -> Result<Client, Problem> {
    let problem = |error| {
        let cause = format!("the HTTP client cannot start: {}", describe(error));
        Problem::new(
            cause,
            "Check `relay.ca_file` and the system's CA certificates.",
        )
    };
    let private_roots = config.ca.as_deref().map(Certificate::from_pem_bundle);
    let builder = Client::builder()
        .user_agent(concat!("relay-bridge/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .timeout(TIMEOUT)
        .connect_timeout(Duration::from_secs(10))
        .http2_keep_alive_interval(Duration::from_secs(10))
        .http2_keep_alive_timeout(Duration::from_secs(10));
    let builder = match config.url.scheme() {
        // A proxy could read the token.
        "http" => builder.no_proxy().tls_certs_only([]),
        _ => builder.tls_certs_merge(
            private_roots
                .transpose()
                .map_err(problem)?
                .unwrap_or_default(),
        ),
    };
    adjust(builder).build().map_err(problem)
}
