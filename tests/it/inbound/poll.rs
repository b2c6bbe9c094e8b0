//! The long poll, on the `cursor` and `after` API versions.

use std::time::Duration;

use relay_bridge::sim::Generation::{After, Current, Cursor};
use relay_bridge::sim::{Effect, Fault, Options, Request, Route, Spelling, WEBHOOK_SECRET};

use super::testbed::{InboundTestbed, options, wait_total};
use crate::support::bridge::http_client;
use crate::support::{TEST_TIMEOUT, eventually};

#[tokio::test]
async fn a_page_is_acknowledged_only_once_it_is_stored() {
    let bed = InboundTestbed::on_sqlite(Cursor).await;
    let bridge = bed.pulling().await;
    let stall = bed.stall();
    bed.say(150);
    bridge.wait_not_ready("broker").await;
    assert_eq!(bed.agent.counts().acknowledged, 0);
    drop(stall);
    bed.assert_exact().await;
}

#[tokio::test]
async fn transient_errors_are_retried_and_retry_after_is_kept() {
    let bed = InboundTestbed::on_sqlite(Cursor).await;
    let _bridge = bed.pulling().await;
    let effects = [
        Effect::status(500),
        Effect::Html(503),
        Effect::LoseResponse,
        Effect::body(200, "{"),
        Effect::retry_after(429, 2),
    ];
    for effect in effects {
        let fault = bed.sim.inject(Fault::new(Route::Poll, effect).times(1));
        bed.say_and_wait(3).await;
        assert_eq!(fault.hits(), 1);
    }
    bed.assert_exact().await;
    let polls = bed.requests(Route::Poll);
    let limited = polls.iter().position(|poll| poll.status == Some(429)).unwrap();
    assert!(polls[limited + 1].received - polls[limited].received >= Duration::from_secs(2));
}

#[tokio::test]
async fn another_poller_is_not_fought() {
    let bed = InboundTestbed::on_sqlite(Cursor).await;
    let bridge = bed.pulling().await;
    bed.agent.rival_poller(true);
    bridge.wait_not_ready("another consumer").await;
    let polls = bed.requests(Route::Poll);
    let evicted = polls.iter().filter(|poll| poll.status == Some(409));
    assert_eq!(evicted.count(), 2, "the first rival may be a predecessor");
}

#[tokio::test]
async fn a_deposed_leaders_poll_that_arrives_late_costs_the_successor_one_poll() {
    let bed = InboundTestbed::on_sqlite(Cursor).await;
    let bridge = bed.pulling().await;
    for seconds_late in [0, 47] {
        tokio::time::sleep(Duration::from_secs(seconds_late)).await;
        bed.say_and_wait(1).await;
        bed.until(|counts| counts.pollers == 1).await;
        let late = http_client().get(format!("{}/v1/events?cursor=0&timeout=0", bed.sim.url()));
        late.bearer_auth(bed.agent.token()).send().await.unwrap();
        bed.say_and_wait(1).await;
    }
    let evicted = |poll: &Request| poll.status == Some(409);
    assert_eq!(bed.requests(Route::Poll).into_iter().filter(evicted).count(), 2);
    assert!(!bridge.log().contains("receiving has stopped"));
    assert!(bed.assert_exact().await.is_empty());
}

#[tokio::test]
async fn a_webhook_in_the_way_is_named_and_outlasted() {
    let bed = InboundTestbed::on_sqlite(Cursor).await;
    let bridge = bed.pulling().await;
    let elsewhere = bed.agent.add_webhook(bed.sim.url(), WEBHOOK_SECRET).unwrap();
    bridge.wait_not_ready("has a webhook").await;
    elsewhere.remove();
    bed.say(3);
    bed.assert_exact().await;
}

#[tokio::test]
async fn a_cursor_that_is_ahead_is_moved_down_and_the_replay_stored_once() {
    let bed = InboundTestbed::on_sqlite(Cursor).await;
    let mut bridge = bed.pulling().await;
    bed.say_and_wait(400).await;
    assert!(bridge.terminate().await.success());
    bed.agent.roll_back_cursor(10);
    bridge.restart();
    wait_total(&bridge, "events_duplicate", 390).await;
    bed.say(3);
    assert!(bed.assert_exact().await.is_empty());
}

