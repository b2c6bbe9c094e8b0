//! Many commands. `TEST_FULL_SIZE=1` raises the counts to those that a release is held to.

use relay_bridge::sim::{Effect, Fault, Generation, Options, Route};

use super::testbed::{OutboundTestbed, text};
use crate::support::{Bridge, Kind, Record, TestBroker, on_every_broker};

on_every_broker!(
    none_is_lost_doubled_or_reordered_by_faults_and_kills,
    a_backlog_behind_a_hanging_relay_stays_in_the_broker,
);

pub fn is_full_size() -> bool {
    std::env::var_os("TEST_FULL_SIZE").is_some()
}

async fn none_is_lost_doubled_or_reordered_by_faults_and_kills(kind: Kind) {
    let (count, kills) = if is_full_size() { (20_000, 5) } else { (2_000, 2) };
    let options = Options { frugal: true, ..Options::quiet(Generation::Current) };
    let mut bed =
        OutboundTestbed::new(TestBroker::shared(kind).await, options, |_, setup| setup).await;
    bed.has_id = |number| number % 3 == 0;
    let people = bed.people(500);
    assert!(bed.bridge.terminate().await.success());
    bed.publish_numbered(&people, 0..count).await;
    let effects =
        [Effect::retry_after(429, 1), Effect::status(500), Effect::Html(502), Effect::LoseResponse];
    let faults = effects.map(|effect| bed.sim.inject(Fault::new(Route::Send, effect).share(0.03)));

    let mut killed_at = vec![];
    for kill in 1..=kills {
        bed.bridge.restart();
        let further = bed.agent.counts().sent + 1;
        bed.wait_sent(further.max(count * kill / (kills + 1)).min(count)).await;
        bed.bridge.kill();
        killed_at.push(bed.agent.counts().sent);
    }
    bed.bridge.restart();
    bed.wait_sent(count).await;
    bed.assert_dealt(&people, count).await;
    assert!(bed.dead_letters().await.is_empty());

    let hits = faults.map(|fault| fault.hits());
    assert!(!hits.contains(&0));
    let (results, counts) = (bed.results(count).await.len(), bed.agent.counts());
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
        false => (50, 3_000, 20_000),
    };
    let mut bed = OutboundTestbed::with_window(TestBroker::shared(kind).await, window).await;
    let person = bed.agent.conversation("ana");
    bed.fail_sends_to(&person, Effect::Hang);
    let command = Record::from(&text(&person, &"x".repeat(size)));
    bed.commands.publish(vec![command.clone(); window]).await;
    bed.wait_holding(window).await;
    let before = resident_bytes(&bed.bridge);

    let backlog = count * command.body.len();
    bed.commands.publish(vec![command; count]).await;
    bed.wait_holding(window + count).await;
    let after = resident_bytes(&bed.bridge);
    println!("{kind:?}: {before} bytes resident, then {after} with {backlog} more waiting");
    // The bridge keeps a few words for each command, and a few megabytes of bodies.
    assert!(after < before + count * 100 + (30 << 20));
}
