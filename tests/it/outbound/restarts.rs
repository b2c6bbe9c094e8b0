//! The bridge dies, stops or hands over while it is sending.

use std::time::{Duration, Instant};

use relay_bridge::sim::{Effect, Fault, Route};

use super::rig::{Rig, text, texts, wait_hits};
use crate::support::{Bridge, Kind, on_every_broker};

on_every_broker!(
    a_successor_sends_what_a_killed_leader_left_and_nothing_else,
    sigterm_into_a_backlog_repeats_no_request,
    replicas_come_and_go_during_slow_sends,
);

/// SIGTERM. The margin on the guaranteed ten seconds is for a starved machine.
pub async fn stop_promptly(bridge: &mut Bridge) {
    let asked = Instant::now();
    assert!(bridge.terminate().await.success());
    println!("stopped in {:?}", asked.elapsed());
    assert!(asked.elapsed() < Duration::from_secs(14));
}

/// A clean stop repeats no request. A starved bridge may lose its lease or its time to drain, says
/// so, and then repeats one per conversation under the same key.
fn interruptions(bridge: &Bridge) -> usize {
    let log = bridge.log();
    log.matches("session has stopped").count() + log.matches("still in flight").count()
}

async fn a_successor_sends_what_a_killed_leader_left_and_nothing_else(kind: Kind) {
    let mut rig = Rig::start(kind).await;
    let people = rig.people(4);
    let effects = [
        Effect::Hang,
        Effect::status(401),
        Effect::Delay(Duration::from_secs(600)),
    ];
    let faults = effects.into_iter().zip(&people).map(|(effect, person)| {
        let second_send = Fault::new(Route::Send, effect)
            .conversation(person)
            .after(1);
        rig.sim.inject(second_send)
    });
    let faults: Vec<_> = faults.collect();
    rig.publish_numbered(&people, 0..20).await;
    for fault in &faults {
        wait_hits(fault, 1).await;
    }
    rig.results(3 + 5).await;
    // By the end of one more round trip, RabbitMQ has the acknowledgements.
    rig.performed(text(&rig.agent.conversation("late"), "Hi"))
        .await;

    rig.bridge.kill();
    rig.sim.clear_faults();
    rig.publish_numbered(&people, 20..24).await;
    rig.bridge.restart();
    rig.assert_dealt(&people, 24).await;
    let requests = rig.sim.requests();
    let unhindered = requests
        .iter()
        .filter(|it| it.path.contains(people[3].id()));
    assert_eq!(unhindered.count(), 6);
}

async fn sigterm_into_a_backlog_repeats_no_request(kind: Kind) {
    let count = if super::volume::is_full_size() {
        10_000
    } else {
        400
    };
    let mut rig = Rig::start(kind).await;
    let people = rig.people(20);
    stop_promptly(&mut rig.bridge).await;
    rig.publish_numbered(&people, 0..count).await;
    rig.sim
        .inject(Fault::new(Route::Send, Effect::Delay(Duration::from_secs(1))).after(40));
    rig.bridge.restart();
    rig.wait_sent(50).await;
    stop_promptly(&mut rig.bridge).await;
    assert!(rig.agent.counts().sent < count);

    rig.sim.clear_faults();
    rig.bridge.restart();
    rig.assert_dealt(&people, count).await;
    assert!(rig.agent.counts().replayed_sends <= interruptions(&rig.bridge) * people.len());
}

async fn replicas_come_and_go_during_slow_sends(kind: Kind) {
    let mut rig = Rig::start(kind).await;
    let people = rig.people(3);
    rig.sim.inject(Fault::new(
        Route::Send,
        Effect::Delay(Duration::from_millis(500)),
    ));
    let mut interrupted = 0;
    for first in [0, 30] {
        rig.publish_numbered(&people, first..first + 15).await;
        let replica = rig.setup.start();
        replica.wait_role("standby").await;
        rig.publish_numbered(&people, first + 15..first + 30).await;
        rig.wait_sent(rig.agent.counts().sent + 1).await;
        stop_promptly(&mut rig.bridge).await;
        interrupted += interruptions(&rig.bridge);
        rig.bridge = replica;
        rig.bridge.wait_role("leader").await;
    }
    rig.sim.clear_faults();
    rig.assert_dealt(&people, 60).await;
    interrupted += interruptions(&rig.bridge);
    assert!(rig.agent.counts().replayed_sends <= interrupted * people.len());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn a_long_text_without_a_key_arrives_once_through_a_sigterm() {
    let mut rig = Rig::start(Kind::RabbitMq).await;
    let person = rig.agent.conversation("person");
    let slow = Effect::Delay(Duration::from_millis(500));
    rig.sim.inject(Fault::new(Route::Send, slow));
    let pieces = ["a", "b", "c"].map(|letter| letter.repeat(9000));
    rig.commands
        .publish([&text(&person, &pieces.join(" "))])
        .await;
    rig.wait_sent(1).await;
    assert!(rig.bridge.terminate().await.success());

    rig.bridge.restart();
    rig.commands.publish([&text(&person, "end")]).await;
    rig.results(2).await;
    assert_eq!(texts(&person), [&pieces[..], &["end".into()]].concat());
}
