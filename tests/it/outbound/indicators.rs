//! Typing and read are best effort, and never stand in a reply's way for long.

use std::time::Duration;

use rdkafka::producer::FutureRecord;
use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::sim::{Conversation, Effect, Fault, Generation, Options, Route};
use serde_json::{Value, json};

use super::testbed::{OutboundTestbed, text, wait_hits, wait_text, with};
use crate::kafka::client::Client;
use crate::support::tools::{run_blocking, stdout_of};
use crate::support::{Kind, TestBroker, on_every_broker};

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

fn performed(bed: &OutboundTestbed) -> Vec<&'static str> {
    bed.agent.actions().iter().map(|it| it.name).collect()
}

#[tokio::test]
async fn an_indicator_that_fails_or_hangs_is_given_up_and_the_reply_follows() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let effects =
        [Effect::status(500), Effect::Hang, Effect::retry_after(429, 3600), Effect::Html(403)];
    let people = bed.people(effects.len());
    for (person, effect) in people.iter().zip(effects) {
        for route in [Route::Typing, Route::Read] {
            bed.sim.inject(Fault::new(route, effect.clone()).conversation(person));
        }
        let commands = [act("read", person), act("typing", person), text(person, "reply")];
        bed.commands.publish(&commands).await;
    }
    assert_eq!(codes(bed.results(12).await), ["expired"; 8]);
    assert_eq!(bed.agent.counts().sent, 4);
    assert!(bed.dead_letters().await.is_empty());
    assert!(!bed.bridge.log().contains("sending has stopped"));
}

#[tokio::test]
async fn only_the_newest_indicator_of_each_kind_is_performed() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let person = bed.agent.conversation("ana");
    let hang = bed.fail_sends_to(&person, Effect::Hang);
    bed.commands.publish([&text(&person, "first")]).await;
    wait_hits(&hang, 1).await;
    let actions = ["typing", "read", "typing", "read", "stop_typing"];
    (bed.commands.publish(&actions.map(|action| act(action, &person)))).await;
    bed.wait_holding(6).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    hang.clear();
    assert_eq!(codes(bed.results(6).await), ["superseded"; 3]);
    assert_eq!(performed(&bed), ["read", "stop_typing"]);
}

#[tokio::test]
async fn no_indicator_goes_out_after_an_outage() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let person = bed.agent.conversation("ana");
    bed.sim.go_down().await.unwrap();
    bed.commands.publish([&text(&person, "first")]).await;
    let indicators = ["typing", "read"].map(|action| act(action, &person));
    bed.commands.publish(indicators.iter().cycle().take(480)).await;
    bed.commands.publish([&text(&person, "reply")]).await;
    bed.wait_holding(482).await;
    tokio::time::sleep(A_WHILE).await;
    bed.sim.come_back().unwrap();
    assert_eq!(codes(bed.results(482).await).len(), 480);
    assert_eq!((bed.agent.counts().sent, bed.agent.counts().actions), (2, 0));
}

async fn indicators_that_waited_for_a_restart_are_dropped(kind: Kind) {
    let mut bed = OutboundTestbed::start(kind).await;
    let person = bed.agent.conversation("ana");
    assert!(bed.bridge.terminate().await.success());
    let commands = [act("read", &person), act("typing", &person), text(&person, "reply")];
    bed.commands.publish(&commands).await;
    tokio::time::sleep(A_WHILE).await;
    bed.bridge.restart();
    wait_text(&person, "reply").await;
    assert_eq!(codes(bed.results(3).await), ["expired"; 2]);
    assert_eq!(bed.agent.counts().actions, 0);
    bed.performed(act("typing", &person)).await;
}

#[tokio::test]
async fn read_and_stop_typing_outlast_the_pacing_of_the_messages_before_them() {
    let mut options = Options::quiet(Generation::Current);
    options.rate_limits = true;
    let mut bed = OutboundTestbed::against(options).await;
    let person = bed.agent.conversation("ana");
    let mut commands = vec![text(&person, "piece"); 11];
    commands.extend(["read", "stop_typing"].map(|action| act(action, &person)));
    bed.commands.publish(&commands).await;
    assert_eq!(codes(bed.results(13).await), [""; 0]);
    assert_eq!(performed(&bed), ["read", "stop_typing"]);
}

