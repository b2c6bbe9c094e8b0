//! Storing, fetching, listing and removing blobs.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::future::{join_all, try_join_all};
use relay_bridge::internals::broker::{BlobAddress, BlobStore, BrokerError};
use relay_bridge::internals::model::Destination;

use super::on_every_adapter;
use super::testbed::*;

on_every_adapter!(
    blobs_are_fetched_in_any_order_and_more_than_once,
    any_bytes_fit_up_to_the_limit,
    a_blob_that_is_not_there_is_none_and_removing_it_harms_no_other,
    a_successor_takes_over_after_a_clean_close,
    a_successor_takes_over_after_a_dropped_session,
    a_closed_session_fails_every_call,
);

pub type Store = Arc<dyn BlobStore>;
pub type Blob = (BlobAddress, Bytes);

pub async fn open_store(session: &Session, backlog: &Destination) -> Store {
    soon(session.open_blobs(backlog)).await.unwrap()
}

/// Stores `size` random bytes under a new id.
pub async fn put(store: &Store, size: usize) -> Blob {
    let mut body = vec![0; size];
    fastrand::fill(&mut body);
    let (id, body) = (uuid::Uuid::new_v4().to_string(), Bytes::from(body));
    let (offset, _) = soon(store.put(&id, body.clone())).await.unwrap();
    (BlobAddress { id, offset }, body)
}

async fn put_many(store: &Store, count: usize, size: usize) -> Vec<Blob> {
    join_all((0..count).map(|_| put(store, size))).await
}

pub async fn assert_holds(store: &Store, (address, body): &Blob) {
    let found = soon(store.get(address)).await.unwrap();
    assert!(found.as_ref() == Some(body), "{address:?}: {:?} bytes", found.map(|it| it.len()));
}

async fn listed(store: &Store) -> HashSet<BlobAddress> {
    soon(store.list().try_collect()).await.unwrap()
}

fn addresses(blobs: &[Blob]) -> HashSet<BlobAddress> {
    blobs.iter().map(|(address, _)| address.clone()).collect()
}

/// Needs every permission that a leader needs in the backlog.
pub async fn use_backlog(session: &Session, backlog: &Destination) {
    let store = open_store(session, backlog).await;
    let blob = put(&store, 10).await;
    assert_holds(&store, &blob).await;
    listed(&store).await;
    soon(store.remove(&blob.0)).await.unwrap();
    assert!(!listed(&store).await.contains(&blob.0));
}

async fn blobs_are_fetched_in_any_order_and_more_than_once(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let (session, _lease) = bed.leader().await;
    let store = open_store(&session, &bed.config.destinations.backlog).await;
    let mut blobs = put_many(&store, 60, 50_000).await;
    for blob in blobs.iter().chain(blobs.iter().rev()).chain([&blobs[0], &blobs[0]]) {
        assert_holds(&store, blob).await;
    }
    // Each of these lies past the end of what has been read.
    for _ in 0..3 {
        let newest = put(&store, 100).await;
        assert_holds(&store, &newest).await;
    }
    fastrand::shuffle(&mut blobs);
    join_all(blobs.iter().map(|blob| assert_holds(&store, blob))).await;
}

async fn any_bytes_fit_up_to_the_limit(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let backlog = &bed.config.destinations.backlog;
    let leader = bed.leader().await;
    let (store, limit) =
        (open_store(&leader.0, backlog).await, leader.0.size_limit(backlog).unwrap());
    let too_large = soon(store.put("too-large", vec![0; limit + 1].into())).await;
    assert!(matches!(too_large, Err(BrokerError::Refused(_))), "{too_large:?}");
    let blobs = join_all([0, 1, 4096, limit - 1024].map(|size| put(&store, size))).await;
    store.close().await;
    step_down(leader).await;

    let (session, _lease) = bed.leader().await;
    let store = open_store(&session, backlog).await;
    for blob in &blobs {
        assert_holds(&store, blob).await;
    }
    assert_eq!(listed(&store).await, addresses(&blobs));
}

async fn a_blob_that_is_not_there_is_none_and_removing_it_harms_no_other(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let (session, _lease) = bed.leader().await;
    let store = open_store(&session, &bed.config.destinations.backlog).await;
    let unknown = |offset| BlobAddress { id: "unknown".into(), offset };
    assert_eq!(soon(store.get(&unknown(1))).await.unwrap(), None);
    assert_eq!(listed(&store).await, HashSet::new());

    let (kept, (removed, _)) = (put(&store, 10).await, put(&store, 10).await);
    // As after a destination has been recreated, another blob may have the offset.
    for address in [0, kept.0.offset, removed.offset + 1, 1_000_000].map(unknown) {
        assert_eq!(soon(store.get(&address)).await.unwrap(), None, "{address:?}");
        soon(store.remove(&address)).await.unwrap();
    }
    for _ in 0..2 {
        soon(store.remove(&removed)).await.unwrap();
    }
    assert_holds(&store, &kept).await;
}

async fn a_successor_takes_over_after_a_clean_close(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let leader = bed.leader().await;
    let store = open_store(&leader.0, &bed.config.destinations.backlog).await;
    let mut blobs = put_many(&store, 20, 1000).await;
    assert_holds(&store, &blobs[7]).await;
    for index in [19, 7, 0] {
        soon(store.remove(&blobs.remove(index).0)).await.unwrap();
    }
    store.close().await;
    step_down(leader).await;
    take_over(&bed, &blobs).await;
}

async fn a_successor_takes_over_after_a_dropped_session(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let leader = bed.leader().await;
    let store = open_store(&leader.0, &bed.config.destinations.backlog).await;
    let blobs = put_many(&store, 20, 1000).await;
    assert_holds(&store, &blobs[7]).await;
    drop((store, leader));
    take_over(&bed, &blobs).await;
}

/// A new leader finds exactly `blobs`, and what it removes is gone for the one after it.
async fn take_over(bed: &ContractTestbed, blobs: &[Blob]) {
    let backlog = &bed.config.destinations.backlog;
    let leader = bed.leader().await;
    let store = open_store(&leader.0, backlog).await;
    let (fetched, unfetched) = blobs.split_at(blobs.len() / 2);
    let fetch = async {
        for blob in fetched {
            assert_holds(&store, blob).await;
        }
    };
    assert_eq!(tokio::join!(listed(&store), fetch).0, addresses(blobs));
    let removals = fetched[1..].iter().chain(unfetched).map(|(address, _)| store.remove(address));
    soon(try_join_all(removals)).await.unwrap();
    store.close().await;
    step_down(leader).await;

    let (session, _lease) = bed.leader().await;
    let store = open_store(&session, backlog).await;
    assert_eq!(listed(&store).await, addresses(&blobs[..1]));
    assert_holds(&store, &blobs[0]).await;
    if let Some(memory) = &bed.memory {
        assert_eq!(memory.count_unacknowledged(backlog), 1);
    }
}

async fn a_closed_session_fails_every_call(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let (session, _lease) = bed.leader().await;
    let store = open_store(&session, &bed.config.destinations.backlog).await;
    let (address, body) = put(&store, 10).await;
    session.close().await;
    assert!(soon(store.get(&address)).await.is_err(), "it must not look gone");
    assert!(soon(store.put("late", body)).await.is_err());
    assert!(soon(store.remove(&address)).await.is_err());
    assert!(soon(store.list().try_collect::<Vec<_>>()).await.is_err());
}
