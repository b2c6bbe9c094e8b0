//! The main job, end to end: events in by each transport, and answers out.

use std::collections::HashMap;

use relay_bridge::sim::{self, Generation, Options, Sim, WEBHOOK_SECRET};
use serde_json::json;

use crate::support::{
    BridgeSetup, Kind, Record, TEST_TIMEOUT, TestBroker, Topic, on_every_broker, texts_sent_to,
};

const EVENTS: usize = 10_000;
const CONVERSATIONS: usize = 200;

on_every_broker!(by_socket, by_cursor_poll, by_after_poll, by_webhook);

async fn by_socket(kind: Kind) {
    events_are_stored_and_answered(kind, Generation::Current, false).await;
}

async fn by_cursor_poll(kind: Kind) {
    events_are_stored_and_answered(kind, Generation::Cursor, false).await;
}

async fn by_after_poll(kind: Kind) {
    events_are_stored_and_answered(kind, Generation::After, false).await;
}

async fn by_webhook(kind: Kind) {
    events_are_stored_and_answered(kind, Generation::Current, true).await;
}

async fn events_are_stored_and_answered(kind: Kind, api_version: Generation, webhooks: bool) {
    let (sim, broker) =
        (Sim::start(Options::quiet(api_version)).unwrap(), TestBroker::shared(kind).await);
    let (agent, setup) = (sim.agent(), BridgeSetup::new(&sim, &broker));
    let mut bridge = if webhooks { setup.webhooks() } else { setup }.lead().await;
    if webhooks {
        agent.add_webhook(&bridge.webhook_url(), WEBHOOK_SECRET).unwrap();
    }

    let people: Vec<_> =
        (0..CONVERSATIONS).map(|n| agent.conversation(&format!("person-{n}"))).collect();
    let said: Vec<_> =
        (0..EVENTS).map(|n| people[n % CONVERSATIONS].say(&format!("é {n}"))).collect();
    // The timeout applies to each step, so that a busy machine only makes the test slow.
    for left in (0..EVENTS).step_by(500).rev() {
        agent.wait_until(TEST_TIMEOUT, move |counts| counts.pending() <= left).await.unwrap();
    }
    assert_eq!(agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap().lost, 0);
    let mut events = Topic::open(&broker, "events").await;
    assert_stored_once(events.all().await, &said, !webhooks);

    let answers: Vec<_> =
        people.iter().map(|p| json!({"conversation_id": p.id(), "text": p.id()})).collect();
    Topic::open(&broker, "outbound").await.publish(&answers).await;
    let mut results = Topic::open(&broker, "results").await;
    let results = results.at_least(CONVERSATIONS).await;
    assert!(results.iter().all(|result| result.json()["status"] == "sent"));
    assert!(bridge.terminate().await.success());
    for person in people {
        let received = texts_sent_to(&person);
        assert_eq!(received, [person.id()]);
    }
    assert_eq!(agent.violations(), [""; 0]);
}

fn assert_stored_once(stored: &[Record], said: &[sim::Event], in_order: bool) {
    assert_eq!(stored.len(), said.len());
    let mut unseen: HashMap<&str, &sim::Event> =
        said.iter().map(|event| (&*event.id, event)).collect();
    let mut latest = HashMap::new();
    for record in stored {
        let event = unseen.remove(record.id.as_deref().unwrap()).expect("stored twice");
        assert_eq!(record.body, event.body);
        assert_eq!(record.attribute("id"), Some(&*event.id));
        assert_eq!(record.attribute("type"), Some("message.received"));
        assert_eq!(record.attribute("subject"), event.conversation_id.as_deref());
        assert_eq!(record.attribute("senderkind"), Some("user"));
        let before = latest.insert(&event.conversation_id, event.index);
        assert!(!in_order || before < Some(event.index), "{} is out of order", event.id);
    }
}
