//! `request` commands: repeated only where that is safe, and bounded in time and memory.

use relay_bridge::sim::{Conversation, Effect, Fault, Generation, Injected, Options, Route, Sim};
use serde_json::{Value, json};

use super::testbed::{OutboundTestbed, text, texts, wait_hits, wait_text, with};
use super::volume::is_full_size;
use crate::support::{
    Bridge, BridgeSetup, Kind, TEST_TIMEOUT, TestBroker, eventually, on_every_broker,
};

on_every_broker!(
    a_successor_repeats_only_a_request_that_was_refused,
    large_answers_stay_within_the_memory_budget,
);

fn post(path: &str, body: Value) -> Value {
    json!({"action": "request", "method": "POST", "path": path, "body": body})
}

fn upload(filename: &str) -> Value {
    let file = json!({"filename": filename, "content_type": "image/png", "size_bytes": 3});
    post("/v1/attachments", file)
}

/// Its route takes no key.
pub fn voice_memo(person: &Conversation) -> Value {
    let path = format!("/v1/chats/{}/voicememo", person.id());
    let request = post(&path, json!({"attachment_id": person.id()}));
    with(request, json!({"conversation_id": person.id()}))
}

pub async fn allowing_every_write(kind: Kind) -> OutboundTestbed {
    allowing_every_write_on(kind, Generation::Current).await
}

async fn allowing_every_write_on(kind: Kind, generation: Generation) -> OutboundTestbed {
    let routes = "POST /v1/attachments, POST /v1/messages/*/*, POST /v1/conversations/*/*, \
                  POST /v1/chats/*/*, PUT /v1/chats/*/*, DELETE /v1/chats/*/*";
    let allow = |_: &Sim, setup: BridgeSetup| setup.set("outbound.allow", routes);
    OutboundTestbed::new(TestBroker::shared(kind).await, Options::quiet(generation), allow).await
}

/// The first request about this person meets `effect`. The rest succeed, even on a route that the
/// simulator lacks.
fn at_first(bed: &OutboundTestbed, name: &str, effect: Effect) -> (Conversation, Injected) {
    let person = bed.agent.conversation(name);
    let fault = |effect| Fault::new(Route::Any, effect).conversation(&person);
    let first = bed.sim.inject(fault(effect).times(1));
    bed.sim.inject(fault(Effect::body(202, "{}")));
    (person, first)
}

/// How many requests had `words` in their body.
fn attempts(bed: &OutboundTestbed, words: &str) -> usize {
    let mut requests = bed.sim.requests();
    requests.retain(|request| String::from_utf8_lossy(&request.body).contains(words));
    requests.len()
}

#[tokio::test]
async fn a_request_that_is_safe_to_repeat_is_retried() {
    let current = [
        "PUT /v1/chats/ID/activity",
        "DELETE /v1/chats/ID/activity",
        "POST /v1/chats/ID/typing",
        "DELETE /v1/chats/ID/typing",
        "POST /v1/chats/ID/read",
        "POST /v1/messages/ID/reactions",
        "POST /v1/attachments",
    ];
    let earlier = [
        "POST /v1/conversations/ID/typing",
        "POST /v1/conversations/ID/read",
        "POST /v1/conversations/ID/delivered",
        "POST /v1/conversations/ID/responding",
        "POST /v1/messages/ID/reactions",
    ];
    for (generation, routes) in [
        (Generation::Current, &current[..]),
        (Generation::Cursor, &earlier),
        (Generation::After, &earlier),
    ] {
        let mut bed = allowing_every_write_on(Kind::Sqlite, generation).await;
        bed.performed(text(&bed.agent.conversation("ana"), "hi")).await;
        bed.sim.inject(Fault::new(Route::Any, Effect::status(503)));
        for route in routes {
            let (method, path) = route.split_once(' ').unwrap();
            let request = with(post(path, json!({"is": route})), json!({"method": method}));
            bed.commands.publish([&request]).await;
        }
        eventually("a second attempt at each", TEST_TIMEOUT, async || {
            routes.iter().all(|route| attempts(&bed, route) > 1)
        })
        .await;
    }
}

