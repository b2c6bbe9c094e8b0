//! Broken network links and lost nodes.

use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{FutureExt, TryStreamExt};
use rdkafka::admin::{AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::Consumer;
use relay_bridge::internals::broker::{BrokerError, Detail, Offsets, SeekPosition};
use relay_bridge::internals::model::{Destination, Message};

use super::client::Client;
use crate::contract::testbed::*;
use crate::support::diagnostics::warnings;
use crate::support::{Cluster, Kind, Server, TEST_TIMEOUT, TestBroker};

/// The numbers of all messages, by partition and offset.
async fn stored(session: &Session, destination: &Destination) -> Vec<u32> {
    let log = session.log().unwrap();
    let end = log.offsets(destination, SeekPosition::End).await.unwrap();
    let all = log.read(destination, &Offsets::default(), &end, Detail::Whole).await;
    let mut all: Vec<_> = soon(all.unwrap().try_collect()).await.unwrap();
    all.sort_by_key(|stored| stored.position);
    numbers(&all)
}

#[tokio::test]
#[ignore = "needs a private Kafka"]
async fn a_broken_link_doubles_nothing_and_a_lasting_one_ends_the_session() {
    let mut server = Server::start(Kind::Kafka).await;
    let (proxy, url) = server.proxy().await;
    let bed = ContractTestbed::on(TestBroker::at(Kind::Kafka, &url));
    let topics = &bed.config.destinations;
    let publish = |session: &Session, numbers: std::ops::Range<u32>| {
        try_join_all(numbers.map(|number| session.publish(&topics.events, event(number))))
    };

    // Kafka stores the first records, and their confirmation is lost.
    let session = bed.session().await;
    fill(&session, &topics.events, [0]).await;
    proxy.delay_replies(Duration::from_secs(60));
    let mut pending = publish(&session, 1..100);
    assert!(waits(&mut pending).await);
    proxy.cut();
    proxy.heal();
    soon(pending).await.unwrap();
    assert_eq!(stored(&session, &topics.events).await, Vec::from_iter(0..100));

    // The slowest link that keeps the lease is quick enough for the timestamp limit.
    let slow = ContractTestbed::on(TestBroker::at(Kind::Kafka, url));
    let (leader, mut lease) = slow.leader().await;
    let slow_events = &slow.config.destinations.events;
    fill(&leader, slow_events, [0]).await;
    proxy.delay(Duration::from_millis(1100));
    let (renewed, ()) = tokio::join!(lease.renew(), fill(&leader, slow_events, 1..3));
    renewed.unwrap();
    proxy.heal();
    leader.close().await;

    // What is still queued at the close is never sent.
    proxy.cut();
    let pending = publish(&session, 100..200);
    session.close().await;
    proxy.heal();
    assert!(soon(pending).await.is_err());

    let session = bed.session().await;
    fill(&session, &topics.events, [100]).await;
    assert_eq!(stored(&session, &topics.events).await, Vec::from_iter(0..101));
    proxy.black_hole();
    assert!(matches!(soon(publish(&session, 101..102)).await, Err(BrokerError::Unavailable(_))));

    proxy.cut();
    proxy.heal();
    let idle = bed.session().await;
    server.kill();
    assert!(matches!(soon(idle.failed()).await, BrokerError::Unavailable(_)));
}

#[tokio::test]
#[ignore = "needs a private Kafka cluster"]
async fn a_session_rides_out_the_loss_of_one_node_of_three() {
    let mut cluster = Cluster::start(Kind::Kafka).await;
    let bed = ContractTestbed::on(TestBroker::at(Kind::Kafka, cluster.url()));
    let topics = &bed.config.destinations;
    let mut inbox = NewTopic::new(topics.inbox.name(), 6, TopicReplication::Fixed(3));
    inbox.config = vec![("retention.ms", "-1"), ("min.insync.replicas", "2")];
    let admin = Client::of(&bed.config).admin();
    let created = admin.create_topics([&inbox], &AdminOptions::new()).await;
    created.unwrap().remove(0).unwrap();
    assert_eq!(warnings(&bed.config).await, []);
    let (session, mut lease) = bed.leader().await;
    let mut commands = session.consume(&topics.commands, 10).await.unwrap();
    commands.acks.commit().await.unwrap();

    let consumer = Client::of(&bed.config).consumer("tests");
    let metadata = consumer.fetch_metadata(Some(topics.commands.name()), TEST_TIMEOUT).unwrap();
    let partition = &metadata.topics()[0].partitions()[0];
    assert_eq!(partition.replicas().len(), 3);
    let leads = |node: &&mut Server| i32::from(node.port()) == partition.leader();
    let victim = cluster.nodes.iter_mut().find(leads).unwrap();

    // A failover outlasts the lease, and with that the timestamp limit of events. The inbox has none.
    let publish = |number: u32| {
        let message = Message { order_key: Some((number % 20).to_string()), ..event(number) };
        session.publish(&topics.inbox, message)
    };
    let mut pending: Vec<_> = (0..2000).map(publish).collect();
    victim.kill();
    pending.extend((2000..4000).map(publish));
    soon(try_join_all(pending)).await.unwrap();

    fill(&session, &topics.commands, [1]).await;
    let command = next(&mut commands.deliveries).await;
    ack(&commands, &command);
    assert_eq!(commands.acks.commit().await.unwrap(), Offsets::single(1));
    lease.renew().await.unwrap();

    let mut found = stored(&session, &topics.inbox).await;
    found.sort_by_key(|number| number % 20);
    let mut expected = Vec::from_iter(0..4000);
    expected.sort_by_key(|number| number % 20);
    assert_eq!(found, expected);
    assert!(session.failed().now_or_never().is_none());
}
