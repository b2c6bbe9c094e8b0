//! The configuration, valid by construction.

mod broker;
mod broker_url;
mod credential;
mod error;
mod file;
mod kafka_properties;
mod keys;
mod layer;
mod read_broker;
mod read_relay;
mod read_service;
mod reader;
mod reference;
mod rotation;
mod secret;
mod settings;

use std::net::SocketAddr;

use url::Url;
use wildmatch::WildMatch;

pub use self::broker::*;
pub use self::credential::signing_keys;
pub use self::error::{ConfigError, Mistake};
pub use self::kafka_properties::{canonical_property, forbidden_property};
pub use self::reference::{json_schema, reference_table};
pub use self::rotation::{SecretFile, watch_secret_files};
pub use self::secret::Secret;
pub use self::settings::{Flag, Settings, Shown};
use crate::model::api::{ApiVersion, Transport};
use crate::telemetry::logging::LogFormat;

#[derive(Clone, Debug)]
pub struct Config {
    pub relay: RelayConfig,
    /// With `relay.token`, one agent named `default`.
    pub agents: Vec<AgentConfig>,
    pub webhook: WebhookConfig,
    pub broker: BrokerConfig,
    pub events: EventsConfig,
    pub outbound: OutboundConfig,
    pub admin: AdminConfig,
    /// For [`watch_secret_files`].
    pub secret_files: Vec<SecretFile>,
}

#[derive(Clone, Debug)]
pub struct RelayConfig {
    /// An origin: no path, query or credentials.
    pub url: Url,
    /// PEM certificates to trust besides the system's.
    pub ca: Option<Vec<u8>>,
}

#[derive(Clone, Debug)]
pub struct AgentConfig {
    pub name: String,
    pub token: Secret,
    /// One or more `whsec_` secrets, apart by white space.
    pub webhook_secrets: Option<Secret>,
    /// Where this agent's webhooks arrive, such as `/webhooks/relay`.
    pub webhook_path: String,
    /// `None`: detect it.
    pub api: Option<ApiVersion>,
    /// `None`: the generation's own. A webhook secret with `auto` is already `Some(Webhook)`.
    pub transport: Option<Transport>,
}

#[derive(Clone, Debug)]
pub struct WebhookConfig {
    pub listen: SocketAddr,
    pub retry_window: std::time::Duration,
}

#[derive(Clone, Debug, Default)]
pub struct EventsConfig {
    pub exclude: Vec<WildMatch>,
}

#[derive(Clone, Debug)]
pub struct OutboundConfig {
    pub window: usize,
    pub allow: Vec<AllowedRoute>,
    pub pace: bool,
}

/// An entry of `outbound.allow`, written `GET /v1/chats/*/messages`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AllowedRoute {
    pub method: http::Method,
    /// The path's segments; `*` stands for exactly one.
    pub segments: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct AdminConfig {
    pub listen: SocketAddr,
}
