//! The connections to Relay, shared by all agents.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::Version;
use parking_lot::Mutex;
use reqwest::{Client, redirect};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::Verifier;
use url::Url;

use crate::config::RelayConfig;
use crate::problem::{Problem, describe};

pub const TIMEOUT: Duration = Duration::from_secs(15);

/// The least that RFC 9113 advises a server to allow, and what many allow at most.
const STREAMS_PER_CONNECTION: usize = 100;

pub struct Pool {
    pub url: Url,
    /// For an upgrade, and for any other request that needs a connection to itself.
    pub http1: Client,
    /// Speaks whichever version of HTTP the server prefers.
    first: Arc<Client>,
    /// A client has one HTTP/2 connection, and queues what exceeds its streams. Sends would wait
    /// there behind other agents' long polls.
    further: Mutex<Vec<Arc<Client>>>,
    speaks_http2: AtomicBool,
    /// Shared, or each client would read and keep all of the system's certificates.
    tls: ClientConfig,
}

impl Pool {
    pub fn new(config: &RelayConfig) -> Result<Self, Problem> {
        let url = config.url.clone();
        let tls = tls(config).map_err(|error| cannot_start(&error.to_string()))?;
        Ok(Self {
            http1: build(&url, &tls, Some(Version::HTTP_11))?,
            first: Arc::new(build(&url, &tls, None)?),
            further: Mutex::default(),
            speaks_http2: AtomicBool::new(false),
            url,
            tls,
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
        let client = Arc::new(build(&self.url, &self.tls, Some(Version::HTTP_2))?);
        further.push(client.clone());
        Ok(client)
    }

    pub fn note_answer_in(&self, version: Version) {
        (self.speaks_http2).store(version == Version::HTTP_2, Ordering::Relaxed);
    }
}

fn tls(config: &RelayConfig) -> Result<ClientConfig, Box<dyn Error>> {
    let provider = CryptoProvider::get_default().ok_or("no TLS provider has been chosen")?;
    let builder = ClientConfig::builder_with_provider(provider.clone());
    let builder = builder.with_safe_default_protocol_versions()?;
    let builder = match config.url.scheme() {
        "http" => builder.with_root_certificates(RootCertStore::empty()),
        _ => {
            let private = CertificateDer::pem_slice_iter(config.ca.as_deref().unwrap_or_default());
            let private: Vec<_> = private.collect::<Result<_, _>>()?;
            let system = Verifier::new_with_extra_roots(private, provider.clone())?;
            (builder.dangerous()).with_custom_certificate_verifier(Arc::new(system))
        }
    };
    Ok(builder.with_no_client_auth())
}

fn build(url: &Url, tls: &ClientConfig, only: Option<Version>) -> Result<Client, Problem> {
    let builder = Client::builder()
        .user_agent(concat!("relay-bridge/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .timeout(TIMEOUT)
        .connect_timeout(Duration::from_secs(10))
        .http2_keep_alive_interval(Duration::from_secs(10))
        .http2_keep_alive_timeout(Duration::from_secs(10));
    let (builder, protocols): (_, &[&str]) = match only {
        Some(Version::HTTP_2) => (builder.http2_prior_knowledge(), &["h2"]),
        Some(_) => (builder.http1_only(), &["http/1.1"]),
        None => (builder, &["h2", "http/1.1"]),
    };
    let mut tls = tls.clone();
    tls.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
    let builder = match url.scheme() {
        // A proxy could read the token.
        "http" => builder.no_proxy(),
        _ => builder,
    };
    let client = builder.tls_backend_preconfigured(tls).build();
    client.map_err(|error| cannot_start(&describe(error)))
}

fn cannot_start(cause: &str) -> Problem {
    Problem::new(
        format!("the HTTP client cannot start: {cause}"),
        "Check `relay.ca_file` and the system's CA certificates.",
    )
}
