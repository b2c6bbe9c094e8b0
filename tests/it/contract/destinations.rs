//! Two destinations of one kind, under names that the caller chooses, are kept apart.

use futures_util::{StreamExt, TryStreamExt};
use relay_bridge::internals::broker::{Detail, Offsets, SeekPosition};
use relay_bridge::internals::model::{Destination, DestinationKind, Message};

use super::on_every_adapter;
use super::testbed::*;

on_every_adapter!(
    two_event_destinations_are_watched_and_read_apart,
    two_command_destinations_are_consumed_and_committed_apart,
);

/// Adds two destinations of `kind` to those that the rig prepares. One name starts with the other.
fn add_two(bed: &mut ContractTestbed, kind: DestinationKind) -> [Destination; 2] {
    let named = |name| Destination::new(kind, format!("{}.{name}", bed.config.prefix));
    let added = ["orders", "orders-eu"].map(named);
    bed.extra_destinations.extend(added.clone());
    added
}

async fn two_event_destinations_are_watched_and_read_apart(adapter: Adapter) {
    let mut bed = ContractTestbed::new(adapter).await;
    let [first, second] = &add_two(&mut bed, DestinationKind::Events);
    let session = bed.session().await;
    let mut first_watch = session.watch(first).await.unwrap();
    let mut second_watch = session.watch(second).await.unwrap();

    fill(&session, first, 0..2).await;
    fill(&session, second, 10..12).await;
    // An id that one destination has seen is no duplicate in the other.
    let same_id = Message { body: "12".into(), ..event(0) };
    soon(session.publish(second, same_id)).await.unwrap();
    fill(&session, first, [2]).await;
    assert_eq!(numbers(&take(&mut first_watch, 3).await), [0, 1, 2]);
    assert_eq!(numbers(&take(&mut second_watch, 3).await), [10, 11, 12]);

    let Some(log) = session.log() else { return };
    let unused = &bed.config.destinations.events;
    let expected: [(_, &[u32]); 3] = [(first, &[0, 1, 2]), (second, &[10, 11, 12]), (unused, &[])];
    for (destination, expected) in expected {
        let end = log.offsets(destination, SeekPosition::End).await.unwrap();
        let start = Offsets::default();
        let read = log.read(destination, &start, &end, Detail::Whole).await;
        let found: Vec<_> = soon(read.unwrap().try_collect()).await.unwrap();
        assert_eq!(numbers(&found), expected, "{destination}");
    }
}

async fn two_command_destinations_are_consumed_and_committed_apart(adapter: Adapter) {
    let mut bed = ContractTestbed::new(adapter).await;
    let [first, second] = &add_two(&mut bed, DestinationKind::Commands);
    let leader = bed.leader().await;
    fill(&leader.0, first, 0..3).await;
    fill(&leader.0, second, 10..13).await;

    let mut subscriptions = Vec::new();
    for (destination, expected, finished) in [(first, [0, 1, 2], 2), (second, [10, 11, 12], 1)] {
        let mut commands = leader.0.consume(destination, 100).await.unwrap();
        let deliveries = take(&mut commands.deliveries, 3).await;
        let found = numbers(deliveries.iter().map(|delivery| &delivery.stored));
        assert_eq!(found, expected);
        for delivery in &deliveries[..finished] {
            ack(&commands, delivery);
        }
        subscriptions.push(commands);
    }
    for commands in &mut subscriptions {
        commands.acks.commit().await.unwrap();
        assert!(waits(commands.deliveries.next()).await);
    }
    step_down(leader).await;
    drop(subscriptions);

    let (session, _lease) = bed.leader().await;
    let mut first = session.consume(first, 100).await.unwrap();
    let mut second = session.consume(second, 100).await.unwrap();
    assert_eq!(delivered(&mut first, 1).await, [2]);
    assert_eq!(delivered(&mut second, 2).await, [11, 12]);
}
