//! Many commands. `TEST_FULL_SIZE=1` raises the counts to those that a release is held to.

use relay_bridge::sim::{Effect, Fault, Generation, Options, Route, Sim};

use super::rig::{Rig, text, wait_hits};
use crate::support::{Bridge, Kind, Record, Setup, TestBroker, on_every_broker};

on_every_broker!(
    none_is_lost_doubled_or_reordered_by_faults_and_kills,
    a_backlog_behind_a_hanging_relay_stays_in_the_broker,
);

pub fn is_full_size() -> bool {
    std::env::var_os("TEST_FULL_SIZE").is_some()
}

async fn none_is_lost_doubled_or_reordered_by_faults_and_kills(kind: Kind) {
    let (count, kills) = if is_full_size() {
        (20_000, 5)
    } else {
        (2_000, 2)
    };
    let options = Options {
        frugal: true,
        ..Options::quiet(Generation::Current)
    };
    let mut rig = Rig::new(TestBroker::shared(kind).await, options, |_, setup| setup).await;
    rig.has_id = |number| number % 3 == 0;
    let people = rig.people(500);
    assert!(rig.bridge.terminate().await.success());
    rig.publish_numbered(&people, 0..count).await;
    let effects = [
        Effect::retry_after(429, 1),
        Effect::status(500),
        Effect::Html(502),
        Effect::LoseResponse,
    ];
    let faults = effects.map(|effect| rig.sim.inject(Fault::new(Route::Send, effect).share(0.03)));

    let mut killed_at = vec![];
    for kill in 1..=kills {
        rig.bridge.restart();
        let further = rig.agent.counts().sent + 1;
        rig.wait_sent(further.max(count * kill / (kills + 1)).min(count))
            .await;
        rig.bridge.kill();
        killed_at.push(rig.agent.counts().sent);
    }
    rig.bridge.restart();
    rig.wait_sent(count).await;
    rig.assert_dealt(&people, count).await;
    assert!(rig.dead_letters().await.is_empty());

    let hits = faults.map(|fault| fault.hits());
    assert!(!hits.contains(&0));
    let (results, counts) = (rig.results(count).await.len(), rig.agent.counts());
    println!(
        "{kind:?}: {} sent, {} replays, {results} results; killed at {killed_at:?}; \
         429, 500, 502, lost: {hits:?}",
        counts.sent, counts.replayed_sends
    );
}

fn resident_bytes(bridge: &Bridge) -> usize {
    let mut ps = std::process::Command::new("ps");
    ps.args(["-o", "rss=", "-p", &bridge.process.pid().to_string()]);
    let kibibytes = String::from_utf8(ps.output().unwrap().stdout).unwrap();
    kibibytes.trim().parse::<usize>().unwrap() * 1024
}

async fn a_backlog_behind_a_hanging_relay_stays_in_the_broker(kind: Kind) {
    let (window, count, size) = match is_full_size() {
        true => (10_000, 300_000, 100),
        false => (50, 2_000, 20_000),
    };
    let (broker, options) = (
        TestBroker::shared(kind).await,
        Options::quiet(Generation::Current),
    );
    let narrow = |_: &Sim, setup: Setup| setup.set("outbound.window", window);
    let mut rig = Rig::new(broker, options, narrow).await;
    let person = rig.agent.conversation("ana");
    let hang = rig.fail_sends_to(&person, Effect::Hang);
    let command = Record::from(&text(&person, &"x".repeat(size)));
    rig.commands.publish(vec![command.clone(); window]).await;
    rig.wait_holding(window).await;
    let before = resident_bytes(&rig.bridge);

    let backlog = count * command.body.len();
    rig.commands.publish(vec![command; count]).await;
    wait_hits(&hang, hang.hits() + 1).await;
    rig.wait_holding(window).await;
    let after = resident_bytes(&rig.bridge);
    println!("{kind:?}: {before} bytes resident, then {after} with {backlog} more waiting");
    assert!(after < before + backlog / 2);
}
