//! A leader whose link holds its bytes, and delivers them after a successor has taken over.

use std::time::Duration;

use futures_util::future::join4;
use relay_bridge::sim::Generation::Current;
use tokio::time::sleep;

use super::standby;
use crate::contract::testbed::*;
use crate::inbound::testbed::{InboundTestbed, options};
use crate::support::{Kind, Proxy, Server, TestBroker, Topic, on_every_server};

/// Nothing tells that a late write was refused, so this is the time that it gets to do harm.
const LATE_WRITES_LAND_WITHIN: Duration = Duration::from_secs(2);

on_every_server!(a_deposed_leader_changes_nothing, a_former_holder_replaces_no_value);

async fn a_former_holder_replaces_no_value(kind: Kind) {
    let bed = ContractTestbed::new(kind).await;
    let (former, mut lease) = bed.leader().await;
    former.load_state().await.unwrap();
    lease.release().await.unwrap();
    let (successor, _lease) = bed.leader().await;
    successor.load_state().await.unwrap();
    successor.save_state("cursor", "new".into()).await.unwrap();
    soon(former.save_state("cursor", "old".into())).await.ok();
    assert_eq!(successor.load_state().await.unwrap().values["cursor"], "new");
}

async fn a_deposed_leader_changes_nothing(kind: Kind) {
    let server = Server::start(kind).await;
    let [one, other] = server.proxies().await;
    tokio::join!(late_writes(&server, one), late_events(&server, other));
}

async fn late_writes(server: &Server, (link, url): (Proxy, String)) {
    let broker = server.broker();
    let mut behind_the_link = TestBroker::at(server.kind(), url);
    behind_the_link.prefix.clone_from(&broker.prefix);
    let (deposed, _lease) = ContractTestbed::on(behind_the_link).leader().await;
    let (mut events, mut results) =
        (Topic::open(&broker, "events").await, Topic::open(&broker, "results").await);
    let bed = ContractTestbed::on(broker);
    let to = &bed.config.destinations;
    deposed.load_state().await.unwrap();
    deposed.save_state("cursor", "1".into()).await.unwrap();
    fill(&deposed, &to.events, [0]).await;
    fill(&deposed, &to.results, [0]).await;

    link.hold();
    let held = join4(
        deposed.publish(&to.events, event(1)),
        deposed.publish(&to.results, message(1)),
        deposed.save_state("cursor", "2".into()),
        deposed.save_state("mark", "2".into()),
    );
    assert!(waits(held).await);
    deposed.close().await;

    let successor = bed.session().await;
    let mut lease = successor.lease("successor").await.unwrap();
    let wait = soon(lease.acquire()).await.unwrap();
    sleep(wait).await;
    lease.renew().await.unwrap();
    assert_eq!(successor.load_state().await.unwrap().values["cursor"], "1");
    fill(&successor, &to.events, [1]).await;
    fill(&successor, &to.results, [1]).await;
    successor.save_state("cursor", "3".into()).await.unwrap();

    link.heal();
    sleep(LATE_WRITES_LAND_WITHIN).await;
    // Here the late value has come first.
    successor.save_state("mark", "3".into()).await.unwrap();
    step_down((successor, lease)).await;
    let (next, _lease) = bed.leader().await;
    let state = next.load_state().await.unwrap().values;
    assert_eq!([&state["cursor"], &state["mark"]], ["3", "3"]);
    let counts = (events.all().await.len(), results.all().await.len());
    assert_eq!(counts, (2, 2));
}

async fn late_events(server: &Server, (link, url): (Proxy, String)) {
    let bed = InboundTestbed::new(options(Current), server.broker());
    let first = bed.setup.clone().set("broker.url", url).lead().await;
    let second = standby(&bed.setup).await;
    bed.say_and_wait(30).await;

    link.hold();
    bed.say_and_wait(20).await;
    link.heal();
    first.wait_role("standby").await;
    sleep(LATE_WRITES_LAND_WITHIN).await;
    bed.say_and_wait(5).await;
    second.wait_role("leader").await;
    bed.assert_exact_but_for(20).await;
    let mut letters = bed.topic("dead-letters").await;
    assert_eq!(letters.all().await.len(), 0);
}
