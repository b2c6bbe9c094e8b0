//! What a broker cannot take as it is.

use std::collections::{HashMap, HashSet};

use relay_bridge::config::BrokerConfig;
use relay_bridge::sim::Generation::Current;

use super::stage::Stage;
use crate::contract::rig::open;
use crate::support::{Kind, PATIENCE, Record, eventually, on_every_broker};

const MIB: usize = 1024 * 1024;

on_every_broker!(are_kept_whole_and_stop_nothing);

async fn size_limit(stage: &Stage) -> usize {
    let config = BrokerConfig::from_url(&stage.broker.url, &stage.broker.prefix).unwrap();
    let broker = open(&config).await.unwrap();
    let limit = broker.size_limit(&config.destinations.events).unwrap();
    broker.close().await;
    limit
}

async fn are_kept_whole_and_stop_nothing(kind: Kind) {
    let stage = Stage::on(kind, Current).await;
    let mut bridge = stage.pulling().await;
    stage.emit("large", "t", 2 * MIB);
    stage.emit("nearly too large", "t", size_limit(&stage).await - 1);
    let long = "x".repeat(70_000);
    for (number, text) in [
        "a b",
        "*.>.#",
        "..",
        "é\r\nNats-Msg-Id: x\0",
        &long[..300],
        &long,
    ]
    .iter()
    .enumerate()
    {
        stage.emit(text, "t", 0);
        stage.emit(&format!("type-{number}"), text, 0);
    }
    stage.agent.emit_raw("array", "[1]");
    stage.say_and_wait(1).await;
    assert!(bridge.terminate().await.success());

    let _bridge = stage.lead_with_webhooks().await;
    stage.agent.emit_raw("no-json", &b"\xff\x00 hello"[..]);
    stage.agent.emit_raw("no-id", r#"{"event_type":"t"}"#);
    stage.agent.emit_raw("empty", "");
    stage.say_and_wait(1).await;

    let (mut events, mut letters) = (
        stage.topic("events").await,
        stage.topic("dead-letters").await,
    );
    eventually("every body", PATIENCE, async || {
        let joined = join(letters.all().await);
        let stored = events.all().await.iter().map(|record| &record.body[..]);
        let kept: Vec<&[u8]> = stored.chain(joined.values().map(Vec::as_slice)).collect();
        let mut emitted = stage.agent.events().into_iter();
        let missing = emitted.find(|event| !kept.contains(&&event.body[..]));
        missing.map_or(Ok(()), |event| Err(event.index))
    })
    .await;
    assert_eq!(stage.agent.counts().lost, 0);
}

/// Each letter's body, by its id. A piece may be stored twice.
fn join(pieces: &[Record]) -> HashMap<&str, Vec<u8>> {
    let (mut letters, mut seen) = (HashMap::<_, Vec<u8>>::new(), HashSet::new());
    for piece in pieces.iter().filter(|piece| seen.insert(&piece.id)) {
        let letter = letters.entry(&*piece.headers["bridge-letter"]);
        letter.or_default().extend_from_slice(&piece.body);
    }
    letters
}
