//! Webhooks that Relay gave up on. Hours pass by moving the saved times back.

use jiff::{SignedDuration, Timestamp};
use relay_bridge::sim::Generation::{After, Current, Cursor};
use relay_bridge::sim::{Effect, Event, Fault, Options, Route};
use serde_json::json;

use super::testbed::{
    InboundTestbed, assert_backfilled, assert_gap, options, wait_log, wait_total,
};
use crate::support::tools::wrong_clock;
use crate::support::{Bridge, Kind, TEST_TIMEOUT, eventually, on_every_broker};

fn ago(minutes: i64) -> Timestamp {
    Timestamp::now() - SignedDuration::from_mins(minutes)
}

fn say(bed: &InboundTestbed, person: &str, minutes_ago: i64) -> Event {
    bed.agent.conversation(person).say_at("hi", ago(minutes_ago))
}

async fn dropped(bed: &InboundTestbed, say: impl FnOnce() -> Event) -> Event {
    bed.acknowledged().await;
    bed.agent.drop_webhooks(1);
    let event = say();
    bed.acknowledged().await;
    event
}

fn saved_time(bed: &InboundTestbed, field: &str) -> Option<Timestamp> {
    let time = bed.saved("recent")?["value"]["coverage"][field].take();
    serde_json::from_value(time).unwrap()
}

/// A running bridge that first started this long ago. Its next check is far off, or else due.
async fn started(bed: &InboundTestbed, minutes_ago: i64, checked_minutes_ago: i64) -> Bridge {
    let (mut bridge, _) = bed.lead_with_webhooks().await;
    let covered = async || saved_time(bed, "since").is_some();
    eventually("the first start", TEST_TIMEOUT, covered).await;
    assert!(bridge.terminate().await.success());
    bed.edit_saved("recent", |saved| {
        saved["value"]["coverage"]["since"] = json!(ago(minutes_ago));
        saved["value"]["coverage"]["checked_until"] = json!(ago(checked_minutes_ago));
    });
    bridge.restart();
    bridge.wait_role("leader").await;
    bridge
}

/// Restarts the bridge with a check due, and waits for the end of that check.
async fn check_at_start(bed: &InboundTestbed, bridge: &mut Bridge, field: &str, minutes_ago: i64) {
    assert!(bridge.terminate().await.success());
    bed.edit_saved("recent", |saved| saved["value"]["coverage"][field] = json!(ago(minutes_ago)));
    bridge.restart();
    eventually("the check", TEST_TIMEOUT, async || saved_time(bed, field) > Some(ago(35))).await;
}

#[tokio::test]
async fn a_check_that_is_due_runs_at_the_start_and_leaves_what_relay_still_retries() {
    let run = async |options| {
        let bed = InboundTestbed::with(options).await;
        let mut bridge = started(&bed, 120, 0).await;
        let missed = dropped(&bed, || say(&bed, "ana", 50)).await;
        (0..600).for_each(|_| drop(say(&bed, "ana", 45)));
        bed.acknowledged().await;
        bed.agent.hold_events(true);
        say(&bed, "ana", 20);
        check_at_start(&bed, &mut bridge, "checked_until", 60).await;
        bed.agent.hold_events(false);
        assert_gap(&bed.assert_exact().await, "webhook_silence", &[missed]);
    };
    let early = Options { early_revision: true, ..options(Current) };
    tokio::join!(run(options(Current)), run(early), run(options(Cursor)));
}

on_every_broker!(one_dropped_webhook_among_many_is_backfilled_through_a_crash);

async fn one_dropped_webhook_among_many_is_backfilled_through_a_crash(kind: Kind) {
    let mut bed = InboundTestbed::on(kind, Current).await;
    bed.setup = bed.setup.set("webhook.retry_window", "15s");
    let (mut bridge, _) = bed.lead_with_webhooks().await;
    // A burst puts the simulator's clock ahead, so the bridge reads it first.
    wait_total(&bridge, "history_requests", 1).await;
    let missed = dropped(&bed, || say(&bed, "ana", 0)).await;
    bed.say_and_wait(600).await;
    bridge.kill();
    bridge.restart();
    wait_total(&bridge, "messages_backfilled", 1).await;
    let pages = bed.agent.counts().history_pages;
    bed.until(move |counts| counts.history_pages > pages + 12).await;
    let mut own = bed.assert_exact().await;
    own.sort_by_key(|event| event["event_type"] != "bridge.gap");
    assert_gap(&own, "webhook_silence", &[missed]);
}

