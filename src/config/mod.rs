//! The configuration, valid by construction.
//!
//! `key_definitions` declares every key as a field of a struct. The JSON Schema is derived from those
//! structs, and the list of `keys` from the schema. Each source becomes a `layer` of text values.
//! The `table_reader` turns the merged layers into the structs, and `relay` and `broker` check the
//! rules that span several keys.

mod broker;
mod broker_url;
mod credential;
mod error;
mod file;
mod kafka_properties;
mod key_definitions;
mod keys;
mod layer;
mod relay;
mod rotation;
mod schema;
mod secret;
mod settings;
mod suggestion;
mod table_reader;
mod toml;
mod values;
mod variables;

pub use self::broker::{BrokerConfig, Purpose};
pub use self::broker_url::BrokerKind;
pub use self::credential::signing_keys;
pub use self::error::ConfigError;
#[cfg(feature = "kafka")]
pub use self::kafka_properties::canonical_property;
pub use self::key_definitions::{EventsConfig, KafkaKey, RabbitMqQueue, SaslMechanism, TlsConfig};
pub use self::keys::reference_table;
pub use self::relay::{AgentConfig, RelayConfig};
pub use self::schema::json_schema;
pub use self::secret::Secret;
pub use self::settings::{Config, Flag, Settings, ShownSetting, watch_secret_files};
pub use self::values::AllowedRoute;
