//! The socket: heartbeats, closes, replays and outages.

use std::time::Duration;

use relay_bridge::sim::Generation::Current;
use relay_bridge::sim::{Effect, Fault, Heartbeat, Options, Route};
use serde_json::json;

use super::testbed::{InboundTestbed, options, wait_total};
use crate::support::{Proxy, TEST_TIMEOUT, eventually};

async fn beating(heartbeat: Heartbeat) -> InboundTestbed {
    InboundTestbed::with(Options {
        heartbeat,
        heartbeat_interval: Duration::from_millis(200),
        heartbeat_timeout: Duration::from_secs(3),
        ..options(Current)
    })
    .await
}

#[tokio::test]
async fn either_heartbeat_keeps_an_idle_socket_open() {
    let idle = async |heartbeat| {
        let bed = beating(heartbeat).await;
        let _bridge = bed.pulling().await;
        let beats = if heartbeat == Heartbeat::ServerPings { 50 } else { 25 };
        bed.until(move |counts| counts.heartbeats > beats).await;
        bed.say_and_wait(1).await;
        assert_eq!(bed.agent.counts().sockets_opened, 1);
    };
    tokio::join!(idle(Heartbeat::ClientPings), idle(Heartbeat::ServerPings));
}

#[tokio::test]
async fn a_transient_close_or_error_is_followed_by_a_new_socket() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let _bridge = bed.pulling().await;
    for cause in ["1000", "1011", "1012", "4408", "ack_failed", "delivery_failed", "cut"] {
        bed.say_and_wait(3).await;
        let opened = bed.agent.counts().sockets_opened;
        match (cause, cause.parse()) {
            (_, Ok(code)) => bed.agent.close_sockets(code),
            ("cut", _) => bed.agent.drop_sockets(),
            _ => bed.agent.fail_sockets(cause),
        }
        bed.until(move |counts| counts.sockets_opened > opened).await;
    }
    bed.assert_exact().await;
    let upgrades = bed.requests(Route::Socket);
    assert!(upgrades.iter().all(|upgrade| upgrade.query.is_empty()));
}

#[tokio::test]
async fn a_final_close_or_error_blocks_the_agent_and_is_retried_slowly() {
    let refused = async |(cause, words): (&str, &str)| {
        let bed = InboundTestbed::on_sqlite(Current).await;
        let bridge = bed.pulling().await;
        bed.say_and_wait(1).await;
        let closed = std::time::Instant::now();
        match cause.parse() {
            Ok(code) => bed.agent.close_sockets(code),
            Err(_) => bed.agent.fail_sockets(cause),
        }
        bridge.wait_not_ready(words).await;
        bed.say_and_wait(1).await;
        assert!(bed.requests(Route::Socket)[1].received - closed >= Duration::from_secs(5));
        bed.assert_exact().await;
    };
    let closes = [("4401", "revoked"), ("4410", "webhook"), ("4499", "4499")];
    let errors = [
        "stale_connection",
        "invalid_frame",
        "ack_out_of_range",
        "full_sync_required",
        "full_sync_mismatch",
    ];
    let causes = closes.into_iter().chain(errors.map(|code| (code, code)));
    futures_util::future::join_all(causes.map(refused)).await;
}

#[tokio::test]
async fn an_event_after_a_hole_is_neither_stored_nor_acknowledged() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let _bridge = bed.pulling().await;
    bed.say_and_wait(2).await;
    let event = json!({"event_id": "early", "event_type": "t"});
    let frame = json!({"type": "event", "sequence": "4", "event": event});
    bed.agent.send_frame(&frame.to_string());
    bed.until(|counts| counts.sockets_opened == 2).await;
    bed.say(2);
    assert!(bed.assert_exact().await.is_empty());
}

#[tokio::test]
async fn unknown_frames_and_event_types_cost_nothing() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let _bridge = bed.pulling().await;
    bed.say_and_wait(1).await;
    bed.agent.send_frame(r#"{"type":"notice","sequence":7,"retryable":"soon"}"#);
    bed.agent.emit("thing.invented", &json!({"new": [1.10, null]}));
    bed.say(1);
    bed.assert_exact().await;
    assert_eq!(bed.agent.counts().sockets_opened, 1);
}

#[tokio::test]
async fn a_renumbered_replay_after_lost_acks_is_stored_once() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let bridge = bed.pulling().await;
    bed.agent.lose_acks(true);
    bed.agent.renumber_on_replay(true);
    bed.say(100);
    wait_total(&bridge, "events_published", 100).await;
    bed.agent.drop_sockets();
    bed.agent.lose_acks(false);
    bed.say(10);
    bed.assert_exact().await;
    wait_total(&bridge, "events_duplicate", 100).await;
}

#[tokio::test]
async fn a_black_holed_socket_is_noticed_by_its_heartbeat() {
    let bed = beating(Heartbeat::ClientPings).await;
    let proxy = Proxy::to(bed.sim.address().port()).await;
    let url = format!("http://127.0.0.1:{}", proxy.port());
    let bridge = bed.setup.clone().env("RELAY_API_URL", url).lead().await;
    bed.say_and_wait(3).await;
    proxy.black_hole();
    bed.say(3);
    bridge.wait_not_ready("no pong").await;
    proxy.heal();
    bed.assert_exact().await;
}

#[tokio::test]
async fn a_slow_broker_holds_back_the_ack_but_not_the_heartbeat() {
    let bed = beating(Heartbeat::ClientPings).await;
    let _bridge = bed.pulling().await;
    bed.say_and_wait(1).await;
    let stall = bed.stall();
    bed.say(100);
    let full = bed.until(|counts| counts.delivered == 65).await;
    let later = bed.until(move |counts| counts.heartbeats > full.heartbeats + 5);
    assert_eq!(later.await.acknowledged, 1);
    drop(stall);
    bed.assert_exact().await;
    assert_eq!(bed.agent.counts().sockets_opened, 1);
}

#[tokio::test]
async fn relay_is_awaited_at_the_start_and_through_any_outage() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    bed.sim.go_down().await.unwrap();
    let bridge = bed.setup.start();
    bridge.wait_not_ready("connection to Relay").await;
    bed.sim.come_back().unwrap();
    bed.say_and_wait(3).await;

    bed.sim.inject(Fault::new(Route::Socket, Effect::Html(502)).times(2));
    bed.sim.inject(Fault::new(Route::Socket, Effect::Hang).times(1));
    bed.sim.go_down().await.unwrap();
    bed.say(3);
    bridge.wait_not_ready("Relay").await;
    bed.sim.come_back().unwrap();
    bed.assert_exact().await;
}

#[tokio::test]
async fn ready_and_a_replay_do_not_reset_the_backoff() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    bed.agent.lose_acks(true);
    bed.agent.emit("noise", &json!({}));
    let bridge = bed.setup.clone().set("events.exclude", "noise").lead().await;
    for socket in 1..=4 {
        wait_total(&bridge, "events_excluded", 1).await;
        wait_total(&bridge, "events_duplicate", socket - 1).await;
        bed.agent.fail_sockets("ack_failed");
    }
    let fifth = async || bed.requests(Route::Socket).get(4).map(|upgrade| upgrade.received);
    let fifth = eventually("a fifth socket", TEST_TIMEOUT, fifth).await;
    assert!(fifth - bed.requests(Route::Socket)[3].received >= Duration::from_secs(2));
    assert!(bed.stored().await.is_empty());
}