#[tokio::test]
async fn a_bots_usual_sequence_is_performed_whole() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let person = bed.agent.conversation("ana");
    let mut commands = ["read", "typing", "stop_typing"].map(|it| act(it, &person)).to_vec();
    commands.insert(2, text(&person, "reply"));
    bed.commands.publish(&commands).await;
    assert_eq!(codes(bed.results(4).await), [""; 0]);
    assert_eq!(performed(&bed), ["read", "typing", "stop_typing"]);
}

#[tokio::test]
async fn a_dropped_indicator_fails_neither_send_nor_the_count() {
    let bed = OutboundTestbed::start(Kind::Sqlite).await;
    let person = bed.agent.conversation("ana");
    bed.sim.inject(Fault::new(Route::Typing, Effect::retry_after(429, 60)));
    let arguments = ["send", "--action", "typing", "--conversation", person.id()];
    let mut send = bed.setup.command(&arguments);
    let printed = run_blocking(move || stdout_of(&mut send)).await;
    assert!(printed.contains("expired"), "{printed}");
    bed.wait_holding(0).await;
    assert_eq!(bed.bridge.status().await["totals"]["commands_failed"], 0);
}

/// Had the first waited out its time, the second would have had none left.
#[tokio::test]
async fn an_indicator_that_may_not_be_retried_in_time_fails_at_once() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let person = bed.agent.conversation("ana");
    bed.sim.inject(Fault::new(Route::Typing, Effect::retry_after(429, 60)));
    bed.sim.inject(Fault::new(Route::Read, Effect::status(500)).times(1));
    let commands = ["typing", "read"].map(|action| act(action, &person));
    bed.commands.publish(&commands).await;
    assert_eq!(codes(bed.results(2).await), ["expired"]);
    assert_eq!(performed(&bed), ["read"]);
}

#[tokio::test]
async fn a_read_does_not_supersede_one_of_another_message() {
    let mut bed = OutboundTestbed::against(Options::quiet(Generation::Cursor)).await;
    let person = bed.agent.conversation("ana");
    let sent = async |bed: &mut OutboundTestbed| {
        bed.performed(text(&person, "hi")).await["message_ids"][0].take()
    };
    let (older, newer) = (sent(&mut bed).await, sent(&mut bed).await);
    bed.fail_sends_to(&person, Effect::Delay(Duration::from_millis(1500)));
    let read = |id| with(act("read", &person), json!({"message_id": id}));
    let commands = [text(&person, "slow"), read(&newer), read(&older)];
    bed.commands.publish(&commands).await;
    assert_eq!(codes(bed.results(5).await), [""; 0]);
    assert_eq!(performed(&bed), ["read"; 2]);
}

#[tokio::test]
async fn an_indicator_is_performed_while_a_backlog_larger_than_the_window_waits() {
    let mut bed = OutboundTestbed::with_window(TestBroker::shared(Kind::Sqlite).await, 8).await;
    let (people, person) = (bed.people(1), bed.agent.conversation("ana"));
    bed.fail_sends_to(&people[0], Effect::Hang);
    bed.publish_numbered(&people, 0..50).await;
    bed.wait_holding(50).await;
    bed.performed(act("typing", &person)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn a_producers_slow_clock_stops_counting_once_the_window_has_room() {
    let mut bed = OutboundTestbed::with_window(TestBroker::shared(Kind::Kafka).await, 2).await;
    let people = bed.people(1);
    bed.publish_numbered(&people, 0..6).await;
    bed.assert_dealt(&people, 6).await;
    tokio::time::sleep(Duration::from_millis(1500)).await;

    let config = BrokerConfig::from_url(&bed.broker.url, &bed.broker.prefix).unwrap();
    let command = act("typing", &people[0]).to_string();
    let record = FutureRecord::to(config.destinations.commands.name()).payload(command.as_str());
    let a_minute_ago = jiff::Timestamp::now().as_millisecond() - 60_000;
    Client::of(&config).send(record.timestamp(a_minute_ago)).await;
    assert_eq!(bed.results(7).await[6]["status"], "sent");
}
