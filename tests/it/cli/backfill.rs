//! Tests `backfill`.

use std::time::Duration;

use jiff::Timestamp;
use relay_bridge::sim::{Generation, Options};
use serde_json::json;

use crate::support::command::run;
use crate::support::{Kind, TestBroker, Testbed, Topic, on_every_broker};

on_every_broker!(history_is_stored_in_order_and_once);

async fn history_is_stored_in_order_and_once(kind: Kind) {
    backfill_twice(Testbed::on(kind).await).await;
}

#[tokio::test]
async fn the_older_api_versions_are_backfilled_too() {
    for api_version in [Generation::Cursor, Generation::After] {
        let broker = TestBroker::shared(Kind::Sqlite).await;
        backfill_twice(Testbed::new(Options::quiet(api_version), broker)).await;
    }
}

async fn backfill_twice(bed: Testbed) {
    let agent = bed.sim.agent();
    agent.hold_events(true);
    let people = ["ana", "bo", "cy"].map(|name| agent.conversation(name));
    people[0].say_at("too old", Timestamp::now() - Duration::from_secs(3 * 3600));
    // The first chat is longer than a page of history.
    let speakers = (0..120).map(|n| &people[if n < 110 { 0 } else { 1 + n % 2 }]);
    let said: Vec<_> = speakers.map(|person| person.say("hi")).collect();
    let bridge = bed.setup.lead().await;

    (run(&bed.setup, "backfill --since 2h").await.exits(0)).has_line(&["120 messages", "3 chats"]);
    let again = run(&bed.setup, "backfill --since 2h --json").await.exits(0);
    assert_eq!(again.json_lines()[0]["messages"], 120);
    bridge.wait_metric(r#"events_duplicate_total{agent="default"}"#, 120).await;

    let mut events = Topic::open(&bed.broker, "events").await;
    let stored = events.at_least(120).await;
    assert_eq!(stored.len(), 120);
    assert!(stored.iter().all(|it| it.attribute("type") == Some("bridge.message.backfilled")));
    for chat in people.iter().map(|person| Some(person.id())) {
        let stored = stored.iter().filter(|it| it.attribute("subject") == chat);
        let said = said.iter().filter(|it| it.conversation_id.as_deref() == chat);
        let stored: Vec<_> = stored.map(|it| it.json()["data"]["message"]["id"].take()).collect();
        let said: Vec<_> = said.map(|it| json!(it.message_id)).collect();
        assert_eq!(stored, said);
    }
}

#[tokio::test]
async fn an_unreadable_chat_and_a_refused_agent_are_named_and_the_rest_goes_on() {
    let bed = Testbed::on_sqlite().await.with_agents(2);
    bed.setup.lead().await.terminate().await;
    let agents = bed.sim.agents();
    agents[0].revoke_token();
    agents[1].conversation("ana").say("hi");
    let hidden = agents[1].conversation("bo");
    hidden.say("hi");
    hidden.hide_history(true);
    (run(&bed.setup, "backfill --since 1d").await.exits(1))
        .has_line(&["agent-1", "401"])
        .has_line(&["agent-2", "1 message from", hidden.id()]);
    run(&bed.setup, "backfill --since 1d --agent agent-2").await.exits(0);
}

#[tokio::test]
async fn a_prefix_of_another_relay_is_refused() {
    let bed = Testbed::on_sqlite().await;
    bed.claim_prefix_for("https://relay.example").await;
    bed.person("ana").say("hi");
    (run(&bed.setup, "backfill --since 1d").await.exits(1)).has_line(&["https://relay.example"]);
    assert!(Topic::open(&bed.broker, "inbox").await.all().await.is_empty());
}
