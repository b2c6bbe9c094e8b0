//! Scripted faults and outages.

use relay_bridge::sim::Generation::Current;
use relay_bridge::sim::{Effect, Fault, Options, Route};
use serde_json::{Value, json};

use super::client::{Client, refusal, text_message};
use crate::support::{TEST_TIMEOUT, eventually};

#[tokio::test]
async fn a_fault_hits_only_the_requests_that_it_names() {
    let client = Client::quiet(Current);
    let [faulty, sound] = ["faulty", "sound"].map(|name| client.agent.conversation(name));
    client.sim.inject(
        Fault::new(Route::Send, Effect::status(401)).conversation(&faulty).after(1).times(1),
    );
    let mut statuses = Vec::new();
    for chat in [&faulty, &sound, &faulty, &faulty] {
        statuses.push(
            client.post(&format!("/v1/chats/{}/messages", chat.id()), text_message("a")).await.0,
        );
    }
    assert_eq!(statuses, [202, 202, 401, 202]);
    assert_eq!(client.sim.requests()[2].status, Some(401));
}

#[tokio::test]
async fn the_same_seed_hits_the_same_share_of_requests() {
    let mut runs = Vec::new();
    for _ in 0..2 {
        let client = Client::new(Options { seed: 7, ..Options::default() });
        client.sim.inject(Fault::new(Route::Any, Effect::Html(502)).share(0.5));
        let mut statuses = Vec::new();
        for _ in 0..20 {
            statuses.push(client.get("/v1/me").await.0);
        }
        runs.push(statuses);
    }
    assert_eq!(runs[0], runs[1]);
    assert!(runs[0].contains(&200) && runs[0].contains(&502));
}

#[tokio::test]
async fn a_lost_response_was_performed_and_a_hanging_request_was_not() {
    let client = Client::quiet(Current);
    let path = format!("/v1/chats/{}/messages", client.agent.conversation("person").id());
    client.sim.inject(Fault::new(Route::Send, Effect::LoseResponse).times(1));
    assert!(client.request("POST", &path).json(&text_message("a")).send().await.is_err());
    assert_eq!(client.agent.counts().sent, 1);

    let hang = client.sim.inject(Fault::new(Route::Send, Effect::Hang).times(1));
    let ((status, _), ()) = tokio::join!(client.post(&path, text_message("b")), async {
        eventually("the request hangs", TEST_TIMEOUT, async || hang.hits() == 1).await;
        assert_eq!(client.agent.counts().sent, 1);
        client.sim.clear_faults();
    });
    assert_eq!((status, client.agent.counts().sent), (202, 2));
}

#[tokio::test]
async fn relay_goes_down_and_comes_back_on_the_same_port_with_its_events() {
    let client = Client::quiet(Current);
    let (mut socket, _) = client.connect("").await.unwrap();
    client.sim.go_down().await.unwrap();
    assert_eq!(socket.next().await, Value::Null);
    assert!(client.request("GET", "/v1/me").send().await.unwrap_err().is_connect());

    let event = client.agent.conversation("person").say("meanwhile");
    client.sim.come_back().unwrap();
    let (mut socket, _) = client.connect("").await.unwrap();
    assert_eq!(socket.next().await["event"]["event_id"], *event.id);
}

#[tokio::test]
async fn faults_can_be_scripted_over_http() {
    let client = Client::quiet(Current);
    let fault = json!({"route": "identity", "effect": "answer", "status": 429, "retry_after": 3});
    assert_eq!(client.post("/sim/faults", fault).await.0, 204);
    assert_eq!(client.get("/v1/me").await.1["error"]["retry_after"], 3);
    client.request("DELETE", "/sim/faults").send().await.unwrap();
    assert_eq!(client.get("/v1/me").await.1["id"], client.agent.id());

    assert_eq!(
        client.post("/sim/faults", json!({"route": "send", "effect": "answer"})).await.0,
        400
    );
    assert_eq!(client.post("/sim/disrupt", json!({"action": "revoke_token"})).await.0, 204);
    assert_eq!(refusal(client.get("/v1/me").await), "401 2004");
}

#[test]
fn a_dropped_simulator_frees_its_port_at_once() {
    let listen = Client::quiet(Current).sim.address();
    let successor = Client::new(Options { listen, ..Options::default() });
    assert_eq!(successor.sim.address(), listen);
}
