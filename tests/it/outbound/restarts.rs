//! The bridge dies, stops or hands over while it is sending.

use std::time::{Duration, Instant};

use relay_bridge::sim::{Effect, Fault, Route};

use super::testbed::{OutboundTestbed, text, texts, wait_hits};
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
    let mut bed = OutboundTestbed::start(kind).await;
    let people = bed.people(4);
    let effects = [Effect::Hang, Effect::status(401), Effect::Delay(Duration::from_secs(600))];
    let faults = effects.into_iter().zip(&people).map(|(effect, person)| {
        let second_send = Fault::new(Route::Send, effect).conversation(person).after(1);
        bed.sim.inject(second_send)
    });
    let faults: Vec<_> = faults.collect();
    bed.publish_numbered(&people, 0..20).await;
    for fault in &faults {
        wait_hits(fault, 1).await;
    }
    bed.results(3 + 5).await;
    // By the end of one more round trip, RabbitMQ has the acknowledgements.
    bed.performed(text(&bed.agent.conversation("late"), "Hi")).await;

    bed.bridge.kill();
    bed.sim.clear_faults();
    bed.publish_numbered(&people, 20..24).await;
    bed.bridge.restart();
    bed.assert_dealt(&people, 24).await;
    let requests = bed.sim.requests();
    let unhindered = requests.iter().filter(|it| it.path.contains(people[3].id()));
    assert_eq!(unhindered.count(), 6);
}

async fn sigterm_into_a_backlog_repeats_no_request(kind: Kind) {
    let count = if super::volume::is_full_size() { 10_000 } else { 400 };
    let mut bed = OutboundTestbed::start(kind).await;
    let people = bed.people(20);
    stop_promptly(&mut bed.bridge).await;
    bed.publish_numbered(&people, 0..count).await;
    bed.sim.inject(Fault::new(Route::Send, Effect::Delay(Duration::from_secs(1))).after(40));
    bed.bridge.restart();
    bed.wait_sent(50).await;
    stop_promptly(&mut bed.bridge).await;
    assert!(bed.agent.counts().sent < count);

    bed.sim.clear_faults();
    bed.bridge.restart();
    bed.assert_dealt(&people, count).await;
    assert!(bed.agent.counts().replayed_sends <= interruptions(&bed.bridge) * people.len());
}

async fn replicas_come_and_go_during_slow_sends(kind: Kind) {
    let mut bed = OutboundTestbed::start(kind).await;
    let people = bed.people(3);
    bed.sim.inject(Fault::new(Route::Send, Effect::Delay(Duration::from_millis(500))));
    let mut interrupted = 0;
    for first in [0, 30] {
        bed.publish_numbered(&people, first..first + 15).await;
        let replica = bed.setup.start();
        replica.wait_role("standby").await;
        bed.publish_numbered(&people, first + 15..first + 30).await;
        bed.wait_sent(bed.agent.counts().sent + 1).await;
        stop_promptly(&mut bed.bridge).await;
        interrupted += interruptions(&bed.bridge);
        bed.bridge = replica;
        bed.bridge.wait_role("leader").await;
    }
    bed.sim.clear_faults();
    bed.assert_dealt(&people, 60).await;
    interrupted += interruptions(&bed.bridge);
    assert!(bed.agent.counts().replayed_sends <= interrupted * people.len());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn a_long_text_without_a_key_arrives_once_through_a_sigterm() {
    let mut bed = OutboundTestbed::start(Kind::RabbitMq).await;
    let person = bed.agent.conversation("person");
    let slow = Effect::Delay(Duration::from_millis(500));
    bed.sim.inject(Fault::new(Route::Send, slow));
    let pieces = ["a", "b", "c"].map(|letter| letter.repeat(9000));
    bed.commands.publish([&text(&person, &pieces.join(" "))]).await;
    bed.wait_sent(1).await;
    assert!(bed.bridge.terminate().await.success());

    bed.bridge.restart();
    bed.commands.publish([&text(&person, "end")]).await;
    bed.results(2).await;
    assert_eq!(texts(&person), [&pieces[..], &["end".into()]].concat());
}
