//! Another program takes events with the agent's token.

use jiff::{SignedDuration, Timestamp};
use relay_bridge::sim::Generation::{self, After, Current, Cursor};
use relay_bridge::sim::Route;
use serde_json::json;

use super::testbed::{InboundTestbed, assert_gap, wait_log, wait_total};
use crate::support::{Bridge, Kind, TEST_TIMEOUT, eventually, on_every_broker};

on_every_broker!(what_another_consumer_took_after_a_crash_is_backfilled_and_no_more);

/// The crash comes before any checkpoint, which RabbitMQ cannot make up for by reading back.
async fn what_another_consumer_took_after_a_crash_is_backfilled_and_no_more(kind: Kind) {
    let run = async |generation| {
        let bed = InboundTestbed::on(kind, generation).await;
        let mut bridge = bed.pulling().await;
        bed.say_and_wait(300).await;
        bridge.kill();
        bed.say(5);
        let taken = bed.agent.acknowledge_elsewhere();
        bed.say(2);
        bridge.restart();
        assert_gap(&bed.filled(&bridge).await, "other_consumer", &taken);
        assert_eq!(taken.len(), 5);
        assert_eq!(bridge.status().await["totals"]["gaps"], 1);
        wait_log(&bridge, "another program with this agent's token").await;
    };
    tokio::join!(run(Current), run(Cursor));
}

#[tokio::test]
async fn so_it_is_while_the_bridge_reconnects() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let bridge = bed.pulling().await;
    bed.say_and_wait(3).await;
    bed.agent.hold_events(true);
    bed.say(5);
    let taken = bed.agent.acknowledge_elsewhere();
    bed.agent.hold_events(false);
    assert_gap(&bed.filled(&bridge).await, "other_consumer", &taken);
}

/// Waits until a suspected gap has been opened and closed.
async fn checked(bed: &InboundTestbed) {
    bed.until(|counts| counts.history_pages > 0).await;
    eventually("the end of the check", TEST_TIMEOUT, async || {
        bed.saved("recent").unwrap()["value"]["coverage"]["doubt"].is_null()
    })
    .await;
}

async fn assert_no_gap(bed: &InboundTestbed, bridge: &Bridge) {
    assert!(bed.assert_exact().await.is_empty());
    assert_eq!(bridge.status().await["totals"]["gaps"], 0);
}

#[tokio::test]
async fn a_first_start_is_no_gap_and_neither_is_a_check_that_finds_nothing() {
    let run = async |generation| {
        let bed = InboundTestbed::on_sqlite(generation).await;
        bed.say(5);
        bed.agent.acknowledge_elsewhere();
        bed.say(3);
        let mut bridge = bed.store_and_stop(3).await;
        assert!(bed.requests(Route::History).is_empty());

        bed.agent.emit("reaction.added", &json!({}));
        bed.agent.acknowledge_elsewhere();
        bed.say(200);
        bridge.restart();
        checked(&bed).await;
        assert_no_gap(&bed, &bridge).await;
    };
    tokio::join!(run(Current), run(Cursor));
}

#[tokio::test]
async fn a_crash_just_after_a_first_start_backfills_no_older_history() {
    let bed = InboundTestbed::on_sqlite(Cursor).await;
    bed.say(200);
    bed.agent.acknowledge_elsewhere();
    bed.say(3);
    let mut bridge = bed.setup.lead().await;
    bed.acknowledged().await;
    bridge.kill();
    bridge.restart();
    checked(&bed).await;
    assert_no_gap(&bed, &bridge).await;
}

#[tokio::test]
async fn a_pause_in_the_sockets_delivery_is_no_gap() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let mut bridge = bed.store_and_stop(1).await;
    bed.agent.emit("reaction.added", &json!({}));
    bed.agent.acknowledge_elsewhere();
    bed.agent.hold_events(true);
    bed.say(20);
    bridge.restart();
    bed.until(|counts| counts.heartbeats > 12).await;
    bed.agent.hold_events(false);
    checked(&bed).await;
    assert_no_gap(&bed, &bridge).await;
}

#[tokio::test]
async fn excluded_and_refused_messages_do_not_count_as_missed_after_a_crash() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let setup = bed.setup.clone().set("events.exclude", "message.*");
    let mut bridge = setup.lead().await;
    bed.say_and_wait(20).await;
    bridge.kill();
    bridge.restart();
    checked(&bed).await;
    assert!(bed.stored().await.is_empty());
}

#[tokio::test]
async fn a_clean_restart_reads_no_history() {
    let run = async |generation: Generation| {
        let bed = InboundTestbed::on_sqlite(generation).await;
        bed.store_and_stop(3).await;
        bed.store_and_stop(3).await;
        let coverage = &bed.saved("recent").unwrap()["value"]["coverage"];
        assert!(coverage["doubt"].is_null() && !coverage["since"].is_null());
        assert!(bed.requests(Route::History).is_empty());
    };
    tokio::join!(run(Current), run(After));
}

/// A consumer with a filter makes Relay delete events, and leaves no sign of it.
#[tokio::test]
async fn the_daily_check_finds_what_vanished_without_a_sign() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let ago = |hours| Timestamp::now() - SignedDuration::from_hours(hours);
    let (ana, mut bridge) = (bed.agent.conversation("ana"), bed.pulling().await);
    ana.say_at("stored", ago(30));
    wait_total(&bridge, "events_published", 1).await;
    assert!(bridge.terminate().await.success());
    ana.say_at("vanished", ago(20));
    let taken = bed.agent.acknowledge_elsewhere();
    bed.edit_saved("recent", |saved| saved["value"]["coverage"]["acked_through"] = json!(2));
    bridge.restart();
    wait_total(&bridge, "messages_backfilled", 1).await;
    assert_gap(&bed.assert_exact().await, "other_consumer", &taken);
}
