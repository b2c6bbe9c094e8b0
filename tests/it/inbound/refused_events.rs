//! What a broker cannot take as it is.

use std::collections::{HashMap, HashSet};

use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::sim::Generation::Current;

use super::testbed::InboundTestbed;
use crate::contract::testbed::open;
use crate::support::{Kind, Record, TEST_TIMEOUT, eventually, on_every_broker};

const MIB: usize = 1024 * 1024;

on_every_broker!(are_kept_whole_and_stop_nothing);

async fn size_limit(bed: &InboundTestbed) -> usize {
    let config = BrokerConfig::from_url(&bed.broker.url, &bed.broker.prefix).unwrap();
    let broker = open(&config).await.unwrap();
    let limit = broker.size_limit(&config.destinations.events).unwrap();
    broker.close().await;
    limit
}

async fn are_kept_whole_and_stop_nothing(kind: Kind) {
    let bed = InboundTestbed::on(kind, Current).await;
    let mut bridge = bed.pulling().await;
    bed.emit("large", "t", 2 * MIB);
    bed.emit("nearly too large", "t", size_limit(&bed).await - 1);
    let long = "x".repeat(70_000);
    for (number, text) in
        ["a b", "*.>.#", "..", "é\r\nNats-Msg-Id: x\0", &long[..300], &long].iter().enumerate()
    {
        bed.emit(text, "t", 0);
        bed.emit(&format!("type-{number}"), text, 0);
    }
    bed.agent.emit_raw("array", "[1]");
    bed.say_and_wait(1).await;
    assert!(bridge.terminate().await.success());

    let _bridge = bed.lead_with_webhooks().await;
    bed.agent.emit_raw("no-json", &b"\xff\x00 hello"[..]);
    bed.agent.emit_raw("no-id", r#"{"event_type":"t"}"#);
    bed.agent.emit_raw("empty", "");
    bed.say_and_wait(1).await;

    let (mut events, mut letters) = (bed.topic("events").await, bed.topic("dead-letters").await);
    eventually("every body", TEST_TIMEOUT, async || {
        let joined = join(letters.all().await);
        let stored = events.all().await.iter().map(|record| &record.body[..]);
        let kept: Vec<&[u8]> = stored.chain(joined.values().map(Vec::as_slice)).collect();
        let mut emitted = bed.agent.events().into_iter();
        let missing = emitted.find(|event| !kept.contains(&&event.body[..]));
        missing.map_or(Ok(()), |event| Err(event.index))
    })
    .await;
    assert_eq!(bed.agent.counts().lost, 0);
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
