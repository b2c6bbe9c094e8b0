//! More commands wait than the window holds, so the bridge parks them in the broker.

use std::collections::HashSet;

use relay_bridge::sim::{Conversation, Effect, Fault, Route};
use serde_json::{Value, json};

use super::testbed::{OutboundTestbed, UNANSWERED, text, texts, wait_hits, wait_text, with};
use crate::contract::removals::remove_first;
use crate::rabbitmq::client::connect;
use crate::support::{Kind, TEST_TIMEOUT, TestBroker, Testbed, Topic, eventually, on_every_broker};

const WINDOW: usize = 40;

on_every_broker!(
    the_bridge_reads_past_its_window_and_counts_by_agent,
    parked_commands_outlast_two_kills,
    a_kill_brings_no_cancelled_command_back,
);

async fn start(kind: Kind) -> OutboundTestbed {
    OutboundTestbed::with_window(TestBroker::shared(kind).await, WINDOW).await
}

async fn the_bridge_reads_past_its_window_and_counts_by_agent(kind: Kind) {
    let bed = Testbed::on(kind).await.with_agents(2).unpaced();
    let bridge = bed.setup.clone().set("outbound.window", WINDOW).lead().await;
    let mut commands = Topic::open(&bed.broker, "outbound").await;
    let mut answered = Vec::new();
    for (agent, count) in bed.sim.agents().iter().zip([500, 7]) {
        let (stalled, other) = (agent.conversation("stalled"), agent.conversation("other"));
        bed.sim.inject(Fault::new(Route::Send, Effect::Hang).conversation(&stalled));
        let command = |person| with(text(person, "hi"), json!({"agent": agent.handle()}));
        commands.publish(&vec![command(&stalled); count]).await;
        commands.publish([&command(&other)]).await;
        answered.push(other);
    }
    for person in &answered {
        wait_text(person, "hi").await;
    }

    let status = eventually("the true counts", TEST_TIMEOUT, async || {
        let status = bridge.status().await;
        let parts = [&status["by_agent"]["agent-1"], &status["by_agent"]["agent-2"], &status];
        let is_true = parts.map(|part| &part["commands_waiting"]) == [500, 7, 507];
        if is_true { Ok(status) } else { Err(status) }
    })
    .await;
    assert!(status["commands_parked"].as_u64() >= Some(507 - WINDOW as u64), "{status}");
    assert!(status["by_agent"]["agent-1"]["oldest_command_seconds"].as_f64() > Some(0.0));
}

async fn parked_commands_outlast_two_kills(kind: Kind) {
    let mut bed = start(kind).await;
    bed.has_id = |number| number % 3 == 0;
    let (people, reader) = (bed.people(5), bed.agent.conversation("reader"));
    let in_flight = bed.sim.inject(Fault::new(Route::Send, UNANSWERED));
    // Each takes more than one blob.
    let long_texts = ["a", "b"]
        .map(|letter| String::from_iter((0..6_000).map(|word| format!("{letter}{word:099} "))));
    bed.commands.publish(&long_texts.each_ref().map(|words| text(&reader, words))).await;
    bed.publish_numbered(&people, 0..300).await;
    bed.wait_holding(302).await;
    bed.bridge.wait_metric("commands_parked", (302 - WINDOW) as u32).await;
    bed.bridge.kill();

    // The second leader dies with some pages done, and others half done.
    in_flight.clear();
    let in_flight = bed.sim.inject(Fault::new(Route::Send, UNANSWERED).after(200));
    bed.publish_numbered(&people, 300..400).await;
    bed.bridge.restart();
    wait_hits(&in_flight, 1).await;
    bed.bridge.kill();
    in_flight.clear();
    bed.bridge.restart();

    bed.assert_dealt(&people, 400).await;
    bed.commands.publish([&text(&reader, "end")]).await;
    wait_text(&reader, "end").await;
    let (sent, commanded) = (texts(&reader).join(" "), long_texts.concat() + "end");
    assert!(sent.split_whitespace().eq(commanded.split_whitespace()));
    bed.wait_holding(0).await;
    assert!(bed.dead_letters().await.is_empty());
}

fn labelled(person: &Conversation, label: &str, batch: Option<&str>) -> Value {
    with(text(person, label), json!({"correlation_id": label, "batch": batch}))
}

/// The distinct correlation ids of the commands that were cancelled. It leaves out the one that is
/// in flight at the kill, which a redelivered cancel may end.
fn cancelled(results: &[Value]) -> HashSet<&str> {
    let results = results.iter().filter(|result| result["error"]["code"] == "cancelled");
    let labels = results.map(|result| result["correlation_id"].as_str().unwrap());
    labels.filter(|label| *label != "bo-0").collect()
}

