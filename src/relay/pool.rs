//! The connections to Relay, shared by all agents.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use http::Version;
use parking_lot::Mutex;
use reqwest::{Client, Request, Response, redirect};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::Verifier;
use url::Url;

use super::call::{TIMEOUT, USER_AGENT};
use super::error::RelayError;
use crate::config::RelayConfig;
use crate::util::problem::{Problem, describe};

/// The lowest limit that RFC 9113 advises a server to set, and the one that many do set.
const STREAMS_PER_CONNECTION: usize = 100;

/// Whether a request may share its connection with others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    /// HTTP/2, if the server offers it.
    Multiplexed,
    /// HTTP/1.1.
    Exclusive,
}

pub struct Pool {
    url: Url,
    http1: Arc<Client>,
    /// Speaks whichever version of HTTP the server prefers.
    primary: Arc<Client>,
    /// More HTTP/2 clients. A client has one connection and queues what exceeds its streams, so
    /// without these, sends would wait behind other agents' long polls.
    overflow: Mutex<Vec<Arc<Client>>>,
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
            primary: build(&url, &tls, None)?,
            overflow: Mutex::default(),
            speaks_http2: AtomicBool::new(false),
            url,
            tls,
        })
    }

    pub fn send(
        &self,
        request: Request,
        sharing: Sharing,
    ) -> Result<impl Future<Output = Result<Response, RelayError>>, RelayError> {
        let client = match sharing {
            Sharing::Multiplexed => self.with_free_stream().map_err(RelayError::Setup)?,
            Sharing::Exclusive => self.http1.clone(),
        };
        Ok(client.execute(request).map(move |response| {
            let mut response = response?;
            if sharing == Sharing::Multiplexed {
                let is_http2 = response.version() == Version::HTTP_2;
                self.speaks_http2.store(is_http2, Ordering::Relaxed);
                // The stream is in use until the body has been read.
                response.extensions_mut().insert(client);
            }
            Ok(response)
        }))
    }

    /// A client that can take one more request. Each clone of its `Arc` counts as a stream in use.
    fn with_free_stream(&self) -> Result<Arc<Client>, Problem> {
        let has_room = |client: &Arc<Client>| Arc::strong_count(client) <= STREAMS_PER_CONNECTION;
        if has_room(&self.primary) || !self.speaks_http2.load(Ordering::Relaxed) {
            return Ok(self.primary.clone());
        }
        let mut overflow = self.overflow.lock();
        if let Some(client) = overflow.iter().find(|client| has_room(client)) {
            return Ok(client.clone());
        }
        // A client that has yet to learn the version opens a connection for each waiting request.
        let client = build(&self.url, &self.tls, Some(Version::HTTP_2))?;
        overflow.push(client.clone());
        Ok(client)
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
            builder.dangerous().with_custom_certificate_verifier(Arc::new(system))
        }
    };
    Ok(builder.with_no_client_auth())
}

fn build(url: &Url, tls: &ClientConfig, only: Option<Version>) -> Result<Arc<Client>, Problem> {
    let builder = Client::builder()
        .user_agent(USER_AGENT)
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
        // Without TLS, a proxy could read the token.
        "http" => builder.no_proxy(),
        _ => builder,
    };
    let client = builder.tls_backend_preconfigured(tls).build();
    Ok(Arc::new(client.map_err(|error| cannot_start(&describe(error)))?))
}

fn cannot_start(cause: &str) -> Problem {
    Problem::new(
        format!("the HTTP client cannot start: {cause}"),
        "Check `relay.ca_file` and the system's CA certificates.",
    )
}
