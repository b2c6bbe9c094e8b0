//! What this crate's own tests and benchmarks need. It is no API, and changes without notice.

pub use crate::admin::serve as serve_admin;
pub use crate::cli::CliCommand;

pub mod bridge {
    pub use crate::bridge::registry::AgentRegistry;
    pub use crate::bridge::state::State;
    pub use crate::bridge::{Bridge, dead_letters};
}

/// The whole contract, which one suite checks on every adapter.
pub mod broker {
    pub use crate::broker::*;
}

pub mod config {
    pub use crate::config::{
        AgentConfig, BrokerConfig, Config, ConfigError, Flag, KafkaKey, RabbitMqQueue, RelayConfig,
        SaslMechanism, Secret, Settings, TlsConfig, json_schema, reference_table, signing_keys,
        watch_secret_files,
    };
}

pub mod model {
    pub use crate::model::api::{ApiVersion, Transport};
    pub use crate::model::command::{CommandResult, Fields, parse as parse_command};
    pub use crate::model::dead_letter::{DeadLetter, DeadLetterKind, Piece};
    pub use crate::model::destination::{Destination, DestinationKind, Destinations};
    pub use crate::model::event::{BACKFILLED, GAP};
    pub use crate::model::message::{Attributes, Message};
}

pub mod relay {
    pub use crate::relay::source::{Ack, Acked, Capacity, Gap, Halted, Resume, Sink};
    pub use crate::relay::webhook::{
        Endpoint, MAX_BODY_BYTES, MAX_CONNECTIONS, MAX_HEADER_BYTES, Webhooks,
    };
    pub use crate::relay::{Agent, Relay, RelayError};
}

pub mod telemetry {
    pub use crate::telemetry::health::{AgentHealth, Condition, Health, Role};
    pub use crate::telemetry::metrics::{AgentMetrics, Metrics};
    pub use crate::telemetry::{logging, stderr, traces};
}

pub mod util {
    pub use crate::util::problem::Problem;
    pub use crate::util::{clock, tls};
}
