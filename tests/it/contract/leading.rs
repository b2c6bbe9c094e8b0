//! Leader election, and the state that the leader saves.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::select_all;
use relay_bridge::internals::broker::Lease;

use super::on_every_adapter;
use super::testbed::*;

on_every_adapter!(
    one_holds_the_lease_and_hands_it_over_without_a_wait,
    a_standby_takes_over_from_a_session_that_ended,
    state_outlasts_its_writer,
    prefixes_share_nothing,
);

/// Renews as a leader does, and never returns.
async fn keep(lease: &mut dyn Lease) {
    loop {
        lease.renew().await.unwrap();
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

async fn one_holds_the_lease_and_hands_it_over_without_a_wait(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let mut rivals = Vec::new();
    for holder in ["a", "b", "c"] {
        let session = bed.session().await;
        rivals.push(Box::pin(async move {
            let mut lease = session.lease(holder).await.unwrap();
            let wait = lease.acquire().await.unwrap();
            (wait, (session, lease))
        }));
    }
    while !rivals.is_empty() {
        let ((wait, mut leader), _, standbys) = soon(select_all(rivals)).await;
        assert_eq!(wait, Duration::ZERO);
        rivals = standbys;
        if !rivals.is_empty() {
            tokio::select! {
                withheld = waits(select_all(&mut rivals)) => assert!(withheld, "two leaders"),
                () = keep(&mut *leader.1) => {}
            }
        }
        step_down(leader).await;
    }
}

async fn a_standby_takes_over_from_a_session_that_ended(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let (session, mut lease) = bed.leader().await;
    session.close().await;
    let (_successor, mut taken) = bed.leader().await;
    assert!(soon(lease.renew()).await.is_err());
    taken.renew().await.unwrap();
}

async fn state_outlasts_its_writer(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let mut expected = HashMap::new();
    let longest_key = "k".repeat(100);
    let rounds = [
        [("origin", vec![1]), ("agent.a-1", (0..=255).collect())],
        [("origin", vec![2]), (&longest_key, vec![7; 256 << 10])],
        [(".odd..key.", vec![3]), ("lease", Vec::new())],
    ];
    for values in rounds {
        let leader = bed.leader().await;
        assert!(soon(leader.0.load_state()).await.unwrap().values == expected);
        for (key, value) in values {
            for value in [Bytes::from("replaced"), value.into()] {
                leader.0.save_state(key, value.clone()).await.unwrap();
                expected.insert(key.to_owned(), value);
            }
        }
        assert!(soon(leader.0.load_state()).await.unwrap().values == expected);
        step_down(leader).await;
    }
}

async fn prefixes_share_nothing(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let mut neighbour = ContractTestbed::new(adapter).await;
    neighbour.config.path.clone_from(&bed.config.path);
    neighbour.memory.clone_from(&bed.memory);
    let (names, their_names) = (&bed.config.destinations, &neighbour.config.destinations);

    let (theirs, _their_lease) = neighbour.leader().await;
    theirs.load_state().await.unwrap();
    theirs.save_state("origin", "theirs".into()).await.unwrap();
    fill(&theirs, &their_names.commands, [1]).await;
    fill(&theirs, &their_names.dead_letters, [2]).await;

    let (ours, _lease) = bed.leader().await;
    fill(&ours, &names.commands, [3]).await;
    let mut commands = ours.consume(&names.commands, 10).await.unwrap();
    assert_eq!(delivered(&mut commands, 1).await, [3]);
    assert_eq!(ours.count_dead_letters(&names.dead_letters).await.unwrap(), 0);
    assert!(ours.load_state().await.unwrap().values.is_empty());
}
