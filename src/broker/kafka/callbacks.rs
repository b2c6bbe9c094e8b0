//! Handles what librdkafka reports from its own threads: logs, errors and the outcome of writes.

use std::error::Error;

use jiff::Timestamp;
use rdkafka::ClientContext;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{DeliveryResult, Message as _};
use rdkafka::producer::ProducerContext;
use secrecy::ExposeSecret;
use tokio::sync::oneshot;

use super::connection_state::KafkaContext;
use super::error::{classify, code_of, rejected_connection};
use crate::broker::BrokerError;

/// Kafka judges a token's real expiry. This one only makes librdkafka ask again soon, so that it
/// picks up a replaced token.
const TOKEN_REFRESH_MS: i64 = 10_000;

impl ClientContext for KafkaContext {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn log(&self, _: RDKafkaLogLevel, facility: &str, line: &str) {
        tracing::debug!(target: "librdkafka", facility, "{line}");
    }

    fn stats_raw(&self, _: &[u8]) {}

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!(target: "librdkafka", %error, "{reason}");
        let code = code_of(&error).unwrap_or(Code::Unknown);
        if let Some(rejection) = rejected_connection(code, reason) {
            self.latch.fail(rejection);
        } else if code != Code::AllBrokersDown && code != Code::PartitionEOF {
            self.record_error(reason);
        }
    }

    fn generate_oauth_token(&self, _: Option<&str>) -> Result<OAuthToken, Box<dyn Error>> {
        let token = self.config.kafka.oauth_token.as_ref();
        let token = token.ok_or("`kafka.oauth_token` is not set")?.current();
        Ok(OAuthToken {
            token: token.expose_secret().to_owned(),
            principal_name: "relay-bridge".into(),
            lifetime_ms: Timestamp::now().as_millisecond() + TOKEN_REFRESH_MS,
        })
    }
}

impl ConsumerContext for KafkaContext {}

/// A record's offset, or the code of its failure.
pub type WriteOutcome = Result<u64, Option<Code>>;

/// Goes through librdkafka with a record, and comes back with its outcome.
pub struct WriteCallback {
    pub outcome: oneshot::Sender<WriteOutcome>,
    pub topic_is_fenced: bool,
}

impl WriteCallback {
    /// Sends the outcome first, and then fails the connection.
    pub fn fail(self, context: &KafkaContext, error: &KafkaError, topic: &str) {
        let code = code_of(error);
        self.outcome.send(Err(code)).ok();
        context.latch.fail(match code {
            // These follow from another failure, whose own report names the cause.
            Some(Code::PurgeQueue | Code::PurgeInflight | Code::Fatal) => return,
            // Nothing is wrong with the record, and an earlier attempt may have stored it.
            Some(Code::InvalidTimestamp) if self.topic_is_fenced => {
                BrokerError::unavailable(format!(
                    "a record came too late for the timestamp limit of topic {topic}; if this \
                     lasts, run `relay-bridge check` and compare the clocks of Kafka's nodes"
                ))
            }
            _ => classify(error, &format!("write to topic {topic}")),
        });
    }
}

impl ProducerContext for KafkaContext {
    type DeliveryOpaque = Box<WriteCallback>;

    fn delivery(&self, report: &DeliveryResult<'_>, write: Self::DeliveryOpaque) {
        match report {
            Ok(record) => {
                // A retry that Kafka recognises as a duplicate may be confirmed without an offset.
                let offset = record.offset().try_into().unwrap_or(0);
                write.outcome.send(Ok(offset)).ok();
            }
            Err((error, record)) => write.fail(self, error, record.topic()),
        }
    }
}
