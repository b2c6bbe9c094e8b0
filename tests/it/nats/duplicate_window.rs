//! The duplicate window, which absorbs a deposed leader's late events and results.

use std::time::Duration;

use async_nats::jetstream::stream::Config;
use relay_bridge::internals::config::BrokerConfig;

use super::{client, stream_name};
use crate::contract::testbed::*;
use crate::support::diagnostics::{failed_checks, prepare};
use crate::support::{Kind, Options, Server};

const MINUTE: Duration = Duration::from_secs(60);

async fn events_stream(bed: &ContractTestbed) -> Config {
    let stream = client(bed).await.get_stream(stream_name(bed, "EVENTS")).await;
    stream.unwrap().cached_info().config.clone()
}

/// As an earlier release made it, with the server's default window.
async fn create_events_stream(bed: &ContractTestbed) {
    let config = Config {
        name: stream_name(bed, "EVENTS"),
        subjects: vec![format!("{}.>", bed.config.destinations.events)],
        description: Some("someone's own words".into()),
        ..Config::default()
    };
    client(bed).await.create_stream(config).await.unwrap();
}

/// What `run` and `check` both advise.
async fn advice(config: &BrokerConfig) -> Vec<String> {
    let found = failed_checks(config).await;
    assert_eq!(prepare(config).await.warnings, found);
    found.into_iter().map(|problem| problem.fix).collect()
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn an_earlier_streams_window_is_widened_and_nothing_else_changes() {
    let bed = ContractTestbed::new(Kind::Nats).await;
    create_events_stream(&bed).await;
    let mut expected = events_stream(&bed).await;
    assert_eq!(advice(&bed.config).await, [""; 0]);
    expected.duplicate_window = 10 * MINUTE;
    assert_eq!(events_stream(&bed).await, expected);
}

#[tokio::test]
#[ignore = "needs a private NATS"]
async fn a_window_that_the_bridge_may_not_widen_is_named() {
    let start = |config| Server::start_with(Kind::Nats, Options::default().config(config));
    let server = start(
        "no_auth_user: bridge\nauthorization { users: [{ user: bridge, password: bridge, \
         permissions: { publish: { deny: \"$JS.API.STREAM.UPDATE.*\" } } }] }",
    )
    .await;
    let bed = ContractTestbed::on(server.broker());
    create_events_stream(&bed).await;
    let name = stream_name(&bed, "EVENTS");
    let command = format!("Run `nats stream edit {name} --dupe-window=10m`.");
    assert_eq!(advice(&bed.config).await, [command]);

    let server =
        start("jetstream { store_dir: \"{dir}/data\", limits { duplicate_window: \"1m\" } }").await;
    let bed = ContractTestbed::on(server.broker());
    fill(&bed.session().await, &bed.config.destinations.events, [1]).await;
    assert_eq!(advice(&bed.config).await.len(), 2);
    assert_eq!(events_stream(&bed).await.duplicate_window, MINUTE);
}
