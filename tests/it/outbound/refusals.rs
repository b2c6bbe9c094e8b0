//! Commands that must not be performed, and must not stand in the way either.

use relay_bridge::sim::{Effect, Fault, Generation, Options, Route, Sim};
use serde_json::json;

use super::testbed::{OutboundTestbed, text, texts, wait_hits, with};
use crate::support::{BridgeSetup, Kind, TEST_TIMEOUT, TestBroker, eventually, on_every_broker};

on_every_broker!(a_bad_command_is_a_dead_letter_and_the_next_is_sent);

async fn a_bad_command_is_a_dead_letter_and_the_next_is_sent(kind: Kind) {
    let mut bed = OutboundTestbed::start(kind).await;
    let person = bed.agent.conversation("ana");
    let plus = |fields| with(text(&person, "x"), fields).to_string();
    let bad = [
        ("not JSON\r\n".to_owned(), "invalid_json", "JSON object"),
        (String::new(), "invalid_json", "JSON object"),
        (plus(json!({"replyTo": {}})), "unknown_field", "reply_to"),
        (plus(json!({"expires_at": "2020-01-01T00:00:00Z"})), "expired", "2020"),
        (plus(json!({"agent": "nobody"})), "unknown_agent", "nobody"),
        (plus(json!({"conversation_id": "gone"})), "2001", "404"),
        // Quoted in full, this value would make a result larger than a broker takes.
        (plus(json!({"silent": "\u{7f}".repeat(400_000)})), "invalid_command", "silent"),
    ];
    for (body, code, _) in &bad {
        assert_eq!(bed.refused(body).await, *code);
    }
    assert_eq!(bed.refused(json!({"action": "typing", "chat_id": "gone"})).await, "2001");
    bed.performed(text(&person, "good")).await;
    assert_eq!(texts(&person), ["good"]);

    let letters = bed.dead_letters().await;
    assert_eq!(letters.len(), bad.len());
    for (body, code, words) in bad {
        let letter = letters.iter().find(|letter| letter.body == body).unwrap();
        // NATS carries header values percent-encoded.
        let reason = letter.headers["bridge-reason"].replace("%20", " ");
        assert!(reason.contains(words), "{reason}");
        assert_eq!(letter.headers["bridge-code"], code);
        assert!(letter.headers["bridge-key"].starts_with("rb-"));
    }
}

#[tokio::test]
async fn a_request_reaches_only_what_is_allowed_and_never_events_or_webhooks() {
    let broker = TestBroker::shared(Kind::Sqlite).await;
    let allow =
        |_: &Sim, setup: BridgeSetup| setup.set("outbound.allow", "GET /v1/me, GET /v1/chats/*");
    let mut bed = OutboundTestbed::new(broker, Options::quiet(Generation::Current), allow).await;
    let request = |method, path| json!({"action": "request", "method": method, "path": path});
    for (method, path, code) in [
        ("POST", "/v1/chats?marked", "not_allowed"),
        ("GET", "/v1/chats/1/messages?marked", "not_allowed"),
        ("GET", "/v1/events?marked", "not_allowed"),
        ("GET", "/v1/WebSocket?marked", "not_allowed"),
        ("GET", "/v1/webhook-subscriptions?marked", "not_allowed"),
        ("GET", "/v1/chats/..%2Fevents?marked", "invalid_command"),
        ("GET", "/v1/chats/..?marked", "invalid_command"),
    ] {
        assert_eq!(bed.refused(request(method, path)).await, code, "{path}");
    }
    assert!(bed.sim.requests().iter().all(|it| it.query != "marked"));
    let me = bed.performed(request("get", "/v1/me")).await;
    assert_eq!(me["response"]["id"], bed.agent.id());
}

#[tokio::test]
async fn by_default_a_request_may_ask_for_an_upload_but_not_send() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let post = |path: &str, body| json!({"action": "request", "method": "POST", "path": path, "body": body});
    let file = json!({"filename": "a.png", "content_type": "image/png", "size_bytes": 3});
    let upload = bed.performed(post("/v1/attachments", file)).await;
    assert!(upload["response"]["upload_url"].is_string());
    assert_eq!(bed.refused(post("/v1/messages", json!({}))).await, "not_allowed");
}

#[tokio::test]
async fn a_request_that_gets_a_page_fails_alone() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    for status in [200, 404] {
        bed.sim.inject(Fault::new(Route::Chats, Effect::Html(status)).times(1));
        let code = bed.refused(json!({"action": "request", "path": "/v1/chats"})).await;
        assert_eq!(code, "relay_error");
    }
    assert_eq!(bed.bridge.status().await["ready"], true);
}

#[tokio::test]
async fn a_command_that_expires_while_relay_refuses_it_frees_its_queue() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let person = bed.agent.conversation("ana");
    let limited = bed.fail_sends_to(&person, Effect::retry_after(429, 3600));
    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(3);
    let stale = with(text(&person, "stale"), json!({"expires_at": soon.to_string()}));
    assert_eq!(bed.refused(stale).await, "expired");
    limited.clear();
    bed.performed(text(&person, "fresh")).await;
    assert_eq!(texts(&person), ["fresh"]);
}

#[tokio::test]
async fn a_revoked_token_an_outage_and_a_firewall_make_no_dead_letter_and_lose_nothing() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let people = bed.people(3);
    bed.agent.revoke_token();
    bed.publish_numbered(&people, 0..6).await;
    eventually("a refused send", TEST_TIMEOUT, async || {
        let mut requests = bed.sim.requests().into_iter();
        requests.any(|it| it.route == Some(Route::Send) && it.status == Some(401))
    })
    .await;
    bed.bridge.wait_not_ready("").await;
    bed.agent.restore_token();
    bed.assert_dealt(&people, 6).await;

    bed.sim.go_down().await.unwrap();
    bed.publish_numbered(&people, 6..12).await;
    bed.wait_holding(6).await;
    let firewall = bed.sim.inject(Fault::new(Route::Send, Effect::Html(403)).times(3));
    bed.sim.come_back().unwrap();
    wait_hits(&firewall, 3).await;
    bed.assert_dealt(&people, 12).await;
    assert!(bed.dead_letters().await.is_empty());
}

#[tokio::test]
async fn an_agent_is_ready_again_once_the_command_that_a_firewall_refused_has_expired() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let person = bed.agent.conversation("ana");
    bed.fail_sends_to(&person, Effect::Html(403));
    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(3);
    let command = with(text(&person, "x"), json!({"expires_at": soon.to_string()}));
    bed.commands.publish([&command]).await;
    bed.bridge.wait_not_ready("403").await;
    assert_eq!(bed.results(1).await[0]["error"]["code"], "expired");
    bed.bridge.wait_role("leader").await;
    assert_eq!(bed.bridge.status().await["agents"][0]["sending"]["state"], "working");
}
