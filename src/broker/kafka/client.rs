//! Making librdkafka clients: their properties, and the callbacks that they all have.

use std::error::Error;
use std::sync::Arc;

use jiff::Timestamp;
use rdkafka::client::OAuthToken;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, ClientContext};
use secrecy::ExposeSecret;
use tokio::runtime;

use super::failure::{classify, code_of, rejected_connection};
use super::session::{FAILOVER, Handle, Session, off_runtime};
use crate::broker::Result;
use crate::config::{BrokerConfig, SaslMechanism};

pub type Properties<'a> = &'a [(&'a str, &'a str)];

/// Why `kafka.properties` may not set the property `name`, if it may not.
pub fn forbidden_property(name: &str) -> Option<&'static str> {
    Some(match canonical(name) {
        "acks" | "delivery.report.only.error" => {
            "an event is acknowledged to Relay only when every in-sync replica has it"
        }
        "enable.idempotence" | "enable.gapless.guarantee" | "retries" | "queuing.strategy" => {
            "the idempotent producer keeps records in order and free of duplicates"
        }
        "message.timeout.ms" => "a record that timed out could be overtaken by a later one",
        "transactional.id" => "the bridge uses no transactions",
        "partitioner" => "the partition is Java's murmur2 of the conversation id",
        "batch.size" => "batches are sized to fit the topics; lower `message.max.bytes` instead",
        "group.id" | "group.instance.id" | "group.protocol" => {
            "the bridge joins no group, and keeps its offsets under `<broker.prefix>.bridge`"
        }
        "enable.auto.commit" | "enable.auto.offset.store" | "auto.offset.reset" => {
            "a command is committed only once it is finished, and none is skipped"
        }
        "isolation.level" => "commands of an aborted transaction must not be sent",
        "enable.partition.eof" | "topic.blacklist" => {
            "the bridge must read its topics to their end"
        }
        "allow.auto.create.topics" => "a topic created that way has settings that lose messages",
        "bootstrap.servers" => "the servers come from `broker.url`",
        _ => return None,
    })
}

/// librdkafka has two names for some properties, and which one wins would be left to chance.
fn canonical(name: &str) -> &str {
    let name = match name.strip_prefix("topic.") {
        Some(rest) if rest != "blacklist" && !rest.starts_with("metadata.") => rest,
        _ => name,
    };
    match name {
        "request.required.acks" => "acks",
        "message.send.max.retries" => "retries",
        "delivery.timeout.ms" => "message.timeout.ms",
        "auto.commit.enable" => "enable.auto.commit",
        "metadata.broker.list" => "bootstrap.servers",
        "queue.buffering.max.ms" => "linger.ms",
        "fetch.message.max.bytes" => "max.partition.fetch.bytes",
        "compression.codec" => "compression.type",
        "sasl.mechanisms" => "sasl.mechanism",
        other => other,
    }
}

/// The group that holds the offsets of commands and inbox. It never has members.
pub fn group_id(config: &BrokerConfig) -> String {
    format!("{}.bridge", config.prefix)
}

pub fn mechanism(config: &BrokerConfig) -> Option<SaslMechanism> {
    let token = config.kafka.oauth_token.as_ref();
    (config.kafka.sasl_mechanism)
        .or(token.map(|_| SaslMechanism::OauthBearer))
        .or(config.username.as_ref().map(|_| SaslMechanism::Plain))
}

/// Starts a client. `kafka.properties` override `tuning`, but not `fixed`.
pub async fn open<T>(
    session: &Arc<Session>,
    tuning: Properties<'_>,
    fixed: Properties<'_>,
) -> Result<Arc<Handle<T>>>
where
    T: FromClientConfigAndContext<Context> + Send + Sync + 'static,
{
    // Left to librdkafka, OpenSSL would free its state at exit, under threads that still use it.
    openssl_sys::init();
    let mut properties = connection(&session.config);
    for (name, value) in tuning {
        properties.set(*name, *value);
    }
    for (name, value) in &session.config.kafka.properties {
        if forbidden_property(name).is_none() {
            properties.set(canonical(name), value.current().expose_secret());
        }
    }
    for (name, value) in fixed {
        properties.set(*name, *value);
    }
    let (context, runtime) = (Context(session.clone()), runtime::Handle::current());
    let start = off_runtime(move || {
        let _consumers_spawn_a_task = runtime.enter();
        let client = properties.create_with_context(context);
        client
            .map(Handle::new)
            .map_err(|error| classify(&error, "start a client"))
    });
    session.within(FAILOVER, start).await
}

fn connection(config: &BrokerConfig) -> ClientConfig {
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

    let mechanism = mechanism(config);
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

pub struct Context(pub Arc<Session>);

impl ClientContext for Context {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn log(&self, _: RDKafkaLogLevel, facility: &str, line: &str) {
        tracing::debug!(target: "librdkafka", facility, "{line}");
    }

    fn stats_raw(&self, _: &[u8]) {}

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!(target: "librdkafka", %error, "{reason}");
        let code = code_of(&error).unwrap_or(Code::Unknown);
        if let Some(rejection) = rejected_connection(code, reason) {
            self.0.ending.end(rejection);
        } else if code != Code::AllBrokersDown && code != Code::PartitionEOF {
            self.0.note_trouble(reason);
        }
    }

    fn generate_oauth_token(
        &self,
        _: Option<&str>,
    ) -> std::result::Result<OAuthToken, Box<dyn Error>> {
        // The broker judges the real expiry. This one only makes librdkafka ask again soon, and so
        // pick up a replaced token.
        const ASK_AGAIN_MS: i64 = 10_000;
        let token = self.0.config.kafka.oauth_token.as_ref();
        let token = token.ok_or("`kafka.oauth_token` is not set")?.current();
        Ok(OAuthToken {
            token: token.expose_secret().to_owned(),
            principal_name: "relay-bridge".into(),
            lifetime_ms: Timestamp::now().as_millisecond() + ASK_AGAIN_MS,
        })
    }
}

impl ConsumerContext for Context {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_property_that_breaks_a_promise_is_forbidden_under_each_of_its_names() {
        for name in [
            "acks",
            "request.required.acks",
            "topic.acks",
            "delivery.timeout.ms",
        ] {
            assert!(forbidden_property(name).is_some(), "{name}");
        }
        for name in [
            "client.rack",
            "linger.ms",
            "topic.metadata.refresh.interval.ms",
        ] {
            assert_eq!(forbidden_property(name), None);
            assert_eq!(canonical(name), name);
        }
    }
}
