//! Commands and the inbox: order, acknowledgements, and what a successor gets.

use futures_util::future::try_join_all;
use futures_util::{FutureExt, StreamExt};
use relay_bridge::broker::Destination::{Commands, Inbox};

use super::rig::*;
use crate::support::{Kind, on_every_broker};

on_every_broker!(
    waiting_and_new_messages_arrive_once_and_in_order,
    a_successor_resumes_from_the_oldest_unacknowledged,
    committed_messages_never_come_again,
    a_whole_window_may_stay_unacknowledged,
    a_cancelled_poll_loses_nothing,
);

async fn waiting_and_new_messages_arrive_once_and_in_order(kind: Kind) {
    let rig = Rig::new(kind).await;
    let sender = rig.session().await;
    fill(&sender, Commands, 0..5).await;
    fill(&sender, Inbox, 100..105).await;

    let (session, _lease) = rig.leader().await;
    let mut commands = session.consume(Commands, 100).await.unwrap();
    let mut inbox = session.consume(Inbox, 100).await.unwrap();
    assert_eq!(delivered(&mut commands, 5).await, [0, 1, 2, 3, 4]);
    assert_eq!(delivered(&mut inbox, 5).await, [100, 101, 102, 103, 104]);
    assert!(waits(commands.deliveries.next()).await);

    fill(&sender, Commands, 5..7).await;
    assert_eq!(delivered(&mut commands, 2).await, [5, 6]);
}

async fn a_successor_resumes_from_the_oldest_unacknowledged(kind: Kind) {
    let rig = Rig::new(kind).await;
    let leader = rig.leader().await;
    fill(&leader.0, Commands, 0..6).await;
    let mut commands = leader.0.consume(Commands, 100).await.unwrap();
    let first = take(&mut commands.deliveries, 6).await;
    for finished in [4, 1, 0] {
        ack(&commands, &first[finished]);
    }
    let floor = commands.acks.commit().await.unwrap();
    match first[2].stored.position {
        Some(oldest) => {
            let finished = first[1].stored.position.unwrap();
            let allowed = finished.offset + 1..=oldest.offset;
            assert!(
                allowed.contains(&floor.offset(oldest.partition)),
                "{floor:?}"
            );
        }
        None => assert!(leader.0.log().is_none() && floor.0.is_empty()),
    }
    step_down(leader).await;

    let (session, _lease) = rig.leader().await;
    fill(&session, Commands, [6]).await;
    let mut commands = session.consume(Commands, 100).await.unwrap();
    for expected in [2, 3, 5] {
        let mut again = next(&mut commands.deliveries).await;
        // A broker may deliver again what was finished above the floor.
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

async fn committed_messages_never_come_again(kind: Kind) {
    let rig = Rig::new(kind).await;
    let mut positions = Vec::new();
    for round in 0..3 {
        let leader = rig.leader().await;
        fill(&leader.0, Inbox, [round]).await;
        let mut inbox = leader.0.consume(Inbox, 1).await.unwrap();
        let delivery = next(&mut inbox.deliveries).await;
        assert_eq!(number(&delivery.stored), round);
        ack(&inbox, &delivery);
        let floor = inbox.acks.commit().await.unwrap();
        if let Some(position) = delivery.stored.position {
            assert!(floor.offset(position.partition) > position.offset);
            assert!(!positions.contains(&position), "a position was reused");
            positions.push(position);
        }
        step_down(leader).await;
    }
}

async fn a_whole_window_may_stay_unacknowledged(kind: Kind) {
    const WINDOW: u32 = 2500;
    let rig = Rig::new(kind).await;
    let (session, _lease) = rig.leader().await;
    for start in (0..2 * WINDOW).step_by(250) {
        let batch = (start..start + 250).map(|n| session.publish(Commands, message(n)));
        soon(try_join_all(batch)).await.unwrap();
    }
    let mut commands = session.consume(Commands, WINDOW as usize).await.unwrap();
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

async fn a_cancelled_poll_loses_nothing(kind: Kind) {
    let rig = Rig::new(kind).await;
    let (session, _lease) = rig.leader().await;
    let mut commands = session.consume(Commands, 100).await.unwrap();
    for expected in 0..20 {
        fill(&session, Commands, [expected]).await;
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
