//! What `run` and `check` say about a Kafka.

use relay_bridge::internals::broker;
use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::internals::util::Problem;

/// What `check` finds. It changes nothing.
pub async fn findings(config: &BrokerConfig) -> Vec<Problem> {
    let connection = broker::connect(config).await.unwrap();
    let checks = connection.inspect(&config.destinations.all()).await;
    let outcomes = checks.unwrap().into_iter().map(|check| check.outcome);
    outcomes.filter_map(Result::err).collect()
}

/// What `run` warns of, after it has prepared the topics.
pub async fn warnings(config: &BrokerConfig) -> Vec<Problem> {
    let connection = broker::connect(config).await.unwrap();
    let prepared = connection.prepare(&config.destinations.all()).await;
    prepared.unwrap().warnings
}

/// The fixes that they advise, which must be the same.
pub async fn advice(config: &BrokerConfig) -> Vec<String> {
    let found = findings(config).await;
    assert_eq!(warnings(config).await, found);
    found.into_iter().map(|problem| problem.fix).collect()
}
