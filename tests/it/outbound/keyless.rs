//! RabbitMQ commands with neither a key nor a `message_id`, which only the journal tells apart.

use std::time::Duration;

use relay_bridge::sim::{Conversation, Effect, Fault, Route};

use super::testbed::{OutboundTestbed, UNANSWERED, text, texts, wait_hits, wait_text};
use crate::rabbitmq::client::{connect, marker_queue, ready};
use crate::support::{Kind, TEST_TIMEOUT, eventually};

/// A last command in each conversation shows that nothing more is coming.
async fn assert_each_got(bed: &mut OutboundTestbed, people: &[Conversation], words: &[&str]) {
    let last: Vec<_> = people.iter().map(|person| text(person, "end")).collect();
    bed.commands.publish(&last).await;
    for person in people {
        wait_text(person, "end").await;
        assert_eq!(texts(person), [words, &["end"]].concat());
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn a_standby_repeats_none_of_what_a_killed_leader_had_in_flight() {
    let mut bed = OutboundTestbed::start(Kind::RabbitMq).await;
    let (people, standby) = (bed.people(250), bed.setup.start());
    standby.wait_role("standby").await;
    let same: Vec<_> = people.iter().map(|person| text(person, "same")).collect();
    bed.commands.publish(&same).await;
    bed.results(250).await;

    let in_flight = bed.sim.inject(Fault::new(Route::Send, UNANSWERED));
    bed.commands.publish(same.iter().chain(&same)).await;
    bed.wait_sent(500).await;
    bed.bridge.kill();
    in_flight.clear();
    bed.commands.publish(&same).await;
    assert_each_got(&mut bed, &people, &["same"; 4]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn equal_commands_keep_their_number_through_kills_at_any_moment() {
    let mut bed = OutboundTestbed::start(Kind::RabbitMq).await;
    let people = bed.people(2);
    let slow = Effect::Delay(Duration::from_millis(2));
    bed.sim.inject(Fault::new(Route::Send, slow));
    assert!(bed.bridge.terminate().await.success());
    let same = (0..600).map(|number| text(&people[number % 2], "same"));
    bed.commands.publish(&same.collect::<Vec<_>>()).await;
    for sent in [150, 350] {
        bed.bridge.restart();
        bed.wait_sent(sent).await;
        bed.bridge.kill();
    }
    bed.bridge.restart();
    assert_each_got(&mut bed, &people, &["same"; 300]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn a_command_delivered_into_a_dead_link_is_not_taken_for_an_equal_one() {
    let (mut bed, link) = OutboundTestbed::behind_a_proxy().await;
    let people = bed.people(1);
    let same = text(&people[0], "same");
    let in_flight = bed.fail_sends_to(&people[0], UNANSWERED);
    bed.commands.publish([&same]).await;
    wait_hits(&in_flight, 1).await;

    link.black_hole();
    bed.commands.publish([&same]).await;
    bed.bridge.kill();
    link.cut();
    link.heal();
    in_flight.clear();
    bed.bridge.restart();
    assert_each_got(&mut bed, &people, &["same"; 2]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn a_purged_commands_entry_is_not_taken_for_a_later_equal_one() {
    let mut bed = OutboundTestbed::start(Kind::RabbitMq).await;
    let people = bed.people(1);
    let same = text(&people[0], "same");
    let in_flight = bed.fail_sends_to(&people[0], UNANSWERED);
    bed.commands.publish([&same]).await;
    wait_text(&people[0], "same").await;
    bed.bridge.kill();
    in_flight.clear();
    let client = connect(&bed.broker.url).await;
    let queue = format!("{}.outbound", bed.broker.prefix);
    eventually("the command to be purged", TEST_TIMEOUT, async || {
        let purged = client.queue_purge(queue.as_str().into(), Default::default());
        purged.await.unwrap() == 1
    })
    .await;

    let failing = bed.fail_sends_to(&people[0], Effect::status(503));
    bed.bridge.restart();
    bed.commands.publish([&same]).await;
    wait_hits(&failing, 1).await;
    assert!(bed.bridge.terminate().await.success());
    failing.clear();
    bed.bridge.restart();
    assert_each_got(&mut bed, &people, &["same"; 2]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn a_command_is_not_taken_for_an_equal_one_that_was_just_acknowledged() {
    let (mut bed, link) = OutboundTestbed::behind_a_proxy().await;
    let people = bed.people(1);
    let markers = marker_queue(&bed.broker.prefix);
    bed.commands.publish([&text(&people[0], "first")]).await;
    // A purge closes its channel while the queue is missing.
    eventually("the first marker to be purged", TEST_TIMEOUT, async || {
        let client = connect(&bed.broker.url).await;
        client.queue_purge(markers.as_str().into(), Default::default()).await.ok() == Some(1)
    })
    .await;

    // The leader is lost before it hears that its ack has arrived, and so before it records that.
    link.delay_replies(Duration::from_millis(700));
    let (same, client) = (text(&people[0], "same"), connect(&bed.broker.url).await);
    bed.commands.publish([&same]).await;
    eventually("the ack", TEST_TIMEOUT, async || ready(&client, &markers).await == 1).await;
    link.black_hole();
    bed.commands.publish([&same]).await;
    bed.bridge.kill();
    link.cut();
    link.heal();
    bed.bridge.restart();
    assert_each_got(&mut bed, &people, &["first", "same", "same"]).await;
}