async fn a_kill_brings_no_cancelled_command_back(kind: Kind) {
    let mut bed = start(kind).await;
    let (ana, bo) = (bed.agent.conversation("ana"), bed.agent.conversation("bo"));
    let hang = bed.sim.inject(Fault::new(Route::Send, Effect::Hang));
    // The first of each queue starts, so the cancels spare it.
    bed.commands.publish(&[labelled(&ana, "news", Some("news")), text(&ana, "unmarked")]).await;
    let sale = (0..200).map(|number| labelled(&ana, &format!("sale-{number}"), Some("sale")));
    bed.commands.publish(&Vec::from_iter(sale)).await;
    let others = (0..100).map(|number| labelled(&bo, &format!("bo-{number}"), None));
    bed.commands.publish(&Vec::from_iter(others)).await;
    wait_hits(&hang, 3).await;

    let cancels = [
        json!({"action": "cancel", "conversation_id": bo.id(), "correlation_id": "bo"}),
        json!({"action": "cancel", "batch": "sale", "correlation_id": "sale"}),
    ];
    bed.commands.publish(&cancels).await;
    let count = |results: &[Value], label: &str| {
        let result = results.iter().find(|result| result["correlation_id"] == label)?;
        result["response"]["cancelled"].as_u64()
    };
    let counts = |results: &[Value]| [count(results, "bo"), count(results, "sale")];
    let results = bed.results_until(|all| !counts(all).contains(&None)).await;
    assert_eq!(counts(results), [Some(99), Some(200)]);
    bed.bridge.kill();

    hang.clear();
    bed.commands.publish(&[labelled(&ana, "later", Some("sale")), text(&bo, "later")]).await;
    bed.bridge.restart();
    wait_text(&ana, "later").await;
    wait_text(&bo, "later").await;
    let total = 2 + 200 + 100 + 2 + 2;
    bed.results_until(|all| all.len() >= total && cancelled(all).len() == 299).await;
    bed.wait_holding(0).await;
    let results = bed.results(total).await;
    assert!(results.len() == total || kind == Kind::RabbitMq, "{}", results.len());
    assert_eq!(cancelled(results).len(), 299);
    let mut sent = [texts(&ana), texts(&bo)].concat();
    sent.retain(|text| text != "bo-0");
    sent.sort();
    assert_eq!(sent, ["later", "later", "news", "unmarked"]);
    assert!(bed.dead_letters().await.is_empty());
}

/// Kafka commits only a prefix, so a command left in its log would bring all later ones back.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn nothing_is_repeated_when_results_expire_while_earlier_commands_wait() {
    let mut bed = start(Kind::Kafka).await;
    let (people, slow) = (bed.people(2), bed.agent.conversation("slow"));
    let stall = bed.fail_sends_to(&slow, Effect::retry_after(429, 3600));
    // The first few stay unfinished, so that a page has both them and finished commands.
    bed.commands.publish(&vec![text(&slow, "waits"); WINDOW / 2 - 1]).await;
    bed.publish_numbered(&people, 0..30).await;
    bed.assert_dealt(&people, 30).await;
    bed.wait_holding(WINDOW / 2 - 1).await;
    assert!(bed.bridge.terminate().await.success());
    let results = format!("{}.results", bed.broker.prefix);
    remove_first(Kind::Kafka, &bed.broker.url, &results, 30).await;

    stall.clear();
    bed.bridge.restart();
    for person in people.iter().chain([&slow]) {
        bed.commands.publish([&text(person, "last")]).await;
        wait_text(person, "last").await;
    }
    let total = 30 + WINDOW / 2 - 1 + 3;
    bed.results(total).await;
    bed.wait_holding(0).await;
    assert_eq!((bed.results(total).await.len(), bed.agent.counts().sent), (total, total));
}

#[tokio::test]
async fn a_cancel_or_list_waits_behind_no_backlog_even_if_it_is_refused() {
    let mut bed = start(Kind::Sqlite).await;
    let person = bed.agent.conversation("ana");
    let stall = bed.fail_sends_to(&person, Effect::retry_after(429, 3600));
    bed.commands.publish(&vec![text(&person, "again"); 100]).await;
    wait_hits(&stall, 1).await;
    let about = |fields| with(json!({"conversation_id": person.id()}), fields);
    let misspelt = about(json!({"action": "cancel", "reason": "loop"}));
    assert_eq!(bed.refused(misspelt).await, "unknown_field");
    assert_eq!(
        bed.refused(about(json!({"action": "list", "limit": 500}))).await,
        "invalid_command"
    );

    // More than run at once, and than the window holds.
    bed.commands.publish(&vec![about(json!({"action": "list"})); 200]).await;
    let lists = &bed.results(2 + 200).await[2..];
    assert!(lists.iter().all(|list| list["response"]["cancellable"] == 99));
    assert!(bed.dead_letters().await.is_empty());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn a_purged_backlog_is_reported_and_sending_goes_on() {
    let mut bed = start(Kind::RabbitMq).await;
    let people = bed.people(1);
    let stall = bed.fail_sends_to(&people[0], Effect::retry_after(429, 3600));
    bed.publish_numbered(&people, 0..4000).await;
    bed.wait_holding(4000).await;
    assert!(bed.bridge.terminate().await.success());
    let client = connect(&bed.broker.url).await;
    let queue = format!("{}.backlog", bed.broker.prefix);
    assert!(client.queue_purge(queue.as_str().into(), Default::default()).await.unwrap() >= 99);

    stall.clear();
    bed.bridge.restart();
    bed.commands.publish([&text(&people[0], "end")]).await;
    wait_text(&people[0], "end").await;
    let removed = bed.bridge.status().await["totals"]["commands_removed"].as_u64().unwrap();
    assert_eq!(removed as usize + texts(&people[0]).len(), 4000 + 1);
    assert!(removed as usize >= 4000 - WINDOW);
}
