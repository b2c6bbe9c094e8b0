//! Picks the adapter that the configuration names.

use async_trait::async_trait;

use super::connection::{Connection, Connector};
use super::error::{BrokerError, Result};
use crate::config::{BrokerConfig, BrokerKind};
use crate::model::destination::Destination;

/// Connects to the broker that a configuration describes.
pub struct ConfiguredConnector(pub BrokerConfig);

#[async_trait]
impl Connector for ConfiguredConnector {
    async fn connect(&self) -> Result<Box<dyn Connection>> {
        connect(&self.0).await
    }
}

/// Fails within about five seconds. Creates and changes nothing.
pub async fn connect(config: &BrokerConfig) -> Result<Box<dyn Connection>> {
    match config.kind {
        #[cfg(feature = "kafka")]
        BrokerKind::Kafka => super::kafka::connect(config).await,
        #[cfg(feature = "nats")]
        BrokerKind::Nats => super::nats::connect(config).await,
        #[cfg(feature = "rabbitmq")]
        BrokerKind::RabbitMq => super::rabbitmq::connect(config).await,
        #[cfg(feature = "sqlite")]
        BrokerKind::Sqlite => super::sqlite::connect(config).await,
        #[allow(unreachable_patterns, reason = "unless a feature is off")]
        kind => Err(not_built_in(kind)),
    }
}

/// The destinations, settings and permissions to provision for `broker.create = false`.
pub fn requirements(config: &BrokerConfig, destinations: &[Destination]) -> Result<String> {
    match config.kind {
        #[cfg(feature = "kafka")]
        BrokerKind::Kafka => Ok(super::kafka::requirements(config, destinations)),
        #[cfg(feature = "nats")]
        BrokerKind::Nats => Ok(super::nats::requirements(config, destinations)),
        #[cfg(feature = "rabbitmq")]
        BrokerKind::RabbitMq => Ok(super::rabbitmq::requirements(config, destinations)),
        #[cfg(feature = "sqlite")]
        BrokerKind::Sqlite => Ok(super::sqlite::requirements(config, destinations)),
        #[allow(unreachable_patterns, reason = "unless a feature is off")]
        kind => Err(not_built_in(kind)),
    }
}

fn not_built_in(kind: BrokerKind) -> BrokerError {
    let feature = kind.name();
    BrokerError::setup(
        format!("this binary was built without the `{feature}` feature"),
        format!("Use a release binary, or build with `--features {feature}`."),
    )
}
