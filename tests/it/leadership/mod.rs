//! Leaders and standbys, through the real binary. Run with `--nocapture` to see the times.

mod deposed;
mod starting;

use std::time::{Duration, Instant};

use relay_bridge::sim::Generation::{self, Current, Cursor};
use relay_bridge::sim::WEBHOOK_SECRET;

use crate::inbound::testbed::{InboundTestbed, wait_total};
use crate::support::servers::Signal;
use crate::support::{Bridge, BridgeSetup, Kind, on_every_broker, on_every_server};

on_every_broker!(a_standby_takes_over, a_rolling_restart_under_webhooks_loses_nothing);
on_every_server!(a_frozen_leader_stops_by_itself);

/// The ten seconds are a guarantee to whoever sends SIGKILL after them.
pub async fn assert_stops(bridge: &mut Bridge) {
    let asked = Instant::now();
    assert!(bridge.terminate().await.success());
    assert!(asked.elapsed() < Duration::from_secs(10));
}

async fn standby(setup: &BridgeSetup) -> Bridge {
    let bridge = setup.start();
    bridge.wait_role("standby").await;
    bridge
}

async fn a_standby_takes_over(kind: Kind) {
    tokio::join!(take_over(kind, Current), take_over(kind, Cursor));
}

async fn take_over(kind: Kind, generation: Generation) {
    let bed = InboundTestbed::on(kind, generation).await;
    let mut first = bed.pulling().await;
    let mut second = standby(&bed.setup).await;
    bed.say_and_wait(30).await;
    wait_total(&first, "events_published", 30).await;
    let counts = bed.agent.counts();
    assert!(counts.sockets_opened <= 1 && counts.most_pollers <= 1);

    let asked = Instant::now();
    assert_stops(&mut first).await;
    bed.say_and_wait(1).await;
    println!("{kind:?}, {generation:?}: handover in {:.1?}", asked.elapsed());

    first.restart();
    first.wait_role("standby").await;
    bed.say_and_wait(30).await;
    wait_total(&second, "events_published", 31).await;
    let killed = Instant::now();
    second.kill();
    bed.say_and_wait(1).await;
    println!("{kind:?}, {generation:?}: takeover in {:.1?}", killed.elapsed());

    bed.assert_exact_but_for(0).await;
    let counts = bed.agent.counts();
    assert!(counts.most_sockets <= 1 && counts.sockets_opened <= 3);
    assert!(bed.sim.requests().iter().all(|request| request.status != Some(409)));
}

/// On SQLite a frozen process keeps its lock, and so the lead.
async fn a_frozen_leader_stops_by_itself(kind: Kind) {
    let freeze = async |generation| {
        let bed = InboundTestbed::on(kind, generation).await;
        let (first, second) = (bed.pulling().await, standby(&bed.setup).await);
        bed.say_and_wait(5).await;
        first.process.signal(Signal::SIGSTOP);
        bed.say_and_wait(20).await;
        let before = bed.agent.counts();
        first.process.signal(Signal::SIGCONT);
        first.wait_role("standby").await;
        bed.say_and_wait(5).await;
        wait_total(&second, "events_published", 25).await;
        assert_eq!(bed.agent.counts().sockets_opened, before.sockets_opened);
        bed.assert_exact_but_for(0).await;
    };
    tokio::join!(freeze(Current), freeze(Cursor));
}

async fn a_rolling_restart_under_webhooks_loses_nothing(kind: Kind) {
    let bed = InboundTestbed::on(kind, Current).await;
    let setup = bed.setup.clone().webhooks();
    let mut replicas = [setup.lead().await, standby(&setup).await];
    let urls = replicas.each_ref().map(Bridge::webhook_url);
    bed.agent.add_balanced_webhook(&urls, WEBHOOK_SECRET).unwrap();

    // The balancer alternates, so each replica gets one of the two.
    bed.agent.redeliver(&bed.say_and_wait(1).await[0]);
    wait_total(&replicas[0], "events_duplicate", 1).await;

    for _ in 0..replicas.len() {
        let half_way = bed.agent.counts().acknowledged + 50;
        bed.say(200);
        bed.until(move |counts| counts.acknowledged >= half_way).await;
        restart_the_leader(&mut replicas).await;
    }
    bed.acknowledged().await;
    let mut events = bed.topic("events").await;
    let mut stored: Vec<_> =
        events.at_least(401).await.iter().map(|record| record.body.clone()).collect();
    let mut said: Vec<_> = bed.agent.events_from(1).into_iter().map(|event| event.body).collect();
    stored.sort();
    said.sort();
    assert!(stored == said, "{} stored of {}", stored.len(), said.len());
}

#[tokio::test]
async fn a_rolling_restart_under_load_keeps_the_order() {
    for generation in [Current, Cursor] {
        let bed = InboundTestbed::on_sqlite(generation).await;
        let mut replicas = [bed.pulling().await, standby(&bed.setup).await];
        for _ in 0..replicas.len() {
            let begun = bed.agent.counts().emitted + 100;
            bed.say(500);
            bed.until(move |counts| counts.delivered > begun).await;
            restart_the_leader(&mut replicas).await;
        }
        assert!(bed.assert_exact().await.is_empty());
        assert!(bed.agent.counts().most_sockets <= 1);
    }
}

/// The leader comes first, before and after.
async fn restart_the_leader(replicas: &mut [Bridge; 2]) {
    let [leader, standby] = replicas;
    assert_stops(leader).await;
    // Or a quick restart could win the lease back.
    standby.wait_role("leader").await;
    leader.restart();
    leader.wait_role("standby").await;
    replicas.swap(0, 1);
}
