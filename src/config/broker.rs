//! Which broker, how to reach it, and what its destinations are called.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::Secret;
use crate::model::destination::Destinations;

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
    /// For callers of a broker. An adapter serves whichever destinations it is given.
    pub destinations: Destinations,
    /// The topic, bucket or queue that holds the lease and the state.
    pub state_name: String,
    pub create: bool,
    pub purpose: Purpose,
    /// With `[[agents]]`, two agents may get the same `event_id`.
    pub several_agents: bool,
    pub kafka: KafkaConfig,
    pub nats: NatsConfig,
    pub rabbitmq: RabbitMqConfig,
}

/// What a process connects to the broker for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    #[default]
    Bridge,
    /// A command-line tool that publishes commands.
    PublishCommands,
    /// Any other command-line tool. It need not care whether a command would arrive.
    OtherTool,
}

/// PEM files. `cert_file` and `key_file` come together.
#[derive(Clone, Debug, Default)]
pub struct TlsConfig {
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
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
