//! Turns librdkafka's errors into [`BrokerError`]s, with advice where someone has to act.

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use crate::broker::BrokerError;

pub const SEE_REQUIREMENTS: &str = "`relay-bridge check --requirements` prints the commands.";

pub fn code_of(error: &KafkaError) -> Option<Code> {
    match error {
        KafkaError::AdminOp(code) => Some(*code),
        other => other.rdkafka_error_code(),
    }
}

/// Whether `error` says only that a node could not be reached.
pub fn is_unreachable(error: &KafkaError) -> bool {
    matches!(
        code_of(error),
        Some(
            Code::BrokerTransportFailure
                | Code::AllBrokersDown
                | Code::Resolve
                | Code::OperationTimedOut
                | Code::RequestTimedOut
        )
    )
}

pub fn is_too_large(code: Code) -> bool {
    matches!(code, Code::MessageSizeTooLarge | Code::MessageBatchTooLarge)
}

/// `action` says what failed, such as `write to topic relay.events`.
pub fn classify(error: &KafkaError, action: &str) -> BrokerError {
    match (error, code_of(error)) {
        // The library's own text would show the value, which may be a password.
        (KafkaError::ClientConfig(_, _, name, _), _) => BrokerError::setup(
            format!("librdkafka does not know the property `{name}`, or refuses its value"),
            "Correct `kafka.properties`; librdkafka's CONFIGURATION.md lists the properties.",
        ),
        (KafkaError::ClientCreation(reason), _) => BrokerError::setup(
            format!("the Kafka client cannot start: {reason}"),
            "Check the files of `broker.tls`, the credentials and `kafka.properties`.",
        ),
        (KafkaError::Nul(_), _) => BrokerError::setup(
            "a Kafka setting contains a NUL character",
            "Remove it from the credentials, the names or `kafka.properties`.",
        ),
        (_, Some(code)) => classify_code(code, action),
        (_, None) => BrokerError::unavailable(format!("cannot {action}: {error}")),
    }
}

pub fn classify_code(code: Code, action: &str) -> BrokerError {
    let cause = format!("cannot {action}: {code}");
    match code {
        Code::TopicAuthorizationFailed | Code::GroupAuthorizationFailed => denied(action),
        Code::ClusterAuthorizationFailed => BrokerError::setup(
            cause,
            "Grant Write on the bridge's topics and, before Kafka 2.8, IdempotentWrite on the cluster.",
        ),
        Code::InvalidTopic => BrokerError::setup(
            cause,
            "Use only letters, digits, `.`, `_` and `-` in `broker.prefix` and `broker.names`.",
        ),
        _ if is_too_large(code) => BrokerError::setup(
            cause,
            "If this lasts, set `message.max.bytes` in `kafka.properties` to the topic's real limit.",
        ),
        Code::PolicyViolation | Code::InvalidConfig => BrokerError::setup(
            cause,
            format!("Create the topic with settings that the cluster allows. {SEE_REQUIREMENTS}"),
        ),
        Code::InvalidRecord | Code::InvalidTimestamp => BrokerError::setup(
            cause,
            "Check the topic's schema validation and timestamp limits, and this machine's clock.",
        ),
        _ => BrokerError::Unavailable(cause),
    }
}

pub fn denied(action: &str) -> BrokerError {
    BrokerError::setup(
        format!("Kafka's ACLs do not allow this user to {action}"),
        format!("Grant the permission. {SEE_REQUIREMENTS}"),
    )
}

/// Recognises a failure to connect that a retry will not fix. It has to read `reason`, because
/// librdkafka uses the same codes for a connection that is merely cut during a handshake.
pub fn rejected_connection(code: Code, reason: &str) -> Option<BrokerError> {
    let (cause, fix) = match code {
        Code::Authentication if !reason.contains("Local: ") => (
            "Kafka rejects the credentials",
            "Check `broker.username`, `broker.password`, `kafka.oauth_token` and `kafka.sasl_mechanism`.",
        ),
        _ if reason.contains("certificate verify failed") => (
            "Kafka's certificate is not trusted",
            "Set `broker.tls.ca_file` to the authority that signed it, and connect by a name that it lists.",
        ),
        _ if reason.contains("SSL alert number") => (
            "Kafka rejects the TLS handshake",
            "Set `broker.tls.cert_file` and `broker.tls.key_file` to a certificate that the cluster trusts.",
        ),
        _ => return None,
    };
    Some(BrokerError::setup(format!("{cause} ({reason})"), fix))
}
