//! Webhook deliveries and their retries.

use std::sync::Arc;

use axum::Router;
use axum::extract::Path;
use axum::routing::post;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use relay_bridge::sim::Generation::{self, After, Current, Cursor};
use relay_bridge::sim::{Options, WEBHOOK_SECRET};
use serde_json::json;

use super::client::{Client, answer, refusal};
use crate::support::TEST_TIMEOUT;

/// Answers `POST /<status>` with that status.
struct Receiver {
    origin: String,
    requests: Arc<Mutex<Vec<(u16, HeaderMap, Bytes)>>>,
}

impl Receiver {
    async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let origin = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let log = requests.clone();
        let receive = move |Path(status): Path<u16>, headers: HeaderMap, body: Bytes| async move {
            log.lock().push((status, headers, body));
            StatusCode::from_u16(status).unwrap()
        };
        tokio::spawn(
            axum::serve(listener, Router::new().route("/{status}", post(receive))).into_future(),
        );
        Self { origin, requests }
    }

    fn url(&self, status: u16) -> String {
        format!("{}/{status}", self.origin)
    }
}

fn with_fast_retries(version: Generation) -> Client {
    Client::new(Options { time_scale: 0.00001, ..Options::quiet(version) })
}

#[tokio::test]
async fn a_failing_receiver_is_tried_as_often_as_the_api_version_tries_and_then_the_event_is_lost()
{
    for (version, status, attempts) in
        [(Current, 503, 11), (Current, 408, 1), (Cursor, 408, 10), (Cursor, 401, 1)]
    {
        let (client, receiver) = (with_fast_retries(version), Receiver::start().await);
        client.agent.add_webhook(&receiver.url(status), WEBHOOK_SECRET).unwrap();
        client.agent.conversation("person").say("a");
        let counts = client.agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
        assert_eq!((counts.lost, receiver.requests.lock().len()), (1, attempts));
    }
}

#[tokio::test]
async fn a_retry_goes_to_the_next_target_with_the_same_id_and_bytes() {
    let (client, receiver) = (with_fast_retries(Current), Receiver::start().await);
    let event = client.agent.emit_raw("evt_1", &b"not even JSON"[..]);
    client
        .agent
        .add_balanced_webhook(&[receiver.url(503), receiver.url(204)], WEBHOOK_SECRET)
        .unwrap();
    assert_eq!(client.agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap().acknowledged, 1);

    let requests = receiver.requests.lock();
    let seen: Vec<_> = requests
        .iter()
        .map(|(status, headers, body)| (*status, headers["webhook-id"].to_str().unwrap(), body))
        .collect();
    assert_eq!(seen, [(503, "evt_1", &event.body), (204, "evt_1", &event.body)]);
}

#[tokio::test]
async fn deleting_the_last_subscription_gives_pending_events_back_to_the_socket() {
    let (client, receiver) = (Client::quiet(Current), Receiver::start().await);
    let subscribe = |event_type| {
        client.post(
            "/v1/webhook-subscriptions",
            json!({"target_url": receiver.url(503), "subscribed_events": [event_type]}),
        )
    };
    assert_eq!(refusal(subscribe("no.such.type").await), "400 1005");
    let (_, subscription) = subscribe("message.received").await;
    let event = client.agent.conversation("person").say("a");
    client.agent.wait_until(TEST_TIMEOUT, |counts| counts.webhook_failures > 0).await.unwrap();

    let path = format!("/v1/webhook-subscriptions/{}", subscription["id"].as_str().unwrap());
    assert_eq!(client.get(&path).await.1.get("signing_secret"), None);
    assert_eq!(answer(client.request("DELETE", &path)).await.0, 204);
    let (mut socket, _) = client.connect("").await.unwrap();
    assert_eq!(socket.next().await["event"]["event_id"], *event.id);
}

#[tokio::test]
async fn on_after_both_secrets_sign_after_a_rotation_and_polling_still_works() {
    let (client, receiver) = (with_fast_retries(After), Receiver::start().await);
    let register = || client.post("/v1/webhooks", json!({"url": receiver.url(200)}));
    let (_, created) = register().await;
    assert_eq!(refusal(register().await), "409 conflict");
    let id = created["webhook"]["id"].as_str().unwrap();
    client.post(&format!("/v1/webhooks/{id}/rotate-secret"), json!({})).await;

    client.agent.conversation("person").say("a");
    client.agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
    assert_eq!(client.get("/v1/events").await.1["next_cursor"], 1);
    let signatures = receiver.requests.lock()[0].1["webhook-signature"].clone();
    assert_eq!(signatures.to_str().unwrap().split(' ').count(), 2);
}
