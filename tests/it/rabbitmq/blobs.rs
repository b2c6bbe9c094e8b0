//! The backlog's queue, whose messages the leader holds unacknowledged.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use lapin::options::BasicGetOptions;
use lapin::types::AMQPValue;
use relay_bridge::internals::broker::{BlobAddress, BlobStore, BrokerError};
use relay_bridge::internals::model::Message;

use super::client::*;
use crate::contract::testbed::*;
use crate::support::diagnostics::failed_checks;
use crate::support::{Kind, Options, Server, TEST_TIMEOUT, eventually};

pub fn address(number: u32) -> BlobAddress {
    BlobAddress { id: number.to_string(), offset: 0 }
}

/// The store of a new leader.
pub async fn open_store(bed: &ContractTestbed, session: &Session) -> Arc<dyn BlobStore> {
    session.open_blobs(&bed.config.destinations.backlog).await.unwrap()
}

/// Each blob's body is its id.
pub async fn put(store: &dyn BlobStore, numbers: impl IntoIterator<Item = u32>) {
    for BlobAddress { id, .. } in numbers.into_iter().map(address) {
        soon(store.put(&id, id.clone().into())).await.unwrap();
    }
}

/// Asks for all at once.
pub async fn assert_has(store: &dyn BlobStore, numbers: impl IntoIterator<Item = u32>) {
    let addresses = Vec::from_iter(numbers.into_iter().map(address));
    let found = soon(try_join_all(addresses.iter().map(|each| store.get(each)))).await.unwrap();
    let bodies = addresses.into_iter().map(|each| Some(Bytes::from(each.id)));
    assert_eq!(found, Vec::from_iter(bodies));
}

pub async fn listed(store: &dyn BlobStore) -> Vec<u32> {
    let numbers = store.list().map_ok(|each| each.id.parse::<u32>().unwrap());
    let mut numbers: Vec<_> = soon(numbers.try_collect()).await.unwrap();
    numbers.sort_unstable();
    numbers
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_blob_that_the_last_leader_still_holds_is_waited_for() {
    let (bed, _client) = shared().await;
    let (last, next) = (bed.session().await, bed.session().await);
    let (holder, store) = (open_store(&bed, &last).await, open_store(&bed, &next).await);
    put(&*holder, 0..100).await;
    assert_has(&*holder, 0..100).await;

    let mut all = Box::pin(async { tokio::join!(assert_has(&*store, 0..100), listed(&*store)) });
    assert!(waits(&mut all).await);
    drop(holder);
    assert_eq!(all.await.1, Vec::from_iter(0..100));
    assert_has(&*store, (0..100).rev()).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_blob_that_another_program_holds_is_never_reported_as_gone() {
    let (bed, client) = shared().await;
    let (session, backlog) = (bed.session().await, &bed.config.destinations.backlog);
    fill(&session, backlog, [0, 1]).await;
    let held = client.basic_get(backlog.name().into(), BasicGetOptions::default());
    let held = held.await.unwrap().unwrap();

    let store = open_store(&bed, &session).await;
    let error = soon(store.get(&address(0))).await.unwrap_err();
    assert!(matches!(&error, BrokerError::Unavailable(why) if why.contains("another program")));
    held.ack(Default::default()).await.unwrap();
    assert_eq!(soon(store.get(&address(0))).await.unwrap(), None);
    assert_has(&*store, [1]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn duplicates_and_stray_messages_leave_nothing_behind() {
    let (bed, client) = shared().await;
    let (session, backlog) = (bed.session().await, &bed.config.destinations.backlog);
    fill(&session, backlog, (0..100).chain(0..100)).await;
    for stray in [Message::default(), message("No Blob")] {
        session.publish(backlog, stray).await.unwrap();
    }
    let store = open_store(&bed, &session).await;
    assert_eq!(listed(&*store).await, Vec::from_iter(0..100));
    assert_has(&*store, [7, 7, 99]).await;
    let unwanted = Vec::from_iter((1..100).map(address));
    soon(try_join_all(unwanted.iter().map(|each| store.remove(each)))).await.unwrap();
    soon(store.close()).await;

    eventually("the last blob", TEST_TIMEOUT, async || ready(&client, backlog.name()).await > 0)
        .await;
    assert_eq!(bodies(&client, backlog.name()).await, ["0"]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_queue_that_refuses_basic_get_is_a_setup_error() {
    let (bed, client) = shared().await;
    let single = ("x-single-active-consumer", AMQPValue::Boolean(true));
    let backlog = bed.config.destinations.backlog.name();
    declare(&client, backlog, &[("x-queue-type", text("quorum")), single]).await;
    let problem = setup_problem(bed.try_session().await);
    assert!(problem.cause.contains("cannot be searched"), "{problem}");
    assert_eq!(failed_checks(&bed.config).await, [problem]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_queue_with_the_default_delivery_limit_is_a_setup_error() {
    let (bed, client) = shared().await;
    let backlog = bed.config.destinations.backlog.name();
    declare(&client, backlog, &[("x-queue-type", text("quorum"))]).await;
    let problem = setup_problem(bed.try_session().await);
    assert!(problem.cause.contains("x-delivery-limit"), "{problem}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn blobs_are_held_for_longer_than_the_consumer_timeout() {
    const TIMEOUT_MS: u32 = 12_000;
    let ticks = "[{rabbit, [{channel_tick_interval, 200}]}].";
    let options = Options::default().file("advanced.config", ticks);
    let server = Server::start_with(Kind::RabbitMq, options).await;
    let (bed, client) = (ContractTestbed::on(server.broker()), connect(&server.url()).await);
    let timeout = ("x-consumer-timeout", AMQPValue::LongLongInt(TIMEOUT_MS.into()));
    let backlog = bed.config.destinations.backlog.name();
    let limit = ("x-delivery-limit", AMQPValue::LongLongInt(1_000_000));
    declare(&client, backlog, &[("x-queue-type", text("quorum")), limit, timeout]).await;

    let session = bed.session().await;
    let store = open_store(&bed, &session).await;
    put(&*store, 0..20).await;
    // The store expects a timeout of 30 minutes, so its clock is moved on by half of that.
    for _ in 0..7 {
        assert_eq!(listed(&*store).await.len(), 20);
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(15 * 60)).await;
        tokio::time::resume();
        tokio::time::sleep(Duration::from_millis(u64::from(TIMEOUT_MS) / 6)).await;
    }
    assert_has(&*store, 0..20).await;
}
