//! The brokers that all tests share. A test keeps to its own prefix and never breaks them.

use relay_bridge::internals::broker::{ConfiguredConnector, Session};
use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::internals::model::{Destination, DestinationKind, Destinations};
use tempfile::TempDir;

use super::{Kind, containers, tools::run_blocking};

/// Where a test may publish: a broker and a prefix that nobody else uses.
pub struct TestBroker {
    pub kind: Kind,
    pub url: String,
    pub prefix: String,
    _folder: Option<TempDir>,
}

impl TestBroker {
    pub async fn shared(kind: Kind) -> Self {
        let variable = match kind {
            Kind::Kafka => "TEST_KAFKA_URL",
            Kind::Nats => "TEST_NATS_URL",
            Kind::RabbitMq => "TEST_AMQP_URL",
            Kind::Sqlite => return Self::temporary_sqlite(),
        };
        let url = match std::env::var(variable) {
            Ok(url) if !url.is_empty() => url,
            _ => run_blocking(move || containers::url(kind)).await.unwrap_or_else(|error| {
                panic!(
                    "{variable} is not set and Docker gave no {kind:?} ({error}). \
                     Use `tests/run`, or first `eval \"$(tests/brokers up)\"`."
                )
            }),
        };
        Self::at(kind, url)
    }

    /// A new prefix on a private server, or behind a proxy.
    pub fn at(kind: Kind, url: impl Into<String>) -> Self {
        let unique: String = std::iter::repeat_with(fastrand::lowercase).take(12).collect();
        Self { kind, url: url.into(), prefix: format!("test-{unique}"), _folder: None }
    }

    /// The destinations under this prefix, with their default names.
    pub fn destinations(&self) -> Destinations {
        Destinations::under(&self.prefix)
    }

    pub fn destination(&self, kind: DestinationKind) -> Destination {
        let mut all = self.destinations().all().into_iter();
        all.find(|destination| destination.kind() == kind).unwrap()
    }

    /// A session as the bridge opens it, which creates any missing destination.
    pub async fn open_session(&self) -> Session {
        let connector =
            ConfiguredConnector(BrokerConfig::from_url(&self.url, &self.prefix).unwrap());
        let destinations = self.destinations().all();
        Session::open(&connector, &destinations).await.unwrap().0
    }

    fn temporary_sqlite() -> Self {
        let folder = TempDir::new().unwrap();
        let url = format!("sqlite:{}", folder.path().join("broker.db").display());
        Self { _folder: Some(folder), ..Self::at(Kind::Sqlite, url) }
    }
}