#[tokio::test]
async fn a_refusal_with_no_safe_way_on_leaves_the_cursor_where_it_is() {
    let upward = r#"{"error":{"code":"invalid_request","details":{"latest_sequence":99}}}"#;
    let bare = r#"{"error":{"code":"cursor_expired"}}"#;
    let refused = async |status, body: &str, words| {
        let bed = InboundTestbed::on_sqlite(Cursor).await;
        let bridge = bed.pulling().await;
        bed.sim.inject(Fault::new(Route::Poll, Effect::body(status, body)).times(1));
        bed.say(1);
        bridge.wait_not_ready(words).await;
        bed.say(3);
        assert!(bed.assert_exact().await.is_empty());
        let polls = bed.requests(Route::Poll);
        assert!(!polls.iter().any(|poll| poll.query.contains("cursor=99")));
    };
    tokio::join!(refused(422, upward, "422"), refused(410, bare, "not where to resume"));
}

#[tokio::test]
async fn the_position_outlasts_a_restart_and_a_new_token() {
    for (generation, spelling) in
        [(Cursor, Spelling::Chat), (After, Spelling::Chat), (After, Spelling::Conversation)]
    {
        let bed = InboundTestbed::with(Options { spelling, ..options(generation) }).await;
        let mut bridge = bed.pulling().await;
        bed.say_and_wait(120).await;
        bridge.kill();
        let token = bed.agent.rotate_token();
        bed.say(3);
        let _bridge = bed.setup.clone().env("RELAY_AGENT_TOKEN", token).lead().await;
        assert!(bed.assert_exact().await.is_empty());
        assert_eq!(bed.agent.counts().deliveries, 123);
        assert!(bed.stored().await.iter().all(|record| record.attribute("subject").is_some()));
    }
}

#[tokio::test]
async fn a_token_that_changes_in_its_file_takes_over_the_poll() {
    let (bed, file) =
        (InboundTestbed::on_sqlite(Cursor).await, tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, bed.agent.token()).unwrap();
    let setup = bed.setup.clone().env("RELAY_AGENT_TOKEN", "");
    let _bridge = setup.set("relay.token_file", file.path().display()).lead().await;
    bed.say_and_wait(5).await;
    std::fs::write(&file, bed.agent.rotate_token()).unwrap();
    bed.say(5);
    bed.assert_exact().await;
    assert_eq!(bed.agent.counts().deliveries, 10);
}

#[tokio::test]
async fn the_last_page_is_acknowledged_at_sigterm() {
    let bed = InboundTestbed::on_sqlite(Cursor).await;
    let mut bridge = bed.pulling().await;
    let hang = bed.sim.inject(Fault::new(Route::Poll, Effect::Hang).times(1));
    bed.say(1);
    eventually("the next poll", TEST_TIMEOUT, async || hang.hits() == 1).await;
    assert_eq!(bed.agent.counts().acknowledged, 0);
    assert!(bridge.terminate().await.success());
    bed.assert_exact().await;
}

#[tokio::test]
async fn poll_and_webhooks_at_once_store_each_event_once() {
    let bed = InboundTestbed::on_sqlite(After).await;
    let setup = bed.setup.clone().webhooks().set("relay.transport", "poll");
    let bridge = setup.lead().await;
    bed.agent.add_webhook(&bridge.webhook_url(), WEBHOOK_SECRET).unwrap();
    bed.say(100);
    wait_total(&bridge, "events_duplicate", 100).await;
    assert!(bed.assert_exact().await.is_empty());
}

#[tokio::test]
async fn finding_the_api_version_takes_no_event_and_changes_nothing() {
    for (generation, name) in [(Current, "current"), (Cursor, "cursor"), (After, "after")] {
        let bed = InboundTestbed::on_sqlite(generation).await;
        bed.say(1);
        let bridge = bed.setup.clone().webhooks().lead().await;
        assert_eq!(bridge.status().await["agents"][0]["api"], name);
        let counts = bed.agent.counts();
        assert_eq!((counts.delivered, counts.sockets_opened), (0, 0));
        for request in bed.sim.requests() {
            assert!(request.method == "GET" && !request.query.contains("timeout"));
            assert!(request.user_agent.unwrap().starts_with("relay-bridge/"));
        }
    }
}
