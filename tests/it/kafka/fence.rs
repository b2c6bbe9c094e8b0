//! The topics' timestamp limit, which keeps a deposed leader's records out. `leadership::deposed`
//! shows it at work.

use std::collections::HashMap;

use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};
use rdkafka::Message as _;
use rdkafka::admin::{AdminOptions, ResourceSpecifier};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::FutureRecord;
use relay_bridge::internals::broker::{BrokerError, LEASE_DURATION, LONGEST_WRITE};
use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::sim::Generation::Current;
use tokio::time::sleep;

use super::client::Client;
use crate::contract::testbed::*;
use crate::inbound::testbed::InboundTestbed;
use crate::support::diagnostics::advice;
use crate::support::tools::wrong_clock;
use crate::support::{Kind, TEST_TIMEOUT, eventually};

const TYPE: &str = "message.timestamp.type";
const LIMIT: &str = "message.timestamp.before.max.ms";

/// The topics without the fence, and with the settings `also` on the events topic.
pub async fn create_unfenced(client: &Client, config: &BrokerConfig, also: &[(&str, &str)]) {
    let (topics, forever) = (&config.destinations, [("retention.ms", "-1")]);
    let events = [&forever, also].concat();
    let compacted = [("cleanup.policy", "compact")];
    let all: [(_, &[_]); 7] = [
        (topics.events.name(), &events),
        (topics.results.name(), &forever),
        (topics.commands.name(), &forever),
        (topics.inbox.name(), &forever),
        (topics.dead_letters.name(), &compacted),
        (topics.backlog.name(), &compacted),
        (config.state_name.as_str(), &compacted),
    ];
    join_all(all.map(|(topic, settings)| client.create(topic, 1, settings))).await;
}

async fn settings(client: &Client, topic: &str) -> HashMap<String, String> {
    let (admin, topic) = (client.admin(), ResourceSpecifier::Topic(topic));
    let described = admin.describe_configs([&topic], &AdminOptions::new()).await;
    let entries = described.unwrap().remove(0).unwrap().entries.into_iter();
    entries.filter_map(|entry| Some((entry.name, entry.value?))).collect()
}

fn command(topic: &str, settings: &str) -> String {
    format!("Run `kafka-configs.sh --alter --topic {topic} --add-config {settings}`.")
}

pub fn commands_for_unfenced(config: &BrokerConfig) -> [String; 4] {
    let (limit, log_append_time) = (format!("{LIMIT}=6000"), format!("{TYPE}=LogAppendTime"));
    [
        command(config.destinations.events.name(), &limit),
        command(config.destinations.results.name(), &limit),
        command(config.destinations.inbox.name(), &log_append_time),
        command(&config.state_name, &log_append_time),
    ]
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn earlier_topics_get_their_limit_from_the_first_new_leader() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    let client = Client::of(&bed.config);
    create_unfenced(&client, &bed.config, &[]).await;
    let before = settings(&client, topics.events.name()).await;

    let forbidden = BrokerConfig { create: false, ..bed.config.clone() };
    assert_eq!(advice(&forbidden).await, commands_for_unfenced(&bed.config));
    assert_eq!(advice(&bed.config).await, [""; 0]);
    assert_eq!(settings(&client, topics.events.name()).await, before);

    let _leader = bed.leader().await;
    let mut expected = before;
    expected.insert(LIMIT.into(), "6000".into());
    eventually("the limit, and no other change", TEST_TIMEOUT, async || {
        settings(&client, topics.events.name()).await == expected
    })
    .await;
    assert_eq!(advice(&forbidden).await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_topics_own_timestamp_type_is_named_and_left_alone() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    let (client, topic) = (Client::of(&bed.config), topics.events.name());
    create_unfenced(&client, &bed.config, &[(TYPE, "LogAppendTime")]).await;
    let (session, _lease) = bed.leader().await;
    fill(&session, &topics.events, [1]).await;
    let wanted = format!("{TYPE}=CreateTime,{LIMIT}=6000");
    assert_eq!(advice(&bed.config).await, [command(topic, &wanted)]);
    assert_eq!(settings(&client, topic).await[TYPE], "LogAppendTime");
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_process_waits_until_its_own_earlier_session_is_refused() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    let (earlier, later) = (bed.session().await, bed.session().await);
    let mut lease = earlier.lease("same").await.unwrap();
    lease.acquire().await.unwrap();
    let mut again = later.lease("same").await.unwrap();
    let wait = again.acquire().await.unwrap();
    assert!(wait <= LEASE_DURATION + LONGEST_WRITE);
    sleep(wait).await;

    // As after a freeze, when a queued record leaves before any timer has run.
    let late = soon(earlier.publish(&topics.events, event(1))).await;
    assert!(
        matches!(&late, Err(BrokerError::Unavailable(why)) if why.contains("too late")),
        "{late:?}"
    );
    again.renew().await.unwrap();
    fill(&later, &topics.events, [2]).await;
    let client = Client::of(&bed.config);
    let stored = client.read(topics.events.name(), 1).await;
    assert_eq!(stored[0].payload(), Some(&b"2"[..]));
}

/// Compaction, and a replica of an earlier release, go by the last record of a key.
#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_late_value_does_not_stay_the_last_of_its_key() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let (client, topic) = (Client::of(&bed.config), &bed.config.state_name);
    let (session, mut lease) = bed.leader().await;
    session.save_state("saved", "true".into()).await.unwrap();
    for key in ["saved", "unsaved"] {
        let term = Header { key: "term", value: Some("0") };
        let late = FutureRecord::to(topic).key(key).payload("late");
        client.send(late.headers(OwnedHeaders::new().insert(term))).await;
    }
    lease.renew().await.unwrap();

    let records = client.read(topic, 7).await;
    let last: HashMap<_, _> =
        records.iter().map(|record| (record.key().unwrap(), record.payload())).collect();
    assert_eq!(last[&b"saved"[..]], Some(&b"true"[..]));
    assert_eq!(last[&b"unsaved"[..]], None);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_clock_that_is_a_day_off_stops_nothing_and_stamps_nothing() {
    let run = async |offset: i64| {
        let library = wrong_clock(offset).await;
        let bed = InboundTestbed::on(Kind::Kafka, Current).await;
        let config = BrokerConfig::from_url(&bed.broker.url, &bed.broker.prefix).unwrap();
        let client = Client::of(&config);
        create_unfenced(&client, &config, &[]).await;
        let setup = bed.setup.clone().env("LD_PRELOAD", library.display());
        let bridge = setup.lead().await;
        let its_time: Timestamp =
            serde_json::from_value(bridge.status().await["now"].take()).unwrap();
        assert!(its_time.duration_until(Timestamp::now()).abs() > SignedDuration::from_hours(23));

        let before = Timestamp::now();
        bed.say_and_wait(3).await;
        let during = before - LEASE_DURATION..=Timestamp::now();
        for record in client.read(config.destinations.events.name(), 3).await {
            let time = Timestamp::from_millisecond(record.timestamp().to_millis().unwrap());
            assert!(during.contains(&time.unwrap()));
        }
        assert_eq!(settings(&client, config.destinations.events.name()).await[LIMIT], "6000");
    };
    tokio::join!(run(86_400), run(-86_400));
}