#[tokio::test]
async fn so_it_is_on_after() {
    let mut bed = InboundTestbed::on_sqlite(After).await;
    bed.setup = bed.setup.set("webhook.retry_window", "3s");
    let (bridge, _) = bed.lead_with_webhooks().await;
    bed.agent.drop_webhooks(1);
    let missed = bed.say(1);
    wait_total(&bridge, "messages_backfilled", 1).await;
    let own: Vec<_> = bed.stored().await.iter().map(|it| it.json()).collect();
    assert_gap(&own, "webhook_silence", &missed);
}

#[tokio::test]
async fn idle_chats_are_read_once_a_day_and_active_ones_at_each_check() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let mut bridge = started(&bed, 20 * 60, 0).await;
    let idle = dropped(&bed, || say(&bed, "idle", 19 * 60)).await;
    (0..40).for_each(|number| drop(say(&bed, &format!("p{number}"), 10 * 60)));
    let active = dropped(&bed, || say(&bed, "active", 50)).await;

    check_at_start(&bed, &mut bridge, "checked_until", 60).await;
    assert_eq!(bed.requests(Route::History).len(), 1);
    assert_eq!(bed.requests(Route::Chats).len(), 3);
    check_at_start(&bed, &mut bridge, "since", 23 * 60).await;
    assert_eq!(bed.requests(Route::History).len(), 1 + 42);

    let mut own = bed.assert_exact().await;
    own.retain(|event| event["event_type"] != "bridge.gap");
    assert_backfilled(&own, &[idle, active]);
}

#[tokio::test]
async fn a_chat_that_fails_during_a_routine_check_is_retried() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let mut bridge = started(&bed, 120, 0).await;
    let missed = dropped(&bed, || say(&bed, "ana", 50)).await;
    let fault = bed.sim.inject(Fault::new(Route::History, Effect::status(500)));
    check_at_start(&bed, &mut bridge, "checked_until", 60).await;
    wait_log(&bridge, "history cannot be read").await;
    fault.clear();
    wait_total(&bridge, "messages_backfilled", 1).await;
    assert_gap(&bed.assert_exact().await, "webhook_silence", &[missed]);
}

/// Twenty webhooks are given up, and the restarted bridge backfills them.
async fn twenty_are_backfilled(bed: &InboundTestbed, bridge: &mut Bridge) {
    let missed = bed.expire(20);
    bridge.restart();
    wait_total(bridge, "messages_backfilled", 20).await;
    assert_gap(&bed.assert_exact().await, "webhook_silence", &missed);
}

#[tokio::test]
async fn one_start_with_the_clock_a_day_ahead_hides_nothing() {
    let mut bed = InboundTestbed::on_sqlite(Current).await;
    bed.setup = bed.setup.webhooks().set("webhook.retry_window", "3s");
    let clock = wrong_clock(86_400).await;
    let mut ahead = bed.setup.clone().env("LD_PRELOAD", clock.display()).lead().await;
    let covered = async || saved_time(&bed, "since").is_some();
    eventually("the first start", TEST_TIMEOUT, covered).await;
    assert!(ahead.terminate().await.success());
    let (mut bridge, _) = bed.lead_with_webhooks().await;
    bed.say_and_wait(3).await;
    assert!(bridge.terminate().await.success());
    twenty_are_backfilled(&bed, &mut bridge).await;
}

#[tokio::test]
async fn a_watermark_from_a_clock_that_was_a_day_ahead_hides_nothing() {
    let mut bed = InboundTestbed::on_sqlite(Current).await;
    bed.setup = bed.setup.set("webhook.retry_window", "3s");
    let mut bridge = started(&bed, 0, 0).await;
    assert!(bridge.terminate().await.success());
    // As version 0.1.0 left it.
    bed.edit_saved("recent", |saved| {
        saved["value"].as_object_mut().unwrap().remove("coverage");
        saved["value"]["watermark"] = json!(ago(-24 * 60));
    });
    twenty_are_backfilled(&bed, &mut bridge).await;
}

#[tokio::test]
async fn webhooks_that_were_dropped_before_a_change_of_transport_are_backfilled() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let (mut hooked, webhook) = bed.lead_with_webhooks().await;
    bed.say_and_wait(3).await;
    let missed = dropped(&bed, || say(&bed, "ana", 0)).await;
    assert!(hooked.terminate().await.success());
    webhook.remove();
    let bridge = bed.setup.lead().await;
    assert_gap(&bed.filled(&bridge).await, "webhook_silence", &[missed]);
}
