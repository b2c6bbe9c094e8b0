//! Commands and the inbox: order, acknowledgements, and what a successor gets.

use futures_util::future::try_join_all;
use futures_util::{FutureExt, StreamExt};

use super::on_every_adapter;
use super::testbed::*;

on_every_adapter!(
    waiting_and_new_messages_arrive_once_and_in_order,
    a_successor_resumes_from_the_oldest_unacknowledged,
    committed_messages_never_come_again,
    a_whole_window_may_stay_unacknowledged,
    a_cancelled_poll_loses_nothing,
    a_marker_goes_with_its_acknowledgements,
);

async fn a_marker_goes_with_its_acknowledgements(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    fill(&bed.session().await, &names.commands, 0..3).await;
    for (oldest, left_before) in [(0, None), (1, Some(100)), (2, Some(101))] {
        let leader = bed.leader().await;
        let mut commands = leader.0.consume(&names.commands, 100).await.unwrap();
        let delivery = next(&mut commands.deliveries).await;
        assert_eq!(number(&delivery.stored), oldest);
        let found = soon(commands.acks.last_marker()).await.unwrap();
        assert_eq!(found, left_before.filter(|_| !adapter.has_log()));
        let marker = 100 + u64::from(oldest);
        soon(commands.acks.ack_with_marker(&[delivery.tag], marker)).await.unwrap();
        commands.acks.commit().await.unwrap();
        step_down(leader).await;
    }
}

async fn waiting_and_new_messages_arrive_once_and_in_order(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    let sender = bed.session().await;
    fill(&sender, &names.commands, 0..5).await;
    fill(&sender, &names.inbox, 100..105).await;

    let (session, _lease) = bed.leader().await;
    let mut commands = session.consume(&names.commands, 100).await.unwrap();
    let mut inbox = session.consume(&names.inbox, 100).await.unwrap();
    assert_eq!(delivered(&mut commands, 5).await, [0, 1, 2, 3, 4]);
    assert_eq!(delivered(&mut inbox, 5).await, [100, 101, 102, 103, 104]);
    assert!(waits(commands.deliveries.next()).await);

    fill(&sender, &names.commands, 5..7).await;
    assert_eq!(delivered(&mut commands, 2).await, [5, 6]);
}

async fn a_successor_resumes_from_the_oldest_unacknowledged(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    let leader = bed.leader().await;
    fill(&leader.0, &names.commands, 0..6).await;
    let mut commands = leader.0.consume(&names.commands, 100).await.unwrap();
    let first = take(&mut commands.deliveries, 6).await;
    for finished in [4, 1, 0] {
        ack(&commands, &first[finished]);
    }
    let committed = commands.acks.commit().await.unwrap();
    match first[2].stored.position {
        Some(oldest) => {
            let finished = first[1].stored.position.unwrap();
            let allowed = finished.offset + 1..=oldest.offset;
            assert!(allowed.contains(&committed.offset(oldest.partition)), "{committed:?}");
        }
        None => assert!(leader.0.log().is_none() && committed.0.is_empty()),
    }
    step_down(leader).await;

    let (session, _lease) = bed.leader().await;
    fill(&session, &names.commands, [6]).await;
    let mut commands = session.consume(&names.commands, 100).await.unwrap();
    for expected in [2, 3, 5] {
        let mut again = next(&mut commands.deliveries).await;
        // A broker may deliver again what was finished above the committed offset.
        if expected == 5 && number(&again.stored) == 4 {
            again = next(&mut commands.deliveries).await;
        }
        assert_eq!(number(&again.stored), expected);
        let before = &first[expected as usize].stored;
        assert_eq!(again.stored.position, before.position);
        match before.position {
            Some(_) => assert_eq!(again.stored.time.unwrap(), before.time.unwrap()),
            None => assert!(again.redelivered),
        }
    }
    assert_eq!(delivered(&mut commands, 1).await, [6]);
}

async fn committed_messages_never_come_again(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    let mut positions = Vec::new();
    for round in 0..3 {
        let leader = bed.leader().await;
        fill(&leader.0, &names.inbox, [round]).await;
        let mut inbox = leader.0.consume(&names.inbox, 1).await.unwrap();
        let delivery = next(&mut inbox.deliveries).await;
        assert_eq!(number(&delivery.stored), round);
        ack(&inbox, &delivery);
        let committed = inbox.acks.commit().await.unwrap();
        if let Some(position) = delivery.stored.position {
            assert!(committed.offset(position.partition) > position.offset);
            assert!(!positions.contains(&position), "a position was reused");
            positions.push(position);
        }
        step_down(leader).await;
    }
}

async fn a_whole_window_may_stay_unacknowledged(adapter: Adapter) {
    const WINDOW: u32 = 2500;
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    let (session, _lease) = bed.leader().await;
    for start in (0..2 * WINDOW).step_by(250) {
        let batch = (start..start + 250).map(|n| session.publish(&names.commands, message(n)));
        soon(try_join_all(batch)).await.unwrap();
    }
    let mut commands = session.consume(&names.commands, WINDOW as usize).await.unwrap();
    let mut held = take(&mut commands.deliveries, WINDOW as usize).await;

    // One slow conversation keeps the oldest, and the rest go on.
    for delivery in &held[1..] {
        ack(&commands, delivery);
    }
    commands.acks.commit().await.unwrap();
    held.extend(take(&mut commands.deliveries, WINDOW as usize - 1).await);
    let mut seen = numbers(held.iter().map(|delivery| &delivery.stored));
    seen.sort_unstable();
    seen.dedup();
    assert_eq!(seen.len(), held.len());
}

async fn a_cancelled_poll_loses_nothing(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    let (session, _lease) = bed.leader().await;
    let mut commands = session.consume(&names.commands, 100).await.unwrap();
    for expected in 0..20 {
        fill(&session, &names.commands, [expected]).await;
        let impatiently = async {
            loop {
                match commands.deliveries.next().now_or_never() {
                    Some(delivery) => break delivery.unwrap().unwrap(),
                    None => tokio::time::sleep(std::time::Duration::from_millis(1)).await,
                }
            }
        };
        assert_eq!(number(&soon(impatiently).await.stored), expected);
    }
}
