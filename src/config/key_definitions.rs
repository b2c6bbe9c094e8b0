//! Every configuration key, as a field of the struct for its TOML table.
//!
//! One field is all that a key needs to be read from every source, checked, shown and documented:
//! - Its doc comment is its text in the JSON Schema and in the manual.
//! - `extend("default" = …)` is its default, as a user would write it. A field without one is an
//!   `Option` or has `#[serde(default)]`.
//! - `extend("x-variable" = …)` is a second, shorter name for its variable.
//! - `deserialize_with` checks its value. The error must not quote the value.
//! - A [`Secret`] is never shown, and has a `_file` form that is read again when it changes.
//!
//! The bridge uses a `…Config` as it is. A `…Table` is first combined with other keys.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;
use wildmatch::WildMatch;

use super::broker_url::RotatingUrl;
use super::secret::Secret;
use super::values::{AllowedRoute, OrAuto};
use super::{credential, values};
use crate::model::api::{ApiVersion, Transport};
use crate::telemetry::logging::LogFormat;

#[derive(JsonSchema)]
#[schemars(title = "relay-bridge configuration")]
#[allow(dead_code, reason = "each command reads only the tables it needs")]
pub(super) struct ConfigFile {
    relay: RelayTable,
    webhook: WebhookConfig,
    broker: BrokerTable,
    kafka: KafkaConfig,
    nats: NatsConfig,
    rabbitmq: RabbitMqConfig,
    events: EventsConfig,
    outbound: OutboundConfig,
    admin: AdminConfig,
    agents: Vec<AgentTable>,
    log: LogConfig,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct RelayTable {
    /// The Agent Token.
    #[serde(default, deserialize_with = "credential::token")]
    #[schemars(extend("x-variable" = "RELAY_AGENT_TOKEN"))]
    pub token: Option<Secret>,
    /// Relay's origin.
    #[serde(deserialize_with = "values::origin")]
    #[schemars(with = "String", extend("default" = "https://api.relayapp.im"))]
    #[schemars(extend("x-variable" = "RELAY_API_URL"))]
    pub url: Url,
    /// Allow plain HTTP to a host that is not loopback.
    #[serde(default)]
    pub allow_http: bool,
    /// PEM certificates to trust for Relay, besides the system's.
    pub ca_file: Option<PathBuf>,
    /// The version of Relay's API; `auto` detects it.
    #[schemars(extend("default" = "auto"))]
    pub api: OrAuto<ApiVersion>,
    /// How events arrive. `auto` is `webhook` if there is a webhook secret, else `websocket` on the
    /// current API version and `poll` on the older ones.
    #[schemars(extend("default" = "auto"))]
    pub transport: OrAuto<Transport>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct WebhookConfig {
    /// One or more `whsec_` signing secrets. Setting it opens the listener.
    #[serde(default, deserialize_with = "credential::webhook_secrets")]
    #[schemars(extend("type" = ["string", "array"], "items" = {"type": "string"}))]
    #[schemars(extend("x-variable" = "RELAY_WEBHOOK_SECRET"))]
    pub(super) secret: Option<Secret>,
    /// Where webhooks arrive, at `/webhooks/relay`.
    #[serde(deserialize_with = "values::listen_address")]
    #[schemars(extend("default" = "0.0.0.0:8080"))]
    pub listen: SocketAddr,
    /// How long Relay retries a webhook. A message that has not come by then is backfilled.
    #[serde(deserialize_with = "values::retry_window")]
    #[schemars(with = "String", extend("default" = "30m"))]
    pub retry_window: Duration,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct BrokerTable {
    /// The broker: `kafka://`, `nats://`, `amqp://`, their TLS forms, or `sqlite:PATH`.
    #[schemars(with = "Secret")]
    pub url: Option<RotatingUrl>,
    /// What the destinations' names start with. One leader runs per prefix.
    #[schemars(extend("default" = "relay"))]
    pub prefix: String,
    /// Create missing destinations; `false` only checks them.
    #[schemars(extend("default" = true))]
    pub create: bool,
    /// The user, if the URL names none.
    pub username: Option<String>,
    /// The password, if the URL holds none.
    pub password: Option<Secret>,
    #[serde(default)]
    pub tls: TlsConfig,
    #[serde(default)]
    pub names: NamesTable,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct TlsConfig {
    /// PEM certificates to trust for the broker.
    pub ca_file: Option<PathBuf>,
    /// The client certificate (PEM), for mutual TLS.
    pub cert_file: Option<PathBuf>,
    /// The client certificate's private key (PEM).
    pub key_file: Option<PathBuf>,
}

#[derive(Default, Deserialize, JsonSchema)]
pub(super) struct NamesTable {
    /// Replaces `<prefix>.events`.
    pub events: Option<String>,
    /// Replaces `<prefix>.outbound`.
    pub outbound: Option<String>,
    /// Replaces `<prefix>.results`.
    pub results: Option<String>,
    /// Replaces `<prefix>.dead-letters`.
    pub dead_letters: Option<String>,
    /// Replaces `<prefix>.inbox`.
    pub inbox: Option<String>,
    /// Replaces `<prefix>.backlog`, or `<state>.backlog` if the state has its own name. Two bridges
    /// must never share it.
    pub backlog: Option<String>,
    /// Replaces `<prefix>.state`.
    pub state: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct KafkaConfig {
    /// An event's record key. The partition is the conversation's either way.
    #[schemars(extend("default" = "event_id"))]
    pub key: KafkaKey,
    /// Unset, a username means `PLAIN` and a token `OAUTHBEARER`.
    pub sasl_mechanism: Option<SaslMechanism>,
    /// The bearer token for `OAUTHBEARER`.
    #[serde(default, deserialize_with = "credential::token")]
    pub oauth_token: Option<Secret>,
    /// Passed to librdkafka. One that would break a guarantee is refused.
    #[serde(default)]
    #[schemars(extend("additionalProperties" = {
        "type": ["string", "number", "boolean", "object"], "writeOnly": true
    }))]
    pub properties: BTreeMap<String, Secret>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum KafkaKey {
    #[default]
    EventId,
    Conversation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum SaslMechanism {
    Plain,
    #[serde(rename = "SCRAM-SHA-256")]
    ScramSha256,
    #[serde(rename = "SCRAM-SHA-512")]
    ScramSha512,
    OauthBearer,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct NatsConfig {
    /// A NATS authentication token.
    pub token: Option<Secret>,
    /// An NKey seed.
    #[serde(default, deserialize_with = "credential::nkey_seed")]
    pub nkey: Option<Secret>,
    /// A `.creds` file with a JWT and its seed.
    pub credentials_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct RabbitMqConfig {
    #[serde(default)]
    pub queues: Vec<RabbitMqQueue>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct RabbitMqQueue {
    /// A queue for events. Listing any replaces the default one.
    #[serde(default)]
    pub name: String,
    /// Its topic patterns, such as `message.*`. Types that no queue binds count as excluded.
    #[serde(default, deserialize_with = "values::bindings")]
    pub bindings: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct EventsConfig {
    /// Event types to acknowledge without publishing, such as `chat.typing_indicator.*`.
    #[serde(default, deserialize_with = "values::event_patterns")]
    #[schemars(with = "Vec<String>")]
    pub exclude: Vec<WildMatch>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct OutboundConfig {
    /// How many commands may be read and not yet acknowledged. With a backlog, 2,000 at most (500 on RabbitMQ).
    #[schemars(range(min = 1, max = 1_000_000), extend("default" = 10_000))]
    pub window: usize,
    /// The routes that a `request` command may call; `*` is one path segment.
    #[schemars(with = "Vec<String>", extend("default" = values::DEFAULT_ROUTES))]
    pub allow: Vec<AllowedRoute>,
    /// Stay under Relay's rate limits.
    #[schemars(extend("default" = true))]
    pub pace: bool,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct AdminConfig {
    /// Where health, metrics and the status page are served.
    #[serde(deserialize_with = "values::listen_address")]
    #[schemars(extend("default" = "127.0.0.1:9464"))]
    pub listen: SocketAddr,
}

#[derive(Default, Deserialize, JsonSchema)]
pub(super) struct AgentTable {
    /// The agent's name in commands, headers, metrics and its webhook path: `a-z`, `0-9`, `_` and `-`.
    #[serde(default, deserialize_with = "values::agent_name")]
    pub name: Option<String>,
    /// Its Agent Token.
    #[serde(default, deserialize_with = "credential::token")]
    pub token: Option<Secret>,
    /// Its signing secrets, for `/webhooks/relay/<name>`.
    #[serde(default, deserialize_with = "credential::webhook_secrets")]
    #[schemars(extend("type" = ["string", "array"], "items" = {"type": "string"}))]
    pub webhook_secret: Option<Secret>,
    /// Replaces `relay.api` for this agent.
    pub api: Option<OrAuto<ApiVersion>>,
    /// Replaces `relay.transport` for this agent.
    pub transport: Option<OrAuto<Transport>>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct LogConfig {
    /// `auto` is text on a terminal, else JSON.
    #[schemars(extend("default" = "auto"))]
    pub format: LogFormat,
}
