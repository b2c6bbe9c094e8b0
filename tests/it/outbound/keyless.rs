//! RabbitMQ commands with neither a key nor a `message_id`, which only the journal tells apart.

use std::time::Duration;

use relay_bridge::sim::{Conversation, Effect, Fault, Route};

use super::rig::{Rig, UNANSWERED, text, texts, wait_hits, wait_text};
use crate::rabbitmq::client::connect;
use crate::support::{Kind, PATIENCE, eventually};

/// A last command in each conversation shows that nothing more is coming.
async fn assert_each_got(rig: &mut Rig, people: &[Conversation], words: &[&str]) {
    let last: Vec<_> = people.iter().map(|person| text(person, "end")).collect();
    rig.commands.publish(&last).await;
    for person in people {
        wait_text(person, "end").await;
        assert_eq!(texts(person), [words, &["end"]].concat());
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn a_standby_repeats_none_of_what_a_killed_leader_had_in_flight() {
    let mut rig = Rig::start(Kind::RabbitMq).await;
    let (people, standby) = (rig.people(250), rig.setup.start());
    standby.wait_role("standby").await;
    let same: Vec<_> = people.iter().map(|person| text(person, "same")).collect();
    rig.commands.publish(&same).await;
    rig.results(250).await;

    let in_flight = rig.sim.inject(Fault::new(Route::Send, UNANSWERED));
    rig.commands.publish(same.iter().chain(&same)).await;
    rig.wait_sent(500).await;
    rig.bridge.kill();
    in_flight.clear();
    rig.commands.publish(&same).await;
    assert_each_got(&mut rig, &people, &["same"; 4]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn equal_commands_keep_their_number_through_kills_at_any_moment() {
    let mut rig = Rig::start(Kind::RabbitMq).await;
    let people = rig.people(2);
    let slow = Effect::Delay(Duration::from_millis(2));
    rig.sim.inject(Fault::new(Route::Send, slow));
    assert!(rig.bridge.terminate().await.success());
    let same = (0..600).map(|number| text(&people[number % 2], "same"));
    rig.commands.publish(&same.collect::<Vec<_>>()).await;
    for sent in [150, 350] {
        rig.bridge.restart();
        rig.wait_sent(sent).await;
        rig.bridge.kill();
    }
    rig.bridge.restart();
    assert_each_got(&mut rig, &people, &["same"; 300]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn a_command_delivered_into_a_dead_link_is_not_taken_for_an_equal_one() {
    let (mut rig, link) = Rig::behind_a_proxy().await;
    let people = rig.people(1);
    let same = text(&people[0], "same");
    let in_flight = rig.fail_sends_to(&people[0], UNANSWERED);
    rig.commands.publish([&same]).await;
    wait_hits(&in_flight, 1).await;

    link.black_hole();
    rig.commands.publish([&same]).await;
    rig.bridge.kill();
    link.cut();
    link.heal();
    in_flight.clear();
    rig.bridge.restart();
    assert_each_got(&mut rig, &people, &["same"; 2]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn a_purged_commands_entry_is_not_taken_for_a_later_equal_one() {
    let mut rig = Rig::start(Kind::RabbitMq).await;
    let people = rig.people(1);
    let same = text(&people[0], "same");
    let in_flight = rig.fail_sends_to(&people[0], UNANSWERED);
    rig.commands.publish([&same]).await;
    wait_text(&people[0], "same").await;
    rig.bridge.kill();
    in_flight.clear();
    let client = connect(&rig.broker.url).await;
    let queue = format!("{}.outbound", rig.broker.prefix);
    eventually("the command to be purged", PATIENCE, async || {
        let purged = client.queue_purge(queue.as_str().into(), Default::default());
        purged.await.unwrap() == 1
    })
    .await;

    let failing = rig.fail_sends_to(&people[0], Effect::status(503));
    rig.bridge.restart();
    rig.commands.publish([&same]).await;
    wait_hits(&failing, 1).await;
    assert!(rig.bridge.terminate().await.success());
    failing.clear();
    rig.bridge.restart();
    assert_each_got(&mut rig, &people, &["same"; 2]).await;
}
