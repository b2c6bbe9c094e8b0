//! What depends on unacknowledged messages: the lease, the state, commands and browsing.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use relay_bridge::internals::broker::{LEASE_DURATION, LONGEST_WRITE};
use relay_bridge::internals::model::{Destination, DestinationKind};

use super::client::*;
use crate::contract::testbed::*;

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn the_wait_depends_on_how_the_last_holder_left() {
    let (bed, _client) = shared().await;
    let turns = [
        ("a", Duration::ZERO, false),
        ("a", LONGEST_WRITE, false),
        ("b", LEASE_DURATION + LONGEST_WRITE, true),
        ("c", Duration::ZERO, false),
    ];
    for (holder, wait, releases) in turns {
        let session = bed.session().await;
        let mut lease = session.lease(holder).await.unwrap();
        assert_eq!(soon(lease.acquire()).await.unwrap(), wait, "{holder}");
        if releases {
            lease.release().await.unwrap();
            assert!(lease.renew().await.is_err());
        }
        session.close().await;
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_waiting_standby_gets_the_whole_state_and_disturbs_nothing() {
    let (bed, _client) = shared().await;
    let (leader, lease) = bed.leader().await;
    let (standby, quitter) = (bed.session().await, bed.session().await);
    let mut gives_up = quitter.lease("quitter").await.unwrap();
    assert!(waits(gives_up.acquire()).await);
    let mut next_lease = standby.lease("standby").await.unwrap();

    let keys = (0..2000).map(|n| (format!("key-{n}"), Bytes::from(n.to_string())));
    let mut expected: HashMap<_, _> = keys.collect();
    expected.insert("cursor".into(), "last".into());
    let lead = async {
        for cursor in 0..200 {
            leader.save_state("cursor", cursor.to_string().into()).await.unwrap();
        }
        let saves = expected.iter().map(|(key, value)| leader.save_state(key, value.clone()));
        try_join_all(saves).await.unwrap();
        assert!(standby.load_state().await.unwrap().values.is_empty());
        assert!(standby.save_state("cursor", "stray".into()).await.is_err());
        assert!(leader.load_state().await.unwrap().values == expected);
        drop(lease);
    };
    let (wait, ()) = soon(async { tokio::join!(next_lease.acquire(), lead) }).await;
    assert_eq!(wait.unwrap(), LEASE_DURATION + LONGEST_WRITE);
    assert!(standby.load_state().await.unwrap().values == expected);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn commands_outlast_more_sessions_than_the_default_delivery_limit_in_order() {
    let (bed, _client) = shared().await;
    let names = bed.config.destinations.clone();
    flood(&bed.session().await, &names.commands, (0..50).map(message)).await;
    for round in 0..25 {
        let (session, _lease) = bed.leader().await;
        let mut commands = session.consume(&names.commands, 100).await.unwrap();
        let polled = if round % 2 == 0 { 50 } else { 3 };
        assert_eq!(delivered(&mut commands, polled as usize).await, Vec::from_iter(0..polled));
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_burst_of_acks_is_safe_once_committed() {
    let (bed, _client) = shared().await;
    let names = bed.config.destinations.clone();
    for round in 0..3 {
        let (session, _lease) = bed.leader().await;
        let sent = round * 3000..(round + 1) * 3000;
        flood(&session, &names.commands, sent.clone().map(message)).await;
        let mut commands = session.consume(&names.commands, 10_000).await.unwrap();
        let held = take(&mut commands.deliveries, sent.len()).await;
        assert_eq!(number(&held[0].stored), sent.start);
        held.iter().rev().for_each(|delivery| ack(&commands, delivery));
        commands.acks.commit().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_hundred_thousand_dead_letters_keep_their_order() {
    const COUNT: u32 = 100_000;
    let (bed, _client) = shared().await;
    let names = bed.config.destinations.clone();
    let session = bed.session().await;
    flood(&session, &names.dead_letters, (0..COUNT).map(message)).await;
    for looked_at in [COUNT, 10] {
        let mut browser = session.browse_dead_letters(&names.dead_letters).await.unwrap();
        for expected in 0..looked_at {
            let (_, stored) = browser.next().await.unwrap().unwrap();
            assert_eq!(number(&stored), expected);
        }
    }

    let mut browser = session.browse_dead_letters(&names.dead_letters).await.unwrap();
    let mut tags = Vec::new();
    while let Some((tag, stored)) = browser.next().await.unwrap() {
        assert_eq!(number(&stored) as usize, tags.len());
        tags.push(tag);
    }
    assert_eq!(tags.len(), COUNT as usize);
    browser.remove(&tags[1..]).await.unwrap();
    drop(browser);
    let mut browser = session.browse_dead_letters(&names.dead_letters).await.unwrap();
    let (tag, oldest) = browser.next().await.unwrap().unwrap();
    assert_eq!(number(&oldest), 0);
    assert!(browser.next().await.unwrap().is_none());
    browser.remove(&[tag]).await.unwrap();
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_second_browser_waits_for_the_first() {
    let (bed, _client) = shared().await;
    let names = bed.config.destinations.clone();
    let (one, other) = (bed.session().await, bed.session().await);
    fill(&one, &names.dead_letters, 0..3).await;
    let first = one.browse_dead_letters(&names.dead_letters).await.unwrap();
    let mut second = other.browse_dead_letters(&names.dead_letters);
    assert!(waits(&mut second).await);
    drop(first);
    let mut second = second.await.unwrap();
    for expected in 0..3 {
        assert_eq!(number(&second.next().await.unwrap().unwrap().1), expected);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn each_dead_letter_queue_has_its_own_lock() {
    let (mut bed, client) = shared().await;
    let other = format!("{}.other", bed.config.prefix);
    let other = Destination::new(DestinationKind::DeadLetters, other);
    bed.extra_destinations.push(other.clone());
    let session = bed.session().await;

    // Every release takes this lock for the default queue.
    let lock = format!("{}.temporary.browsing", bed.config.state_name);
    let exclusive = lapin::options::QueueDeclareOptions::exclusive();
    let locked = client.queue_declare(lock.into(), exclusive, Default::default());
    locked.await.unwrap();
    assert!(waits(session.browse_dead_letters(&bed.config.destinations.dead_letters)).await);
    session.browse_dead_letters(&other).await.unwrap();
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn acks_made_together_count_all_or_not_at_all() {
    /// An ack's frame has 21 bytes, so the link breaks within the third.
    const TWO_ACKS: usize = 50;

    let (bed, behind_the_link, link) = behind_a_link().await;
    let queue = &bed.config.destinations.commands;

    let first = behind_the_link.session().await;
    fill(&first, queue, 0..6).await;
    let mut commands = first.consume(queue, 100).await.unwrap();
    let deliveries = take(&mut commands.deliveries, 6).await;
    link.truncate_requests(TWO_ACKS);
    for finished in [1, 3, 5] {
        ack(&commands, &deliveries[finished]);
    }
    assert!(waits(commands.acks.commit()).await);
    link.cut();

    let second = bed.session().await;
    let mut commands = second.consume(queue, 100).await.unwrap();
    assert_eq!(delivered(&mut commands, 4).await, [0, 1, 2, 3]);
}
