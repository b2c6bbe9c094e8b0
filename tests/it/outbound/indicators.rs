//! Typing and read are best effort, and never stand in a reply's way for long.

use std::time::Duration;

use relay_bridge::sim::{Conversation, Effect, Fault, Route};
use serde_json::{Value, json};

use super::rig::{Rig, text, wait_hits, wait_text};
use crate::support::{Kind, on_every_broker};

on_every_broker!(indicators_that_waited_for_a_restart_are_dropped);

/// Longer than an indicator stays fresh.
const A_WHILE: Duration = Duration::from_secs(5);

fn act(action: &str, person: &Conversation) -> Value {
    json!({"action": action, "conversation_id": person.id()})
}

fn codes(results: &[Value]) -> Vec<&str> {
    let codes = results.iter().filter_map(|it| it["error"]["code"].as_str());
    let mut codes: Vec<_> = codes.collect();
    codes.sort();
    codes
}

#[tokio::test]
async fn an_indicator_that_fails_or_hangs_is_given_up_and_the_reply_follows() {
    let mut rig = Rig::start(Kind::Sqlite).await;
    let effects = [
        Effect::status(500),
        Effect::Hang,
        Effect::retry_after(429, 3600),
        Effect::Html(403),
    ];
    let people = rig.people(effects.len());
    for (person, effect) in people.iter().zip(effects) {
        for route in [Route::Typing, Route::Read] {
            (rig.sim).inject(Fault::new(route, effect.clone()).conversation(person));
        }
        let commands = [
            act("read", person),
            act("typing", person),
            text(person, "reply"),
        ];
        rig.commands.publish(&commands).await;
    }
    assert_eq!(codes(rig.results(12).await), ["expired"; 8]);
    assert_eq!(rig.agent.counts().sent, 4);
    assert!(rig.dead_letters().await.is_empty());
    assert!(!rig.bridge.log().contains("sending has stopped"));
}

#[tokio::test]
async fn only_the_newest_indicator_of_each_kind_is_performed() {
    let mut rig = Rig::start(Kind::Sqlite).await;
    let person = rig.agent.conversation("ana");
    let hang = rig.afflict(&person, Effect::Hang);
    rig.commands.publish([&text(&person, "first")]).await;
    wait_hits(&hang, 1).await;
    let actions = ["typing", "read", "typing", "read", "stop_typing"];
    (rig.commands
        .publish(&actions.map(|action| act(action, &person))))
    .await;
    rig.wait_holding(6).await;
    hang.clear();
    assert_eq!(codes(rig.results(6).await), ["superseded"; 3]);
    let performed: Vec<_> = rig.agent.actions().iter().map(|it| it.name).collect();
    assert_eq!(performed, ["read", "stop_typing"]);
}

#[tokio::test]
async fn no_indicator_goes_out_after_an_outage() {
    let mut rig = Rig::start(Kind::Sqlite).await;
    let person = rig.agent.conversation("ana");
    rig.sim.go_down().await.unwrap();
    rig.commands.publish([&text(&person, "first")]).await;
    let indicators = ["typing", "read"].map(|action| act(action, &person));
    rig.commands
        .publish(indicators.iter().cycle().take(480))
        .await;
    rig.commands.publish([&text(&person, "reply")]).await;
    rig.wait_holding(482).await;
    tokio::time::sleep(A_WHILE).await;
    rig.sim.come_back().unwrap();
    assert_eq!(codes(rig.results(482).await).len(), 480);
    assert_eq!(
        (rig.agent.counts().sent, rig.agent.counts().actions),
        (2, 0)
    );
}

async fn indicators_that_waited_for_a_restart_are_dropped(kind: Kind) {
    let mut rig = Rig::start(kind).await;
    let person = rig.agent.conversation("ana");
    assert!(rig.bridge.terminate().await.success());
    let commands = [
        act("read", &person),
        act("typing", &person),
        text(&person, "reply"),
    ];
    rig.commands.publish(&commands).await;
    tokio::time::sleep(A_WHILE).await;
    rig.bridge.restart();
    wait_text(&person, "reply").await;
    assert_eq!(codes(rig.results(3).await), ["expired"; 2]);
    assert_eq!(rig.agent.counts().actions, 0);
    rig.performed(act("typing", &person)).await;
}
