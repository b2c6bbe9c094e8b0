//! Sends and reactions: idempotency keys, validation and rate limits.

use relay_bridge::sim::Generation::{After, Current, Cursor};
use relay_bridge::sim::{Options, Spelling};
use serde_json::{Value, json};

use super::client::{Client, answer, refusal, text_message};

const ULID: &str = "msg_01k1aaaaaaaaaaaaaaaaaaaaa1";

#[tokio::test]
async fn a_key_replays_its_own_request_and_refuses_any_other() {
    let client = Client::new(Options::new(Current));
    let [one, other] = ["one", "other"]
        .map(|name| format!("/v1/chats/{}/messages", client.agent.conversation(name).id()));
    let first = client.post_keyed(&one, "k", text_message("a")).await;
    assert_eq!(first.0, 202);
    assert_eq!(client.post_keyed(&one, "k", text_message("a")).await, first);
    assert_eq!(refusal(client.post_keyed(&one, "k", text_message("b")).await), "409 1005");
    assert_eq!(refusal(client.post_keyed(&other, "k", text_message("a")).await), "409 1005");

    assert_eq!(client.agent.transcript().len(), 1);
    let echo: Value = serde_json::from_slice(&client.agent.events()[0].body).unwrap();
    assert_eq!(
        (&echo["event_type"], &echo["data"]["idempotency_key"]),
        (&json!("message.sent"), &json!("k"))
    );
}

#[tokio::test]
async fn parts_are_judged_as_relay_judges_them_and_kept_as_written() {
    let client = Client::quiet(Current);
    let chat = client.agent.conversation("person");
    let path = format!("/v1/chats/{}/messages", chat.id());
    let text = |value: &str| json!({"type": "text", "value": value});
    for parts in [
        json!([]),
        json!([text("a"), text("b")]),
        json!([text(&"😀".repeat(5001))]),
        json!([{"type": "text", "text": "the older spelling"}]),
        json!([{"type": "link", "value": "https://example.com"}, text("a")]),
        json!([{"type": "data", "data": 1}]),
    ] {
        assert_eq!(
            refusal(client.post(&path, json!({"message": {"parts": parts}})).await),
            "400 1005",
            "{parts}"
        );
    }
    assert_eq!(refusal(client.post(&path, json!({"message": 1})).await), "400 1005");
    assert_eq!(
        refusal(client.post("/v1/chats/none/messages", text_message("a")).await),
        "404 2001"
    );

    let parts = r#"[ {"type":"place","latitude":1.50} ]"#;
    let request = client.request("POST", &path).header("content-type", "application/json");
    assert_eq!(answer(request.body(format!(r#"{{"message":{{"parts":{parts}}}}}"#))).await.0, 202);
    assert_eq!(chat.transcript()[0].parts.get(), parts);
}

#[tokio::test]
async fn the_eleventh_send_in_ten_seconds_is_told_when_to_come_back() {
    let client = Client::new(Options::new(Current));
    let path = format!("/v1/chats/{}/messages", client.agent.conversation("person").id());
    let sends = (0..11).map(|_| client.request("POST", &path).json(&text_message("a")).send());
    let mut refused = futures_util::future::try_join_all(sends).await.unwrap();
    refused.retain(|response| response.status() != 202);
    assert_eq!(refused.len(), 1);
    assert!(refused[0].headers().contains_key("retry-after"));
    let counts = client.agent.counts();
    assert_eq!((counts.sent, counts.rate_limited), (10, 1));
}

#[tokio::test]
async fn on_cursor_a_group_send_needs_a_key_and_uses_up_its_invocation() {
    let client = Client::quiet(Cursor);
    let group = client.agent.group("team");
    let event: Value = serde_json::from_slice(&group.say("a").body).unwrap();
    let media = json!({"type": "media", "url": "https://example.com/a.png"});
    let mut body = json!({"conversation_id": group.id(), "parts": [{"type": "text", "text": "a"}, media, media]});
    let send = |key, body: &Value| client.post_keyed("/v1/messages", key, body.clone());
    assert_eq!(refusal(send("first-key", &body).await), "403 forbidden");

    body["invocation_id"] = event["data"]["invocation_id"].clone();
    assert_eq!(refusal(send("short", &body).await), "422 invalid_request");
    for _ in 0..2 {
        assert_eq!(send("first-key", &body).await.1["messages"].as_array().unwrap().len(), 2);
    }
    assert_eq!(refusal(send("other-key", &body).await), "403 forbidden");
}

#[tokio::test]
async fn on_after_only_a_minted_id_dedupes_and_only_one_spelling_exists() {
    for (spelling, own, other) in [
        (Spelling::Chat, "chats", "conversations"),
        (Spelling::Conversation, "conversations", "chats"),
    ] {
        let client = Client::new(Options { spelling, ..Options::quiet(After) });
        let chat = client.agent.conversation("person");
        let path = |version, word| format!("/{version}/{word}/{}/messages", chat.id());
        let mut body = json!({"parts": [{"type": "text", "text": "a"}]});
        assert_eq!(refusal(client.post(&path("v1", other), body.clone()).await), "404 not_found");
        assert_eq!(
            refusal(client.post(&path("v2", own), body.clone()).await),
            "422 invalid_request"
        );
        for _ in 0..2 {
            assert_eq!(
                client.post_keyed(&path("v1", own), "not-a-message-id", body.clone()).await.0,
                201
            );
        }
        body["message_id"] = ULID.into();
        for _ in 0..2 {
            assert_eq!(client.post(&path("v2", own), body.clone()).await.1["message"]["id"], ULID);
        }
        assert_eq!(chat.transcript().len(), 3);

        let rival = client.sim.add_agent(None, None);
        let path = format!("/v2/{own}/{}/messages", rival.conversation("person").id());
        let headers =
            [(http::header::AUTHORIZATION, format!("Bearer {}", rival.token()).parse().unwrap())];
        let request =
            client.request("POST", &path).headers(headers.into_iter().collect()).json(&body);
        assert_eq!(refusal(answer(request).await), "409 idempotency_conflict");
    }
}

#[tokio::test]
async fn a_reaction_must_be_in_its_api_versions_words() {
    let tapback = json!({"operation": "add", "type": "custom", "custom_emoji": "👍"});
    let emoji = json!({"operation": "add", "type": "emoji", "emoji": "👍"});
    for (version, wrong, right, statuses) in
        [(Current, &emoji, &tapback, [400, 202]), (Cursor, &tapback, &emoji, [422, 200])]
    {
        let client = Client::quiet(version);
        let message = client.agent.conversation("person").say("a").message_id.unwrap();
        let path = format!("/v1/messages/{message}/reactions");
        assert_eq!(
            [client.post(&path, wrong.clone()).await.0, client.post(&path, right.clone()).await.0],
            statuses
        );
        assert_eq!(client.agent.actions()[0].reaction.as_deref(), Some("👍"));
    }
}
