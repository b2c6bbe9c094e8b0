//! Typing and read are best effort, and never stand in a reply's way for long.

use std::time::Duration;

use rdkafka::producer::FutureRecord;
use relay_bridge::config::BrokerConfig;
use relay_bridge::sim::{Conversation, Effect, Fault, Generation, Options, Route};
use serde_json::{Value, json};

use super::rig::{Rig, text, wait_hits, wait_text, with};
use crate::kafka::client::Client;
use crate::support::tools::{stdout_of, unblocked};
use crate::support::{Kind, Setup, TestBroker, on_every_broker};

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

fn performed(rig: &Rig) -> Vec<&'static str> {
    rig.agent.actions().iter().map(|it| it.name).collect()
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
    let hang = rig.fail_sends_to(&person, Effect::Hang);
    rig.commands.publish([&text(&person, "first")]).await;
    wait_hits(&hang, 1).await;
    let actions = ["typing", "read", "typing", "read", "stop_typing"];
    (rig.commands
        .publish(&actions.map(|action| act(action, &person))))
    .await;
    rig.wait_holding(6).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    hang.clear();
    assert_eq!(codes(rig.results(6).await), ["superseded"; 3]);
    assert_eq!(performed(&rig), ["read", "stop_typing"]);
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

#[tokio::test]
async fn read_and_stop_typing_outlast_the_pacing_of_the_messages_before_them() {
    let mut options = Options::quiet(Generation::Current);
    options.rate_limits = true;
    let mut rig = Rig::against(options).await;
    let person = rig.agent.conversation("ana");
    let mut commands = vec![text(&person, "piece"); 11];
    commands.extend(["read", "stop_typing"].map(|action| act(action, &person)));
    rig.commands.publish(&commands).await;
    assert_eq!(codes(rig.results(13).await), [""; 0]);
    assert_eq!(performed(&rig), ["read", "stop_typing"]);
}

#[tokio::test]
async fn a_bots_usual_sequence_is_performed_whole() {
    let mut rig = Rig::start(Kind::Sqlite).await;
    let person = rig.agent.conversation("ana");
    let mut commands = ["read", "typing", "stop_typing"]
        .map(|it| act(it, &person))
        .to_vec();
    commands.insert(2, text(&person, "reply"));
    rig.commands.publish(&commands).await;
    assert_eq!(codes(rig.results(4).await), [""; 0]);
    assert_eq!(performed(&rig), ["read", "typing", "stop_typing"]);
}

#[tokio::test]
async fn a_dropped_indicator_fails_neither_send_nor_the_count() {
    let rig = Rig::start(Kind::Sqlite).await;
    let person = rig.agent.conversation("ana");
    (rig.sim).inject(Fault::new(Route::Typing, Effect::retry_after(429, 60)));
    let arguments = ["send", "--action", "typing", "--conversation", person.id()];
    let mut send = rig.setup.command(&arguments);
    let printed = unblocked(move || stdout_of(&mut send)).await;
    assert!(printed.contains("expired"), "{printed}");
    rig.wait_holding(0).await;
    assert_eq!(rig.bridge.status().await["totals"]["commands_failed"], 0);
}

/// Had the first waited out its time, the second would have had none left.
#[tokio::test]
async fn an_indicator_that_may_not_be_retried_in_time_fails_at_once() {
    let mut rig = Rig::start(Kind::Sqlite).await;
    let person = rig.agent.conversation("ana");
    (rig.sim).inject(Fault::new(Route::Typing, Effect::retry_after(429, 60)));
    (rig.sim).inject(Fault::new(Route::Read, Effect::status(500)).times(1));
    let commands = ["typing", "read"].map(|action| act(action, &person));
    rig.commands.publish(&commands).await;
    assert_eq!(codes(rig.results(2).await), ["expired"]);
    assert_eq!(performed(&rig), ["read"]);
}

#[tokio::test]
async fn a_read_does_not_supersede_one_of_another_message() {
    let mut rig = Rig::against(Options::quiet(Generation::Cursor)).await;
    let person = rig.agent.conversation("ana");
    let sent =
        async |rig: &mut Rig| rig.performed(text(&person, "hi")).await["message_ids"][0].take();
    let (older, newer) = (sent(&mut rig).await, sent(&mut rig).await);
    rig.fail_sends_to(&person, Effect::Delay(Duration::from_millis(1500)));
    let read = |id| with(act("read", &person), json!({"message_id": id}));
    let commands = [text(&person, "slow"), read(&newer), read(&older)];
    rig.commands.publish(&commands).await;
    assert_eq!(codes(rig.results(5).await), [""; 0]);
    assert_eq!(performed(&rig), ["read"; 2]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn a_producers_slow_clock_stops_counting_once_the_window_has_room() {
    let (broker, options) = (
        TestBroker::shared(Kind::Kafka).await,
        Options::quiet(Generation::Current),
    );
    let mut rig = Rig::new(broker, options, |_, setup: Setup| {
        setup.set("outbound.window", 2)
    })
    .await;
    let people = rig.people(1);
    rig.publish_numbered(&people, 0..6).await;
    rig.assert_dealt(&people, 6).await;
    tokio::time::sleep(Duration::from_millis(1500)).await;

    let config = BrokerConfig::from_url(&rig.broker.url, &rig.broker.prefix).unwrap();
    let command = act("typing", &people[0]).to_string();
    let record = FutureRecord::to(config.destinations.commands.name()).payload(command.as_str());
    let a_minute_ago = jiff::Timestamp::now().as_millisecond() - 60_000;
    Client::of(&config)
        .send(record.timestamp(a_minute_ago))
        .await;
    assert_eq!(rig.results(7).await[6]["status"], "sent");
}
