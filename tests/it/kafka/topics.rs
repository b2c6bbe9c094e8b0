//! Topics that someone else made, changed or deleted.

use futures_util::future::try_join_all;
use rdkafka::Message as _;
use rdkafka::admin::{AdminOptions, NewPartitions};
use relay_bridge::internals::broker::{self, BrokerError};
use relay_bridge::internals::config::Secret;
use relay_bridge::internals::model::Message;

use super::client::Client;
use crate::contract::testbed::*;
use crate::support::diagnostics::warnings;
use crate::support::{Kind, TEST_TIMEOUT, eventually};

#[tokio::test]
#[ignore = "needs Kafka"]
async fn topics_with_several_partitions_work_and_their_harmful_settings_are_named() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    let client = Client::of(&bed.config);
    let existing = [topics.commands.name(), topics.dead_letters.name(), &bed.config.state_name];
    for topic in existing {
        client.create(topic, 3, &[("retention.ms", "86400000")]).await;
    }
    let problems = warnings(&bed.config).await;
    for topic in existing {
        let named = format!("topic {topic} has retention.ms=86400000");
        assert!(problems.iter().any(|problem| problem.cause.starts_with(&named)), "{problems:?}");
    }

    let leader = bed.leader().await;
    for number in 0..30 {
        for to in [&topics.commands, &topics.dead_letters] {
            let spread = Message { order_key: None, ..message(number) };
            leader.0.publish(to, spread).await.unwrap();
        }
    }
    let mut commands = leader.0.consume(&topics.commands, 100).await.unwrap();
    for delivery in take(&mut commands.deliveries, 30).await {
        ack(&commands, &delivery);
    }
    let committed = commands.acks.commit().await.unwrap();
    assert!(committed.0.values().all(|offset| *offset > 0));
    assert_eq!((committed.0.len(), committed.0.values().sum()), (3, 30));
    step_down(leader).await;

    let (session, _lease) = bed.leader().await;
    fill(&session, &topics.commands, [30]).await;
    let mut commands = session.consume(&topics.commands, 100).await.unwrap();
    assert_eq!(delivered(&mut commands, 1).await, [30]);
    let mut letters = session.browse_dead_letters(&topics.dead_letters).await.unwrap();
    for expected in 0..30 {
        let (tag, letter) = letters.next().await.unwrap().unwrap();
        assert_eq!(number(&letter), expected);
        letters.remove(&[tag]).await.unwrap();
    }
    assert_eq!(session.count_dead_letters(&topics.dead_letters).await.unwrap(), 0);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn batches_stay_under_a_small_limit_and_a_large_limit_is_used() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    let client = Client::of(&bed.config);
    client.create(topics.events.name(), 1, &[("max.message.bytes", "10000")]).await;
    client.create(topics.results.name(), 1, &[("max.message.bytes", "3000000")]).await;
    let session = bed.session().await;
    let sized = |id: usize, size| Message { body: vec![b'x'; size].into(), ..event(id) };

    let burst = (0..2000).map(|id| session.publish(&topics.events, sized(id, id * 37 % 9000)));
    soon(try_join_all(burst)).await.unwrap();
    let refused = session.publish(&topics.events, sized(0, 10_000)).await;
    assert!(matches!(refused, Err(BrokerError::Refused(_))));

    let mut results = session.watch(&topics.results).await.unwrap();
    session.publish(&topics.results, sized(0, 2_900_000)).await.unwrap();
    assert_eq!(next(&mut results).await.message.body.len(), 2_900_000);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn an_idle_session_ends_when_a_topic_is_deleted_or_gains_partitions() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    let (client, topic) = (Client::of(&bed.config), topics.results.name());
    let session = bed.session().await;
    client.delete(topic).await;
    assert!(soon(session.failed()).await.to_string().contains(topic));
    assert!(soon(session.publish(&topics.results, message(1))).await.is_err());
    assert_eq!(client.partitions(topic), 0, "nothing creates it by asking");

    let session = bed.session().await;
    fill(&session, &topics.results, [1]).await;
    let (admin, more) = (client.admin(), NewPartitions::new(topic, 2));
    admin.create_partitions([&more], &AdminOptions::new()).await.unwrap();
    assert!(soon(session.failed()).await.to_string().contains("partitions"));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_holder_stops_when_the_state_topic_is_recreated() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let (_session, mut lease) = bed.leader().await;
    lease.renew().await.unwrap();
    Client::of(&bed.config).delete(&bed.config.state_name).await;

    let (_successor, mut new_lease) = bed.leader().await;
    assert!(soon(lease.renew()).await.is_err());
    new_lease.renew().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn of_rivals_one_wins_and_the_others_void_claims_do_not_depose_it() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let (mut sessions, mut leases) = (Vec::new(), Vec::new());
    for name in ["a", "b", "c"] {
        let session = bed.session().await;
        leases.push(session.lease(name).await.unwrap());
        sessions.push(session);
    }
    let claims = leases.iter_mut().map(|lease| lease.acquire());
    let (first, winner, _) = soon(futures_util::future::select_all(claims)).await;
    first.unwrap();
    let mut holder = leases.remove(winner);
    for loser in &mut leases {
        holder.renew().await.unwrap();
        assert!(waits(loser.acquire()).await);
    }
    holder.renew().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn lease_and_state_survive_compaction() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let (client, topic) = (Client::of(&bed.config), &bed.config.state_name);
    let eager = [
        ("cleanup.policy", "compact"),
        ("segment.ms", "500"),
        ("min.cleanable.dirty.ratio", "0.01"),
    ];
    client.create(topic, 1, &eager).await;
    let mut leader = bed.leader().await;
    leader.0.save_state("early", "kept".into()).await.unwrap();
    eventually("the first claim to be compacted away", TEST_TIMEOUT, async || {
        leader.1.renew().await.unwrap();
        client.read(topic, 1).await[0].offset() > 0
    })
    .await;

    let standby = bed.session().await;
    let mut lease = standby.lease("standby").await.unwrap();
    assert!(waits(lease.acquire()).await);
    leader.1.renew().await.unwrap();
    step_down(leader).await;
    assert!(soon(lease.acquire()).await.unwrap().is_zero());
    assert_eq!(standby.load_state().await.unwrap().values["early"], "kept");
}

#[tokio::test]
async fn a_wrong_property_is_named_without_its_value() {
    let url = Kind::Kafka.url([crate::support::ports::free_port()]);
    let mut config =
        relay_bridge::internals::config::BrokerConfig::from_url(&url, "relay").unwrap();
    config.kafka.properties.insert("ssl.key.pasword".into(), Secret::new("hunter2"));
    let problem = setup_problem(broker::connect(&config).await).to_string();
    assert!(problem.contains("ssl.key.pasword") && !problem.contains("hunter2"), "{problem}");
}
