//! Starts librdkafka clients with the right properties, and destroys them in the background.

use std::ops::Deref;
use std::sync::Arc;
use std::thread;

use rdkafka::ClientConfig;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::producer::ThreadedProducer;
use secrecy::ExposeSecret;

use super::connection_state::{FAILOVER_TIMEOUT, KafkaContext, run_blocking};
use super::error::classify;
use crate::broker::Result;
use crate::config::{BrokerConfig, SaslMechanism, canonical_property};

pub type ProducerClient = Arc<ClientHandle<ThreadedProducer<KafkaContext>>>;

/// The group that holds the offsets of commands and inbox. It never has members.
pub fn group_id(config: &BrokerConfig) -> String {
    format!("{}.bridge", config.prefix)
}

pub fn sasl_mechanism(config: &BrokerConfig) -> Option<SaslMechanism> {
    let token = config.kafka.oauth_token.as_ref();
    config
        .kafka
        .sasl_mechanism
        .or(token.map(|_| SaslMechanism::OauthBearer))
        .or(config.username.as_ref().map(|_| SaslMechanism::Plain))
}

/// Starts a client. `kafka.properties` override `defaults`, but not `fixed`.
pub async fn open<T>(
    context: &KafkaContext,
    defaults: &[(&str, &str)],
    fixed: &[(&str, &str)],
) -> Result<Arc<ClientHandle<T>>>
where
    T: FromClientConfigAndContext<KafkaContext> + Send + Sync + 'static,
{
    // Initialised by librdkafka, OpenSSL would free its state at exit while threads still use it.
    openssl_sys::init();
    let mut properties = connection_properties(&context.config);
    for (name, value) in defaults {
        properties.set(*name, *value);
    }
    for (name, value) in &context.config.kafka.properties {
        properties.set(canonical_property(name), value.current().expose_secret());
    }
    for (name, value) in fixed {
        properties.set(*name, *value);
    }
    let callbacks = context.clone();
    let start = run_blocking(move || {
        let client = properties.create_with_context(callbacks);
        client.map(|client| Arc::new(ClientHandle(Some(client))))
    });
    let started = context.with_timeout(FAILOVER_TIMEOUT, start).await?;
    started.map_err(|error| classify(&error, "start a client"))
}

fn connection_properties(config: &BrokerConfig) -> ClientConfig {
    let mut properties = ClientConfig::new();
    properties
        .set_log_level(RDKafkaLogLevel::Debug)
        .set("bootstrap.servers", config.servers.join(","))
        .set("client.id", "relay-bridge")
        .set("allow.auto.create.topics", "false")
        .set("enable.metrics.push", "false")
        .set("socket.nagle.disable", "true")
        .set("socket.keepalive.enable", "true")
        .set("socket.timeout.ms", "10000")
        .set("socket.connection.setup.timeout.ms", "5000")
        .set("reconnect.backoff.ms", "20")
        .set("reconnect.backoff.max.ms", "1000")
        .set("retry.backoff.ms", "20")
        .set("topic.metadata.propagation.max.ms", "3000");

    let mechanism = sasl_mechanism(config);
    let protocol = match (mechanism, &config.tls) {
        (None, None) => "plaintext",
        (None, Some(_)) => "ssl",
        (Some(_), None) => "sasl_plaintext",
        (Some(_), Some(_)) => "sasl_ssl",
    };
    properties.set("security.protocol", protocol);
    if let Some(tls) = &config.tls {
        for (name, file) in [
            ("ssl.ca.location", &tls.ca_file),
            ("ssl.certificate.location", &tls.cert_file),
            ("ssl.key.location", &tls.key_file),
        ] {
            if let Some(file) = file {
                properties.set(name, file.to_string_lossy());
            }
        }
    }
    if let Some(mechanism) = mechanism {
        let name = match mechanism {
            SaslMechanism::Plain => "PLAIN",
            SaslMechanism::ScramSha256 => "SCRAM-SHA-256",
            SaslMechanism::ScramSha512 => "SCRAM-SHA-512",
            SaslMechanism::OauthBearer => "OAUTHBEARER",
        };
        properties.set("sasl.mechanism", name);
    }
    if let Some(username) = &config.username {
        properties.set("sasl.username", username);
    }
    if let Some(password) = &config.password {
        properties.set("sasl.password", password.current().expose_secret());
    }
    properties
}

/// Owns a librdkafka client, and destroys it on a thread of its own.
///
/// Destroying a client blocks without a deadline. It cannot use tokio's blocking pool, because a
/// runtime waits for that pool when it is dropped, and the handle may outlive the runtime.
pub struct ClientHandle<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Deref for ClientHandle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the client")
    }
}

impl<T: Send + 'static> Drop for ClientHandle<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        let builder = thread::Builder::new().name("kafka-destroy".into());
        builder.spawn(move || drop(client)).ok();
    }
}
