//! What `run` and `check` say about a broker.

use relay_bridge::internals::broker::{self, Check, Prepared};
use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::internals::util::Problem;

/// The lines of `check`. It changes nothing.
pub async fn inspect(config: &BrokerConfig) -> Vec<Check> {
    let connection = broker::connect(config).await.unwrap();
    connection.inspect(&config.destinations.all()).await.unwrap()
}

/// The problems that `check` reports.
pub async fn failed_checks(config: &BrokerConfig) -> Vec<Problem> {
    inspect(config).await.into_iter().filter_map(|check| check.outcome.err()).collect()
}

pub async fn prepare(config: &BrokerConfig) -> Prepared {
    let connection = broker::connect(config).await.unwrap();
    connection.prepare(&config.destinations.all()).await.unwrap()
}

/// What `run` warns of, after it has prepared the destinations.
pub async fn warnings(config: &BrokerConfig) -> Vec<Problem> {
    prepare(config).await.warnings
}

/// The fixes that they advise, which must be the same.
pub async fn advice(config: &BrokerConfig) -> Vec<String> {
    let found = failed_checks(config).await;
    assert_eq!(warnings(config).await, found);
    found.into_iter().map(|problem| problem.fix).collect()
}