#[tokio::test]
async fn slow_requests_hold_up_no_other() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let (slow, other) = (bed.agent.conversation("bo"), bed.agent.conversation("ana"));
    let get = |person: &Conversation| json!({"action": "request", "path": format!("/v1/chats/{}", person.id())});
    bed.sim.inject(Fault::new(Route::Chats, Effect::Hang).conversation(&slow));
    bed.commands.publish(vec![&get(&slow); 100]).await;
    bed.performed(get(&other)).await;
    let retries = bed.bridge.get("/metrics").await.unwrap().1;
    let mut retries = retries.lines().filter(|line| line.contains("command_retries_total{"));
    assert!(retries.all(|line| line.ends_with(" 0")), "a slow one timed out first");
}

#[tokio::test]
async fn a_request_without_a_key_is_retried_only_after_proof_that_nothing_was_done() {
    let mut bed = allowing_every_write(Kind::Sqlite).await;
    for (name, effect) in [
        ("lost", Effect::LoseResponse),
        ("failed", Effect::status(500)),
        ("gateway", Effect::Html(504)),
    ] {
        let (person, _) = at_first(&bed, name, effect);
        assert_eq!(bed.refused(voice_memo(&person)).await, "in_doubt");
        assert_eq!(attempts(&bed, person.id()), 1);
    }

    let (person, _) = at_first(&bed, "limited", Effect::status(429));
    bed.performed(voice_memo(&person)).await;
    assert_eq!(attempts(&bed, person.id()), 2);

    bed.sim.go_down().await.unwrap();
    bed.bridge.wait_not_ready("").await;
    bed.commands.publish([&voice_memo(&person)]).await;
    eventually("a retry", TEST_TIMEOUT, async || {
        let (_, metrics) = bed.bridge.get("/metrics").await.unwrap();
        let mut retries = metrics.lines().filter(|line| line.contains("command_retries_total{"));
        retries.any(|line| !line.ends_with(" 1") && !line.ends_with(" 0"))
    })
    .await;
    bed.sim.come_back().unwrap();
    assert_eq!(bed.results(5).await[4]["status"], "sent");
}

async fn a_successor_repeats_only_a_request_that_was_refused(kind: Kind) {
    let mut bed = allowing_every_write(kind).await;
    let (limited, refusal) = at_first(&bed, "limited", Effect::retry_after(429, 25));
    bed.commands.publish([&voice_memo(&limited)]).await;
    wait_hits(&refusal, 1).await;
    // It is counted once the broker knows that nothing was done.
    eventually("the refusal", TEST_TIMEOUT, async || {
        let (_, metrics) = bed.bridge.get("/metrics").await.unwrap();
        metrics.lines().any(|line| line.contains("rate_limited_total{") && line.ends_with(" 1"))
    })
    .await;
    let (unanswered, in_flight) = at_first(&bed, "unanswered", Effect::Hang);
    bed.commands.publish([&voice_memo(&unanswered)]).await;
    wait_hits(&in_flight, 1).await;

    bed.bridge.kill();
    bed.bridge.restart();
    let results = bed.results(2).await;
    let of = |person: &Conversation| {
        let mut results = results.iter();
        results.find(|it| it["conversation_id"] == person.id()).unwrap()
    };
    assert_eq!(of(&limited)["status"], "sent");
    assert_eq!(of(&unanswered)["error"]["code"], "in_doubt");
    assert_eq!(attempts(&bed, unanswered.id()), 1);
    bed.performed(voice_memo(&unanswered)).await;
}

