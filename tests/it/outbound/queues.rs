//! Conversations wait for Relay's limits and for their own earlier commands, and for nothing else.

use std::time::Duration;

use relay_bridge::sim::{Counts, Effect, Fault, Generation, Injected, Options, Route};
use serde_json::json;

use super::testbed::{OutboundTestbed, text, texts, wait_hits, with};
use crate::support::{Kind, Record, TEST_TIMEOUT, on_every_broker};

on_every_broker!(a_send_that_hangs_for_long_holds_up_no_other, equal_commands_are_two_messages);

/// The third attempt starts after 30 s, which is JetStream's default `ack_wait`.
async fn a_send_that_hangs_for_long_holds_up_no_other(kind: Kind) {
    let mut bed = OutboundTestbed::start(kind).await;
    let people = bed.people(2);
    let hang = bed.fail_sends_to(&people[0], Effect::Hang);
    bed.publish_numbered(&people, 0..7).await;
    bed.results(3).await;
    wait_hits(&hang, 3).await;

    // The broker has been idle all that time.
    bed.publish_numbered(&people, 7..8).await;
    bed.results(4).await;
    assert_eq!(texts(&people[0]), [""; 0]);
    hang.clear();
    bed.assert_dealt(&people, 8).await;
}

async fn equal_commands_are_two_messages(kind: Kind) {
    let mut bed = OutboundTestbed::start(kind).await;
    let person = bed.agent.conversation("ana");
    let plain = Record::from(&text(&person, "plain"));
    let mut blank_key = Record::from(&text(&person, "blank"));
    blank_key.headers.insert("bridge-key".into(), String::new());
    bed.commands.publish([plain.clone(), plain, blank_key.clone(), blank_key]).await;
    bed.results(4).await;
    assert_eq!(texts(&person), ["plain", "plain", "blank", "blank"]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn on_rabbitmq_the_same_id_and_body_are_one_message_with_two_results() {
    let mut bed = OutboundTestbed::start(Kind::RabbitMq).await;
    let person = bed.agent.conversation("ana");
    let command =
        |words| Record { id: Some("constant".into()), ..Record::from(&text(&person, words)) };
    bed.commands.publish(["one", "one", "two"].map(command)).await;
    assert!(bed.results(3).await.iter().all(|it| it["status"] == "sent"));
    assert_eq!(texts(&person), ["one", "two"]);
}

#[tokio::test]
async fn retry_after_is_honoured_by_that_conversation_alone() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let (parked, slowed) = (bed.agent.conversation("bo"), bed.agent.conversation("cy"));
    let parking = bed.fail_sends_to(&parked, Effect::retry_after(429, 3600));
    let limit = Fault::new(Route::Send, Effect::retry_after(429, 3));
    bed.sim.inject(limit.conversation(&slowed).times(1));
    bed.commands.publish([&text(&parked, "later")]).await;
    wait_hits(&parking, 1).await;
    bed.performed(text(&slowed, "soon")).await;

    let mut attempts = bed.sim.requests();
    attempts.retain(|request| request.path.contains(slowed.id()));
    assert!(attempts[1].received - attempts[0].received >= Duration::from_secs(3));
    assert_eq!(parking.hits(), 1);
}

#[tokio::test]
async fn an_id_in_upper_case_waits_in_the_same_queue() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let (person, other) = (bed.agent.conversation("ana"), bed.agent.conversation("bo"));
    bed.fail_sends_to(&person, Effect::retry_after(429, 3600));
    let shouted = json!({"conversation_id": person.id().to_uppercase()});
    let first = text(&person, "first");
    bed.commands.publish([&first, &with(first.clone(), shouted)]).await;
    bed.performed(text(&other, "passes")).await;
    bed.wait_holding(2).await;
}

#[tokio::test]
async fn pacing_stays_under_the_limits_of_a_conversation_and_of_an_agent() {
    let paced = async |generation, conversations, count| {
        let options = Options { rate_limits: true, ..Options::quiet(generation) };
        let mut bed = OutboundTestbed::against(options).await;
        let people = bed.people(conversations);
        bed.publish_numbered(&people, 0..count).await;
        bed.assert_dealt(&people, count).await;
        assert_eq!(bed.agent.counts().rate_limited, 0);
    };
    tokio::join!(
        paced(Generation::Current, 1, 12),
        paced(Generation::Current, 40, 320),
        paced(Generation::Cursor, 1, 35),
        paced(Generation::After, 1, 35),
    );
}

#[tokio::test]
async fn only_a_send_is_followed_before_its_result_is_stored_and_by_one_command() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let (ana, bo) = (bed.agent.conversation("ana"), bed.agent.conversation("bo"));
    let wait = |route| bed.sim.inject(Fault::new(route, Effect::Hang));
    let waits = [Route::Send, Route::Typing].map(wait);
    let typing = json!({"action": "typing", "conversation_id": bo.id()});
    let sends =
        ["1", "2", "3"].map(|words| with(text(&ana, words), json!({"correlation_id": words})));
    bed.commands.publish(&sends).await;
    bed.commands.publish([&typing, &text(&bo, "after")]).await;
    bed.wait_holding(5).await;

    let file = rusqlite::Connection::open(bed.broker.url.trim_start_matches("sqlite:")).unwrap();
    file.execute_batch("BEGIN IMMEDIATE").unwrap();
    waits.iter().for_each(Injected::clear);
    let performed = |counts: &Counts| counts.sent >= 2 && counts.actions == 1;
    bed.agent.wait_until(TEST_TIMEOUT, performed).await.unwrap();
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(texts(&ana), ["1", "2"]);
    assert_eq!(texts(&bo), [""; 0]);

    drop(file);
    let results = bed.results(5).await.iter();
    let numbers: Vec<_> = results.filter_map(|one| one["correlation_id"].as_str()).collect();
    assert_eq!(numbers, ["1", "2", "3"]);
    assert_eq!(texts(&bo), ["after"]);
}

#[tokio::test]
async fn a_result_does_not_wait_for_the_next_command_of_its_conversation() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let people = bed.people(1);
    let third = Fault::new(Route::Send, Effect::Hang).after(2);
    let hang = bed.sim.inject(third);
    bed.publish_numbered(&people, 0..4).await;
    assert_eq!(bed.results(2).await.len(), 2);
    hang.clear();
    bed.assert_dealt(&people, 4).await;
}
