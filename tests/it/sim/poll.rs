//! The long polls of `cursor` and `after`.

use relay_bridge::sim::Generation::{After, Current, Cursor};
use serde_json::{Value, json};

use super::client::{Client, refusal};
use crate::support::TEST_TIMEOUT;

#[tokio::test]
async fn the_three_probes_tell_the_api_versions_apart_and_touch_nothing() {
    for (version, expected) in
        [(Current, [200, 404, 404]), (Cursor, [404, 200, 422]), (After, [404, 200, 200])]
    {
        let client = Client::quiet(version);
        client.agent.conversation("person").say("a");
        let mut statuses = Vec::new();
        for path in ["/v1/webhook-subscriptions", "/v1/agents/me", "/v1/events?after=2147483647"] {
            statuses.push(client.get(path).await.0);
        }
        assert_eq!(statuses, expected);
        let counts = client.agent.counts();
        assert_eq!((counts.delivered, counts.pending()), (0, 1));
    }
}

#[tokio::test]
async fn a_page_holds_the_exact_bytes_and_is_acknowledged_by_the_next_poll() {
    let client = Client::quiet(Cursor);
    let event = client.agent.conversation("person").say("a");
    let rewritten = serde_json::from_slice::<Value>(&event.body).unwrap().to_string();
    assert_ne!(rewritten.as_bytes(), event.body);

    let page =
        client.request("GET", "/v1/events?timeout=0").send().await.unwrap().bytes().await.unwrap();
    assert_eq!(page, [br#"{"events":["#, &*event.body, br#"],"next_cursor":1}"#].concat());
    assert!(!client.agent.is_acknowledged(&event));

    let (status, ahead) = client.get("/v1/events?timeout=0&cursor=2").await;
    assert_eq!((status, &ahead["error"]["details"]["highest_delivered_cursor"]), (422, &json!(1)));
    assert_eq!(
        client.get("/v1/events?timeout=0&cursor=1").await.1,
        json!({"events": [], "next_cursor": 1})
    );
    assert!(client.agent.is_acknowledged(&event));
}

#[tokio::test]
async fn a_held_poll_ends_with_an_event_a_newer_poll_or_a_webhook() {
    let client = Client::quiet(Cursor);
    let held = || client.agent.wait_until(TEST_TIMEOUT, |counts| counts.pollers == 1);
    let poll = || client.get("/v1/events?timeout=30&cursor=1");

    let (woken, _) = tokio::join!(client.get("/v1/events?timeout=30"), async {
        held().await.unwrap();
        client.agent.conversation("person").say("a")
    });
    assert_eq!(woken.1["next_cursor"], 1);

    let (evicted, _) = tokio::join!(poll(), async {
        held().await.unwrap();
        client.get("/v1/events?timeout=0&cursor=1").await
    });
    assert_eq!(refusal(evicted), "409 terminated_by_other_consumer");
    assert_eq!(client.agent.counts().most_pollers, 2);

    let (conflict, _) = tokio::join!(poll(), async {
        held().await.unwrap();
        client.post("/v1/webhooks", json!({"url": client.sim.url()})).await
    });
    assert_eq!(refusal(conflict), "409 conflict");
}

#[tokio::test]
async fn an_expired_cursor_stays_expired_until_it_is_reconciled() {
    let client = Client::quiet(Cursor);
    let chat = client.agent.conversation("person");
    chat.say("expired");
    client.agent.expire_pending();
    let fresh = chat.say("fresh");
    assert_eq!(refusal(client.get("/v1/events?timeout=0").await), "410 cursor_expired");
    assert_eq!(refusal(client.get("/v1/events?timeout=0&cursor=1").await), "422 invalid_request");

    let reconcile = |key, cursor| {
        client.post_keyed(
            "/v1/events/reconcile",
            key,
            json!({"expired_cursor": cursor, "history_reconciled": true}),
        )
    };
    assert_eq!(refusal(reconcile("first-key", 1).await), "409 conflict");
    for _ in 0..2 {
        assert_eq!(reconcile("first-key", 0).await.1["resume_cursor"], 1);
    }
    assert_eq!(refusal(reconcile("other-key", 0).await), "409 conflict");
    assert_eq!(
        client.get("/v1/events?timeout=0&cursor=1").await.1["events"][0]["event_id"],
        *fresh.id
    );
}

#[tokio::test]
async fn on_after_a_client_may_rewind_and_expiry_leaves_a_silent_hole() {
    let client = Client::quiet(After);
    let chat = client.agent.conversation("person");
    chat.say("expired");
    client.agent.expire_pending();
    chat.say("b");
    chat.say("c");
    assert_eq!(client.get("/v1/events?after=2").await.1["has_more"], false);
    let (_, page) = client.get("/v1/events?limit=1").await;
    assert_eq!(
        (&page["events"][0]["sequence"], &page["events"][0]["chat_id"]),
        (&json!(2), &json!(chat.id()))
    );
    assert_eq!((&page["latest"], &page["has_more"]), (&json!(3), &json!(true)));
}
