//! The WebSocket of `current`.

use std::time::Duration;

use relay_bridge::sim::Generation::Current;
use relay_bridge::sim::{Heartbeat, Options, WEBHOOK_SECRET};
use serde_json::{Value, json};

use super::client::Client;

#[tokio::test]
async fn the_window_moves_only_with_acknowledgements() {
    let client = Client::new(Options { max_in_flight: 2, ..Options::quiet(Current) });
    let chat = client.agent.conversation("person");
    let events = ["a", "b", "c"].map(|text| chat.say(text));
    let (mut socket, _) = client.connect("").await.unwrap();
    assert_eq!(socket.next().await["event"]["event_id"], *events[0].id);
    assert_eq!(socket.next().await["sequence"], "2");
    socket.expect_quiet().await;

    for (sequence, code) in [("3", "ack_out_of_range"), ("01", "invalid_frame")] {
        socket.ack(sequence).await;
        assert_eq!(socket.next().await["code"], code);
    }
    for malformed in [r#"{"type":"ack","through_sequence":1}"#, r#"{"type": "ping"}"#] {
        socket.send(malformed).await;
        assert_eq!(socket.next().await["code"], "invalid_frame");
    }
    socket.ack("1").await;
    assert_eq!(socket.next().await["sequence"], "3");
    assert_eq!(events.map(|event| client.agent.is_acknowledged(&event)), [true, false, false]);
    assert_eq!(client.agent.violations().len(), 4);
}

#[tokio::test]
async fn a_lost_acknowledgement_brings_the_event_back_under_a_new_sequence() {
    let client = Client::quiet(Current);
    client.agent.conversation("person").say("a");
    client.agent.lose_acks(true);
    let (mut socket, _) = client.connect("").await.unwrap();
    let first = socket.next().await;
    socket.ack("1").await;
    socket.expect_quiet().await;
    client.agent.drop_sockets();
    assert_eq!(socket.next().await, Value::Null);

    client.agent.renumber_on_replay(true);
    let (mut socket, ready) = client.connect("").await.unwrap();
    let again = socket.next().await;
    assert_eq!(again["event"], first["event"]);
    assert_eq!((&ready["acked_through"], &again["sequence"]), (&json!("1001"), &json!("1002")));
    let counts = client.agent.counts();
    assert_eq!((counts.acknowledged, counts.most_sockets), (0, 1));
}

#[tokio::test]
async fn nothing_flows_until_the_full_sync_is_completed_at_its_boundary() {
    let client = Client::quiet(Current);
    let chat = client.agent.conversation("person");
    chat.say("expired");
    assert_eq!(client.agent.expire_pending(), 1);
    let fresh = chat.say("fresh");

    let (mut socket, ready) = client.connect("").await.unwrap();
    assert_eq!(ready["full_sync_through"], "1");
    assert_eq!(socket.next().await["type"], "full_sync");
    socket.ack("1").await;
    assert_eq!(socket.next().await["code"], "full_sync_required");
    socket.send(r#"{"type":"full_sync_complete","through_sequence":"2"}"#).await;
    assert_eq!(socket.next().await["code"], "full_sync_mismatch");
    socket.send(r#"{"type":"full_sync_complete","through_sequence":"1"}"#).await;
    let frame = socket.next().await;
    assert_eq!((&frame["sequence"], &frame["event"]["event_id"]), (&json!("2"), &json!(*fresh.id)));
    assert_eq!(client.agent.resyncs().len(), 1);
}

#[tokio::test]
async fn a_subscription_or_a_revoked_token_closes_sockets_and_refuses_new_ones() {
    let client = Client::quiet(Current);
    let (mut socket, _) = client.connect("").await.unwrap();
    let webhook = client.agent.add_webhook(client.sim.url(), WEBHOOK_SECRET).unwrap();
    assert_eq!(socket.next().await["reason"], "webhook_configured");
    assert_eq!(socket.next().await["closed"], 4410);
    assert_eq!(client.connect("").await.err(), Some(409));

    webhook.remove();
    let (mut socket, _) = client.connect("").await.unwrap();
    client.agent.revoke_token();
    assert_eq!(socket.next().await["reason"], "revoked");
    assert_eq!(socket.next().await["closed"], 4401);
    assert_eq!(client.connect("").await.err(), Some(401));
    client.agent.rotate_token();
    assert!(client.connect("").await.is_ok());
}

#[tokio::test]
async fn a_silent_client_is_closed_in_either_heartbeat_style() {
    for heartbeat in [Heartbeat::ClientPings, Heartbeat::ServerPings] {
        let client = Client::new(Options {
            heartbeat,
            heartbeat_interval: Duration::from_millis(10),
            heartbeat_timeout: Duration::from_millis(200),
            ..Options::default()
        });
        let (mut socket, _) = client.connect("").await.unwrap();
        let mut frame = socket.next().await;
        while heartbeat == Heartbeat::ServerPings && frame["type"] == "ping" {
            frame = socket.next().await;
        }
        assert_eq!(frame["reason"], "heartbeat_timeout");
        assert_eq!(socket.next().await["closed"], 4408);
    }
}

#[tokio::test]
async fn a_filter_destroys_events_and_an_observer_cannot_acknowledge() {
    let client = Client::quiet(Current);
    client.agent.emit("contact.added", &json!({}));
    client.agent.conversation("person").say("a");
    let (mut observer, ready) = client.connect("?observe=true").await.unwrap();
    assert_eq!(ready["observational"], true);
    assert_eq!(observer.next().await["event"]["event_type"], "contact.added");
    observer.next().await;
    observer.ack("1").await;
    assert_eq!(observer.next().await["code"], "invalid_frame");

    let (mut socket, _) = client.connect("?subscribed_events=message.received").await.unwrap();
    let frame = socket.next().await;
    assert_eq!(
        (&frame["sequence"], &frame["event"]["event_type"]),
        (&json!("1"), &json!("message.received"))
    );
    assert_eq!(client.agent.counts().lost, 1);
}

#[tokio::test]
async fn an_older_relay_pings_and_a_fatal_error_is_followed_by_a_close() {
    let client = Client::new(Options {
        heartbeat: Heartbeat::ServerPings,
        heartbeat_interval: Duration::from_millis(10),
        ..Options::default()
    });
    let (mut socket, _) = client.connect("").await.unwrap();
    let mut frame = socket.next().await;
    assert!(frame["type"] == "ping" && frame["sent_at"].is_string());

    client.agent.fail_sockets("ack_failed");
    while frame["type"] == "ping" {
        frame = socket.next().await;
    }
    assert!(frame["code"] == "ack_failed" && frame["fatal"] == true && frame["retryable"] == true);
    assert_eq!(socket.next().await["reason"], "restart");
    assert_eq!(socket.next().await["closed"], 1011);
}