#[tokio::test]
async fn a_request_to_a_route_with_a_key_is_repeated_under_its_own_or_the_bridges() {
    for generation in [Generation::Current, Generation::Cursor, Generation::After] {
        let allow = |_: &Sim, setup: BridgeSetup| {
            let routes = "POST /v1/messages, POST /v1/chats/*/messages, POST /v1/attachments";
            setup.set("outbound.allow", routes)
        };
        let broker = TestBroker::shared(Kind::Sqlite).await;
        let mut bed = OutboundTestbed::new(broker, Options::quiet(generation), allow).await;
        let person = bed.agent.conversation("ana");
        let parts = json!([{"type": "text", "value": "Hi", "text": "Hi"}]);
        let flat = json!({"conversation_id": person.id(), "chat_id": person.id(), "parts": parts});
        let in_chat = |message| {
            post(&format!("/v1/chats/{}/messages", person.id()), json!({"message": message}))
        };
        let commands = match generation {
            Generation::Current => vec![
                in_chat(json!({"parts": parts, "idempotency_key": "own"})),
                in_chat(json!({"parts": parts})),
            ],
            Generation::Cursor => vec![post("/v1/messages", flat)],
            Generation::After => {
                let id = json!({"message_id": "msg_01k1aaaaaaaaaaaaaaaaaaaaa1"});
                vec![post("/v1/messages", with(flat, id))]
            }
        };
        for command in &commands {
            bed.sim.inject(Fault::new(Route::Send, Effect::LoseResponse).times(1));
            bed.performed(command).await;
        }
        assert_eq!(texts(&person).len(), commands.len());
    }
}

#[tokio::test]
async fn an_upload_is_refused_where_its_body_would_be_the_file() {
    for generation in [Generation::Cursor, Generation::After] {
        let mut bed = OutboundTestbed::against(Options::quiet(generation)).await;
        assert_eq!(bed.refused(upload("a.png")).await, "unsupported");
        assert_eq!(attempts(&bed, "a.png"), 0);
    }
}

#[tokio::test]
async fn a_request_that_keeps_failing_frees_its_conversation() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let person = bed.agent.conversation("ana");
    let path = format!("/v1/chats/{}", person.id());
    let request = json!({"action": "request", "conversation_id": person.id(), "path": path});
    let failing = |effect| Fault::new(Route::Chats, effect).conversation(&person);
    bed.sim.inject(failing(Effect::status(503)).times(2));
    bed.sim.inject(failing(Effect::retry_after(503, 30)));
    bed.commands.publish([&request, &text(&person, "reply")]).await;
    wait_text(&person, "reply").await;
    assert_eq!(bed.results(2).await[0]["error"]["code"], "3006");
}

/// Over the broker's size limit, the result is `too_large`.
async fn large_answers_stay_within_the_memory_budget(kind: Kind) {
    let count = if is_full_size() { 1000 } else { 100 };
    let mut bed = OutboundTestbed::start(kind).await;
    let (reader, person) = (bed.agent.conversation("bo"), bed.agent.conversation("ana"));
    for (size, share) in [(1, 0.25), (2, 0.33), (3, 0.5), (4, 1.0)] {
        let answer = Effect::body(200, format!(r#"["{}"]"#, "x".repeat(size * 990_000)));
        let fault = Fault::new(Route::History, answer).conversation(&reader);
        bed.sim.inject(fault.share(share));
    }
    assert!(bed.bridge.terminate().await.success());
    let request =
        json!({"action": "request", "path": format!("/v1/chats/{}/messages", reader.id())});
    bed.commands.publish(vec![&request; count]).await;
    bed.commands.publish([&text(&person, "reply")]).await;

    bed.bridge.restart();
    wait_text(&person, "reply").await;
    let waiting = async |bridge: &Bridge| bridge.status().await["commands_waiting"].as_u64();
    let overtaken = waiting(&bed.bridge).await;
    eventually("half of the answers", TEST_TIMEOUT * 5, async || {
        waiting(&bed.bridge).await.is_some_and(|left| left <= count as u64 / 2)
    })
    .await;
    let before = bed.bridge.process.peak_memory_mib();
    bed.bridge.kill();
    bed.bridge.restart();
    bed.commands.publish([&text(&person, "later")]).await;
    wait_text(&person, "later").await;
    eventually("every answer", TEST_TIMEOUT * 5, async || waiting(&bed.bridge).await == Some(0))
        .await;

    let after = bed.bridge.process.peak_memory_mib();
    println!("{kind:?}: {before} MiB, {after} after a kill; the reply overtook {overtaken:?}");
    assert!(before.max(after) < 156, "inbound needs the rest of 256 MiB");
}
