//! Events that only the log can tell from repeats.

use std::time::Duration;

use relay_bridge::sim::Generation::Current;
use relay_bridge::sim::{Agent, Event, Options};
use serde_json::json;

use super::testbed::{InboundTestbed, options, wait_total};
use crate::support::{Kind, Server, TEST_TIMEOUT, eventually};

fn emit_at(agent: &Agent, id: &str, created_at: &str) -> Event {
    let envelope = json!({"event_id": id, "event_type": "t", "agent_id": agent.id(),
        "created_at": created_at, "data": {"chat_id": "c"}});
    agent.emit_raw(id, envelope.to_string())
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn reading_the_log_back_for_one_event_holds_up_no_other_agent() {
    let server = Server::start(Kind::Nats).await;
    let (link, url) = server.proxy().await;
    let three = Options { agents: 3, max_in_flight: 128, ..options(Current) };
    let bed = InboundTestbed::new(three, server.broker());
    let [old, other, new] = &bed.sim.agents()[..] else {
        panic!("there are three agents");
    };
    let (setup, _file) = bed.with_all_agents();
    let bridge = setup.set("broker.url", url).lead().await;
    let filler = |number: usize| old.conversation(&format!("p{}", number % 100)).say("hi");
    (0..20_000).map(filler).for_each(drop);
    wait_total(&bridge, "events_published", 20_000).await;
    link.delay(Duration::from_millis(150));

    let late = emit_at(old, "late", "2020-01-01T00:00:00Z");
    let behind = emit_at(old, "behind", "2040-01-01T00:00:00Z");
    eventually("the old event", TEST_TIMEOUT, async || old.counts().delivered == 20_002).await;
    other.conversation("ana").say("hi");
    for id in ["first", "second"] {
        emit_at(new, id, "2027-01-01T00:00:00Z");
        new.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
    }
    other.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
    assert!(!old.is_acknowledged(&late));

    link.heal();
    old.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
    let stored = bed.stored().await;
    let last: Vec<_> = stored[20_003..].iter().map(|it| &it.body).collect();
    assert_eq!(last, [&late.body, &behind.body]);
}
