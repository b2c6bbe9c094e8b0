//! When a broker removes waiting messages, the Kafka and NATS adapters report how many, once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use relay_bridge::internals::broker::{Lease, Subscription};
use relay_bridge::internals::model::{Destination, DestinationKind};

use super::testbed::*;
use crate::support::{Kind, TEST_TIMEOUT, eventually};

/// Removes the oldest messages, up to the one that was published as the `count`th.
pub async fn remove_first(kind: Kind, url: &str, name: &str, count: u64) {
    if kind == Kind::Nats {
        let jetstream = async_nats::jetstream::new(async_nats::connect(url).await.unwrap());
        let stream = jetstream.stream_by_subject(name).await.unwrap();
        let stream = jetstream.get_stream(stream).await.unwrap();
        stream.purge().sequence(count + 1).await.unwrap();
        return;
    }
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", url.trim_start_matches("kafka://"));
    let admin: AdminClient<_> = config.create().unwrap();
    let (mut until, offset) = (TopicPartitionList::new(), Offset::Offset(count as i64));
    until.add_partition_offset(name, 0, offset).unwrap();
    let deleted = admin.delete_records(&until, &AdminOptions::new()).await;
    deleted.unwrap().elements()[0].error().unwrap();
}

/// Takes over, and adds to `removed` what the session reports of `destination`.
pub async fn consume_counting(
    bed: &ContractTestbed,
    destination: &Destination,
    removed: &Arc<AtomicU64>,
) -> ((Session, Box<dyn Lease>), Subscription) {
    let (leader, removed) = (bed.leader().await, removed.clone());
    let removals = leader.0.removals().unwrap();
    let expected = destination.clone();
    removals.listen(move |from, count| {
        assert_eq!(*from, expected);
        removed.fetch_add(count, Ordering::Relaxed);
    });
    let subscription = leader.0.consume(destination, 10).await.unwrap();
    (leader, subscription)
}

/// Finishes the next deliveries, which must be those of `expected`.
pub async fn finish(subscription: &mut Subscription, expected: &[u32]) {
    for number_expected in expected {
        let delivery = next(&mut subscription.deliveries).await;
        assert_eq!(number(&delivery.stored), *number_expected);
        ack(subscription, &delivery);
    }
    subscription.acks.commit().await.unwrap();
}

async fn only_unfinished_messages_count_as_removed(kind: Kind, of: DestinationKind) {
    let (bed, removed) = (ContractTestbed::new(kind).await, Arc::default());
    let destination = &bed.destination(of);
    let (server, name) = (&bed.config.servers[0], destination.name());
    let count = || AtomicU64::load(&removed, Ordering::Relaxed);

    let (leader, mut waiting) = consume_counting(&bed, destination, &removed).await;
    fill(&leader.0, destination, 0..3).await;
    finish(&mut waiting, &[0, 1, 2]).await;
    step_down(leader).await;
    remove_first(kind, server, name, 3).await;

    // Number 4 is delivered and not finished, and 5 is never delivered.
    let (leader, mut waiting) = consume_counting(&bed, destination, &removed).await;
    fill(&leader.0, destination, 3..5).await;
    finish(&mut waiting, &[3]).await;
    assert_eq!((delivered(&mut waiting, 1).await, count()), (vec![4], 0));
    waiting.acks.commit().await.unwrap();
    step_down(leader).await;
    fill(&bed.session().await, destination, 5..7).await;
    remove_first(kind, server, name, 6).await;

    let (leader, mut waiting) = consume_counting(&bed, destination, &removed).await;
    finish(&mut waiting, &[6]).await;
    assert_eq!(count(), 2);
    step_down(leader).await;
    fill(&bed.session().await, destination, 7..10).await;
    remove_first(kind, server, name, 10).await;

    // No later message shows that these are gone.
    let (_leader, mut waiting) = consume_counting(&bed, destination, &removed).await;
    tokio::select! {
        delivery = next(&mut waiting.deliveries) => panic!("{:?}", delivery.stored),
        () = eventually("the report", TEST_TIMEOUT, async || count() > 2) => assert_eq!(count(), 5),
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn kafka_reports_deleted_records() {
    let of = |destination| only_unfinished_messages_count_as_removed(Kind::Kafka, destination);
    tokio::join!(of(DestinationKind::Commands), of(DestinationKind::Inbox));
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn nats_reports_purged_messages() {
    let of = |destination| only_unfinished_messages_count_as_removed(Kind::Nats, destination);
    tokio::join!(of(DestinationKind::Commands), of(DestinationKind::Inbox));
}
