//! What earlier releases left in the broker, and what a later one may leave.

use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::internals::model::{DeadLetterKind, Piece};
use relay_bridge::sim::Generation::{After, Cursor};
use serde_json::json;

use super::testbed::{InboundTestbed, assert_gap, wait_total};
use crate::contract::testbed::open;

#[tokio::test]
async fn format_1_is_read() {
    let mut bed = InboundTestbed::on_sqlite(After).await;
    bed.agent = bed.sim.add_agent(None, Some("agt_fixture"));
    bed.broker.prefix = "relay".into();
    let setup = bed.setup.clone().set("broker.prefix", "relay");
    let setup = setup.env("RELAY_AGENT_TOKEN", bed.agent.token());
    let config = BrokerConfig::from_url(&bed.broker.url, "relay").unwrap();
    let broker = open(&config).await.unwrap();
    let fixture = include_str!("../../fixtures/stored-state-1.sql");
    bed.file().execute_batch(fixture).unwrap();

    let letters = broker.browse_dead_letters(&config.destinations.dead_letters);
    let (mut letters, mut body) = (letters.await.unwrap(), Vec::new());
    for number in 1..=2 {
        let (_, stored) = letters.next().await.unwrap().unwrap();
        let piece = Piece::read(&stored.message).unwrap();
        assert_eq!((piece.number, piece.of), (number, 2));
        assert_eq!(piece.letter.kind, DeadLetterKind::Event);
        body.extend(piece.letter.body);
    }
    assert_eq!(body, br#"{"event_id":"evt_large"}"#);

    bed.emit("evt_before_the_position", "t", 0);
    bed.emit("evt_stored", "t", 0);
    let mut bridge = setup.lead().await;
    wait_total(&bridge, "events_duplicate", 1).await;
    wait_total(&bridge, "events_published", 1).await;
    assert!(bridge.terminate().await.success());

    let missed = bed.agent.conversation("ana").say("hi");
    bed.agent.expire_pending();
    let next = bed.say(1).remove(0);
    bridge.restart();
    let mut events = bed.topic("events").await;
    let mut stored: Vec<_> = events.at_least(4).await.iter().map(|record| record.json()).collect();
    assert_eq!(stored[0]["event_id"], "evt_inbox");
    assert_eq!(stored.remove(2)["event_id"], *next.id);
    assert_gap(&stored[1..], "sequence_hole", &[missed]);
    assert_eq!(stored[1]["data"]["from"], "2026-01-01T09:00:00Z");
}

#[tokio::test]
async fn a_newer_or_damaged_value_stops_the_bridge_rather_than_be_guessed_at() {
    let stopped = async |field: &str, words| {
        let bed = InboundTestbed::on_sqlite(Cursor).await;
        let mut bridge = bed.pulling().await;
        bed.say_and_wait(1).await;
        assert!(bridge.terminate().await.success());
        bed.edit_saved("position", |saved| saved[field] = json!(2));
        bed.say(1);
        bridge.restart();
        bridge.wait_not_ready(words).await;
        assert_eq!(bed.agent.counts().deliveries, 1);
    };
    tokio::join!(stopped("version", "has format 2"), stopped("value", "is damaged"));
}
