//! A session's one connection, to whichever server answers first.

use std::time::Duration;

use async_nats::{Client, ConnectOptions, Subscriber};
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryFutureExt};
use secrecy::ExposeSecret;
use tokio::time::{sleep, timeout};

use super::api::{JetStreamApi, REQUEST_TIMEOUT};
use super::error::{connect_failed, fatal_cause};
use super::write_queue::WriteQueue;
use crate::broker::failure_latch::FailureLatch;
use crate::broker::{BrokerError, Result};
use crate::config::{BrokerConfig, Secret};

/// How long one server is tried alone before the next is tried as well.
const CONNECT_STAGGER: Duration = Duration::from_millis(250);

/// The library drops the connection after three intervals of silence.
const PING_INTERVAL: Duration = Duration::from_secs(2);

/// The library's send queue cannot be purged, so it is short, and writes wait in the adapter's own.
const LIBRARY_QUEUE_CAPACITY: usize = 64;

/// The connection closes when `latch` fails, or when the last clone is dropped.
#[derive(Clone)]
pub struct NatsClient {
    pub core: Client,
    pub api: JetStreamApi,
    pub writes: WriteQueue,
    pub latch: FailureLatch,
}

impl NatsClient {
    /// Connects to the first server, in a random order, whose JetStream answers.
    pub async fn connect(config: &BrokerConfig) -> Result<Self> {
        let mut servers: Vec<_> = config.servers.iter().collect();
        fastrand::shuffle(&mut servers);
        let mut attempts = FuturesUnordered::new();
        for (turn, server) in (0..).zip(servers) {
            attempts.push(async move {
                let attempt = async {
                    sleep(CONNECT_STAGGER * turn).await;
                    Self::connect_to(config, server).await
                };
                let silent = |_| BrokerError::Unavailable(format!("{server} does not answer"));
                timeout(REQUEST_TIMEOUT, attempt).await.map_err(silent)?
            });
        }
        let mut failure = BrokerError::unavailable("no server is configured");
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Ok(client) => return Ok(client),
                Err(_) if matches!(failure, BrokerError::Setup(_)) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn connect_to(config: &BrokerConfig, server: &str) -> Result<Self> {
        let latch = FailureLatch::default();
        let core = connect_once(config, server, latch.clone()).await?;
        let client = Self {
            api: JetStreamApi::new(core.clone(), latch.clone()),
            writes: WriteQueue::spawn(core.clone(), latch.clone()),
            core,
            latch,
        };
        client.api.ping().await?;
        Ok(client)
    }

    pub async fn subscribe(&self, subject: String) -> Result<Subscriber> {
        let subscribed = self.core.subscribe(subject).map_err(BrokerError::unavailable);
        self.latch.guard(subscribed).await
    }
}

/// Opens a connection that never reconnects. `latch` fails when the connection does.
async fn connect_once(config: &BrokerConfig, server: &str, latch: FailureLatch) -> Result<Client> {
    let options = security_options(config)
        .await?
        .name(format!("relay-bridge {}", config.prefix))
        .ping_interval(PING_INTERVAL)
        .request_timeout(Some(REQUEST_TIMEOUT))
        .client_capacity(LIBRARY_QUEUE_CAPACITY)
        .ignore_discovered_servers()
        .max_reconnects(1)
        .event_callback(move |event| {
            if let Some(cause) = fatal_cause(event) {
                latch.fail(cause);
            }
            std::future::ready(())
        });
    let client = options.connect(server).await;
    let client = client.map_err(|error| connect_failed(server, &error))?;

    // The library cannot be told not to reconnect, and would send its queue over the new
    // connection. Its one attempt therefore gets an address that has no host.
    let nowhere = url::Url::parse("nats:nowhere").map_err(BrokerError::unavailable)?;
    let nowhere = async_nats::ServerAddr::from_url(nowhere).map_err(BrokerError::unavailable)?;
    let replaced = client.set_server_pool(nowhere).await;
    replaced.map_err(BrokerError::unavailable)?;
    Ok(client)
}

async fn security_options(config: &BrokerConfig) -> Result<ConnectOptions> {
    let plain = |secret: &Secret| secret.current().expose_secret().to_owned();
    let mut options = ConnectOptions::new();
    if let Some(username) = &config.username {
        let password = config.password.as_ref().map(plain).unwrap_or_default();
        options = options.user_and_password(username.clone(), password);
    }
    if let Some(token) = &config.nats.token {
        options = options.token(plain(token));
    }
    if let Some(seed) = &config.nats.nkey {
        options = options.nkey(plain(seed));
    }
    if let Some(path) = &config.nats.credentials_file {
        options = options.credentials_file(path).await.map_err(|error| {
            BrokerError::setup(
                format!("cannot use {}: {error}", path.display()),
                "Point `nats.credentials_file` at a `.creds` file with a user's JWT and seed.",
            )
        })?;
    }
    if let Some(tls) = config.tls.clone() {
        options = options.require_tls(true);
        if let Some(authority) = tls.ca_file {
            options = options.add_root_certificates(authority);
        }
        if let Some((cert, key)) = tls.cert_file.zip(tls.key_file) {
            options = options.add_client_certificate(cert, key);
        }
    }
    Ok(options)
}
