//! Making one connection that is never made again, and reading the client's errors.

use std::error::Error;
use std::io;
use std::time::Duration;

use async_nats::{Client, ConnectError, ConnectErrorKind, ConnectOptions, Event, ServerError};
use secrecy::ExposeSecret;

use super::wire::INBOX;
use crate::broker::ending::Ending;
use crate::broker::{BrokerError, Result};
use crate::config::{BrokerConfig, Secret};

/// The client gives up after three of these pass in silence.
const PING_EVERY: Duration = Duration::from_secs(2);

/// The client's queue cannot be purged, so writes wait in the session's instead.
const CLIENT_QUEUE: usize = 64;

pub async fn dial(config: &BrokerConfig, server: &str, ending: &Ending) -> Result<Client> {
    let ending = ending.clone();
    let options = with_security(config)
        .await?
        .name(format!("relay-bridge {}", config.prefix))
        .ping_interval(PING_EVERY)
        .request_timeout(Some(super::PATIENCE))
        .client_capacity(CLIENT_QUEUE)
        .ignore_discovered_servers()
        .max_reconnects(1)
        .event_callback(move |event| {
            if let Some(cause) = fatal(event) {
                ending.end(cause);
            }
            std::future::ready(())
        });
    let client = options.connect(server).await;
    let client = client.map_err(|error| refusal(server, &error))?;

    // The client cannot be told not to reconnect, and would send its queue over the new
    // connection. Its one attempt therefore gets an address that has no host.
    let nowhere = url::Url::parse("nats:nowhere").map_err(BrokerError::unavailable)?;
    let nowhere = async_nats::ServerAddr::from_url(nowhere).map_err(BrokerError::unavailable)?;
    let forgotten = client.set_server_pool(nowhere).await;
    forgotten.map_err(BrokerError::unavailable)?;
    Ok(client)
}

async fn with_security(config: &BrokerConfig) -> Result<ConnectOptions> {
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

fn refusal(server: &str, error: &ConnectError) -> BrokerError {
    let cause = error.source();
    let from_tls = (cause.and_then(|cause| cause.downcast_ref::<io::Error>()?.get_ref()))
        .is_some_and(|cause| cause.is::<rustls::Error>());
    match error.kind() {
        ConnectErrorKind::AuthorizationViolation => BrokerError::setup(
            format!("NATS at {server} refused the credentials"),
            "Set or correct `broker.username` and `broker.password`, `nats.token`, `nats.nkey` \
             or `nats.credentials_file`.",
        ),
        ConnectErrorKind::Authentication => BrokerError::setup(
            "the NKey seed cannot sign",
            "Set `nats.nkey` to a user's seed, which starts with `SU`.",
        ),
        kind if from_tls || kind == ConnectErrorKind::Tls => BrokerError::setup(
            format!(
                "TLS with NATS at {server} failed: {}",
                cause.unwrap_or(error)
            ),
            "Use `tls://` if, and only if, the server has TLS. Set `broker.tls.ca_file` to the \
             authority of its certificate, and `broker.tls.cert_file` and `broker.tls.key_file` \
             if it asks for a client's.",
        ),
        _ => BrokerError::Unavailable(format!("{server}: {error}")),
    }
}

fn fatal(event: Event) -> Option<BrokerError> {
    let cause = match event {
        Event::Connected | Event::Draining | Event::ClientError(_) => return None,
        Event::ServerError(ServerError::Other(text)) if text.starts_with("Permissions") => {
            return denial(&text);
        }
        Event::ServerError(error) => return Some(BrokerError::unavailable(error)),
        Event::Disconnected | Event::Closed => super::link::LOST,
        Event::LameDuckMode => "the NATS server is shutting down",
        Event::SlowConsumer(_) => "the NATS client dropped a message",
    };
    Some(BrokerError::unavailable(cause))
}

fn denial(text: &str) -> Option<BrokerError> {
    // A sender chooses where its copy of a result goes, and must not be able to end the session.
    if text.contains(&format!("Publish to \"{INBOX}")) {
        tracing::debug!("NATS does not permit a reply to a sender's inbox");
        return None;
    }
    Some(BrokerError::setup(
        format!("NATS reports a {text}"),
        super::requirements::GRANT,
    ))
}
