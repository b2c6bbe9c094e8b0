//! Where consuming resumes.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::try_join_all;
use futures_util::{FutureExt, StreamExt};
use rdkafka::admin::AdminOptions;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};
use relay_bridge::internals::broker::{Offsets, SeekPosition};

use super::client::Client;
use crate::contract::removals::{self, consume_counting};
use crate::contract::testbed::*;
use crate::support::{Kind, TEST_TIMEOUT, eventually};

/// Leads for as long as it takes to finish `count` commands, and returns their numbers.
async fn finish(bed: &ContractTestbed, count: usize) -> Vec<u32> {
    let topics = &bed.config.destinations;
    let leader = bed.leader().await;
    let mut commands = leader.0.consume(&topics.commands, 100).await.unwrap();
    let deliveries = take(&mut commands.deliveries, count).await;
    deliveries.iter().for_each(|delivery| ack(&commands, delivery));
    commands.acks.commit().await.unwrap();
    step_down(leader).await;
    numbers(deliveries.iter().map(|delivery| &delivery.stored))
}

/// Publishes each command in a transaction of its own, and commits it or not.
async fn send_in_transactions(bed: &ContractTestbed, bodies: &[(&str, bool)]) {
    let topics = &bed.config.destinations;
    let mut properties = Client::of(&bed.config).0;
    let producer: FutureProducer =
        properties.set("transactional.id", &bed.config.prefix).create().unwrap();
    producer.init_transactions(TEST_TIMEOUT).unwrap();
    for &(body, commit) in bodies {
        producer.begin_transaction().unwrap();
        let record = FutureRecord::<str, _>::to(topics.commands.name()).payload(body);
        producer.send(record, TEST_TIMEOUT).await.unwrap();
        match commit {
            true => producer.commit_transaction(TEST_TIMEOUT).unwrap(),
            false => producer.abort_transaction(TEST_TIMEOUT).unwrap(),
        }
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn finished_commands_stay_finished_when_the_group_is_forgotten() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    let (client, group) = (Client::of(&bed.config), format!("{}.bridge", bed.config.prefix));
    fill(&bed.session().await, &topics.commands, 0..5).await;
    assert_eq!(finish(&bed, 3).await, [0, 1, 2]);

    let mut partition = TopicPartitionList::new();
    partition.add_partition(topics.commands.name(), 0);
    let committed = client.consumer(&group).committed_offsets(partition, TEST_TIMEOUT).unwrap();
    assert_eq!(
        committed.elements()[0].offset(),
        Offset::Offset(3),
        "lag monitors see the committed offset"
    );

    let forgotten = client.admin().delete_groups(&[&group], &AdminOptions::new()).await;
    forgotten.unwrap().remove(0).unwrap();
    assert_eq!(finish(&bed, 2).await, [3, 4]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_recreated_topic_is_consumed_from_its_start_even_if_it_is_longer() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    fill(&bed.session().await, &topics.commands, 0..3).await;
    assert_eq!(finish(&bed, 3).await, [0, 1, 2]);

    Client::of(&bed.config).delete(topics.commands.name()).await;
    fill(&bed.session().await, &topics.commands, 0..6).await;
    assert_eq!(finish(&bed, 2).await, [0, 1]);
    assert_eq!(finish(&bed, 4).await, [2, 3, 4, 5]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_subscription_does_not_carry_its_offset_into_a_topic_that_is_recreated_at_once() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    let (client, topic) = (Client::of(&bed.config), topics.commands.name());
    let (session, _lease) = bed.leader().await;
    fill(&session, &topics.commands, 0..2).await;
    let mut commands = session.consume(&topics.commands, 10).await.unwrap();
    assert_eq!(delivered(&mut commands, 2).await, [0, 1]);

    client.delete(topic).await;
    fill(&bed.session().await, &topics.commands, 10..15).await;
    let outcome = soon(commands.deliveries.next()).await.unwrap();
    assert!(outcome.is_err(), "it skipped to {}", number(&outcome.unwrap().stored));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn aborted_commands_are_not_delivered_and_the_commit_crosses_their_gap() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    let (session, _lease) = bed.leader().await;
    send_in_transactions(&bed, &[("1", true), ("2", false), ("3", true)]).await;

    let mut commands = session.consume(&topics.commands, 10).await.unwrap();
    let deliveries = take(&mut commands.deliveries, 2).await;
    assert_eq!(numbers(deliveries.iter().map(|delivery| &delivery.stored)), [1, 3]);
    ack(&commands, &deliveries[0]);
    let open = deliveries[1].stored.position.unwrap().offset;
    assert_eq!(commands.acks.commit().await.unwrap(), Offsets::single(open));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn the_inbox_deletes_finished_records_and_keeps_waiting_ones() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    let leader = bed.leader().await;
    let (session, inbox) = (&leader.0, &topics.inbox);
    let all = (0..10_002).map(|number| session.publish(inbox, message(number)));
    soon(try_join_all(all)).await.unwrap();
    let mut waiting = session.consume(inbox, 20_000).await.unwrap();
    for delivery in take(&mut waiting.deliveries, 10_000).await {
        ack(&waiting, &delivery);
    }
    waiting.acks.commit().await.unwrap();
    let start = async || session.log().unwrap().offsets(inbox, SeekPosition::Start).await.unwrap();
    eventually("the trim", TEST_TIMEOUT, async || start().await == Offsets::single(10_000)).await;
    step_down(leader).await;

    let (session, _lease) = bed.leader().await;
    let mut waiting = session.consume(inbox, 10).await.unwrap();
    assert_eq!(delivered(&mut waiting, 2).await, [10_000, 10_001]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn deleted_markers_and_aborted_commands_are_no_loss() {
    let (bed, removed) = (ContractTestbed::new(Kind::Kafka).await, Arc::default());
    let topics = &bed.config.destinations;
    let (leader, mut commands) = consume_counting(&bed, &topics.commands, &removed).await;
    send_in_transactions(&bed, &[("1", true), ("2", false)]).await;
    removals::finish(&mut commands, &[1]).await;
    eventually("the commit to pass the markers", TEST_TIMEOUT, async || {
        assert!(commands.deliveries.next().now_or_never().is_none());
        commands.acks.commit().await.unwrap() == Offsets::single(4)
    })
    .await;
    step_down(leader).await;

    let (server, topic) = (&bed.config.servers[0], topics.commands.name());
    removals::remove_first(Kind::Kafka, server, topic, 4).await;
    let (leader, mut commands) = consume_counting(&bed, &topics.commands, &removed).await;
    fill(&leader.0, &topics.commands, [3]).await;
    removals::finish(&mut commands, &[3]).await;
    assert_eq!(removed.load(Ordering::Relaxed), 0);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn resetting_the_group_forward_skips_commands_for_good() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    fill(&bed.session().await, &topics.commands, 0..6).await;
    assert_eq!(finish(&bed, 2).await, [0, 1]);

    let (mut reset, topic) = (TopicPartitionList::new(), topics.commands.name());
    reset.add_partition_offset(topic, 0, Offset::Offset(4)).unwrap();
    let operator = Client::of(&bed.config).consumer(&format!("{}.bridge", bed.config.prefix));
    operator.commit(&reset, CommitMode::Sync).unwrap();
    assert!(finish(&bed, 0).await.is_empty());
    assert_eq!(finish(&bed, 2).await, [4, 5]);
}
