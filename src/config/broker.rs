//! Which broker, how to reach it, and what its destinations are called.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::Secret;
use crate::broker::Destination;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrokerKind {
    Kafka,
    Nats,
    RabbitMq,
    Sqlite,
}

impl BrokerKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kafka => "kafka",
            Self::Nats => "nats",
            Self::RabbitMq => "rabbitmq",
            Self::Sqlite => "sqlite",
        }
    }
}

#[derive(Clone, Debug)]
pub struct BrokerConfig {
    pub kind: BrokerKind,
    /// Each as `host:port`, with the default port filled in. Empty for SQLite.
    pub servers: Vec<String>,
    /// RabbitMQ's virtual host (`/` by default) or SQLite's file, decoded.
    pub path: String,
    /// `Some` for `kafkas://`, `tls://` and `amqps://`.
    pub tls: Option<TlsConfig>,
    /// From the URL or from their own keys.
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub prefix: String,
    pub names: Names,
    pub create: bool,
    /// False for a tool that publishes no command, and so need not care whether one would arrive.
    pub needs_command_route: bool,
    /// With `[[agents]]`, two agents may get the same `event_id`.
    pub several_agents: bool,
    pub kafka: KafkaConfig,
    pub nats: NatsConfig,
    pub rabbitmq: RabbitMqConfig,
}

/// PEM files. `cert_file` and `key_file` come together.
#[derive(Clone, Debug, Default)]
pub struct TlsConfig {
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct Names {
    pub events: String,
    pub outbound: String,
    pub results: String,
    pub dead_letters: String,
    pub inbox: String,
    pub state: String,
}

impl Names {
    pub fn under(prefix: &str) -> Self {
        Self {
            events: format!("{prefix}.events"),
            outbound: format!("{prefix}.outbound"),
            results: format!("{prefix}.results"),
            dead_letters: format!("{prefix}.dead-letters"),
            inbox: format!("{prefix}.inbox"),
            state: format!("{prefix}.state"),
        }
    }

    pub fn of(&self, destination: Destination) -> &str {
        match destination {
            Destination::Events => &self.events,
            Destination::Commands => &self.outbound,
            Destination::Results => &self.results,
            Destination::DeadLetters => &self.dead_letters,
            Destination::Inbox => &self.inbox,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct KafkaConfig {
    pub key: KafkaKey,
    /// `None` with a username means `PLAIN`.
    pub sasl_mechanism: Option<SaslMechanism>,
    /// The bearer token for `OAUTHBEARER`.
    pub oauth_token: Option<Secret>,
    /// Passed to librdkafka. Values may be passwords.
    pub properties: BTreeMap<String, Secret>,
}

/// What an event's record key is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KafkaKey {
    #[default]
    EventId,
    Conversation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SaslMechanism {
    Plain,
    ScramSha256,
    ScramSha512,
    OauthBearer,
}

#[derive(Clone, Debug, Default)]
pub struct NatsConfig {
    pub token: Option<Secret>,
    /// An NKey seed.
    pub nkey: Option<Secret>,
    pub credentials_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default)]
pub struct RabbitMqConfig {
    /// Replaces the default events queue, unless empty.
    pub queues: Vec<RabbitMqQueue>,
}

#[derive(Clone, Debug)]
pub struct RabbitMqQueue {
    pub name: String,
    /// AMQP topic patterns over the event type.
    pub bindings: Vec<String>,
}
