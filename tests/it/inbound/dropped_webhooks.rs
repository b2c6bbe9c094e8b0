//! Webhooks that Relay gave up on. Hours pass by moving the saved times back.

use jiff::{SignedDuration, Timestamp};
use relay_bridge::sim::Generation::{After, Current, Cursor};
use relay_bridge::sim::{Effect, Event, Fault, Options, Route};
use serde_json::json;

use super::stage::{Stage, assert_backfilled, assert_gap, options, wait_log, wait_total};
use crate::support::tools::wrong_clock;
use crate::support::{Bridge, Kind, PATIENCE, eventually, on_every_broker};

fn ago(minutes: i64) -> Timestamp {
    Timestamp::now() - SignedDuration::from_mins(minutes)
}

fn say(stage: &Stage, person: &str, minutes_ago: i64) -> Event {
    stage
        .agent
        .conversation(person)
        .say_at("hi", ago(minutes_ago))
}

async fn dropped(stage: &Stage, say: impl FnOnce() -> Event) -> Event {
    stage.acknowledged().await;
    stage.agent.drop_webhooks(1);
    let event = say();
    stage.acknowledged().await;
    event
}

fn saved_time(stage: &Stage, field: &str) -> Option<Timestamp> {
    let time = stage.saved("recent")?["value"]["coverage"][field].take();
    serde_json::from_value(time).unwrap()
}

/// A running bridge that first started this long ago. Its next check is far off, or else due.
async fn started(stage: &Stage, minutes_ago: i64, checked_minutes_ago: i64) -> Bridge {
    let (mut bridge, _) = stage.lead_with_webhooks().await;
    let covered = async || saved_time(stage, "since").is_some();
    eventually("the first start", PATIENCE, covered).await;
    assert!(bridge.terminate().await.success());
    stage.edit_saved("recent", |saved| {
        saved["value"]["coverage"]["since"] = json!(ago(minutes_ago));
        saved["value"]["coverage"]["checked_until"] = json!(ago(checked_minutes_ago));
    });
    bridge.restart();
    bridge.wait_role("leader").await;
    bridge
}

/// Restarts the bridge with a check due, and waits for the end of that check.
async fn check_at_start(stage: &Stage, bridge: &mut Bridge, field: &str, minutes_ago: i64) {
    assert!(bridge.terminate().await.success());
    stage.edit_saved("recent", |saved| {
        saved["value"]["coverage"][field] = json!(ago(minutes_ago))
    });
    bridge.restart();
    eventually("the check", PATIENCE, async || {
        saved_time(stage, field) > Some(ago(35))
    })
    .await;
}

#[tokio::test]
async fn a_check_that_is_due_runs_at_the_start_and_leaves_what_relay_still_retries() {
    let run = async |options| {
        let stage = Stage::with(options).await;
        let mut bridge = started(&stage, 120, 0).await;
        let missed = dropped(&stage, || say(&stage, "ana", 50)).await;
        (0..600).for_each(|_| drop(say(&stage, "ana", 45)));
        stage.acknowledged().await;
        stage.agent.hold_events(true);
        say(&stage, "ana", 20);
        check_at_start(&stage, &mut bridge, "checked_until", 60).await;
        stage.agent.hold_events(false);
        assert_gap(&stage.assert_exact().await, "webhook_silence", &[missed]);
    };
    let early = Options {
        early_revision: true,
        ..options(Current)
    };
    tokio::join!(run(options(Current)), run(early), run(options(Cursor)));
}

on_every_broker!(one_dropped_webhook_among_many_is_backfilled_through_a_crash);

async fn one_dropped_webhook_among_many_is_backfilled_through_a_crash(kind: Kind) {
    let mut stage = Stage::on(kind, Current).await;
    stage.setup = stage.setup.set("webhook.retry_window", "15s");
    let (mut bridge, _) = stage.lead_with_webhooks().await;
    // A burst puts the simulator's clock ahead, so the bridge reads it first.
    wait_total(&bridge, "history_requests", 1).await;
    let missed = dropped(&stage, || say(&stage, "ana", 0)).await;
    stage.say_and_wait(600).await;
    bridge.kill();
    bridge.restart();
    wait_total(&bridge, "messages_backfilled", 1).await;
    let pages = stage.agent.counts().history_pages;
    stage
        .until(move |counts| counts.history_pages > pages + 12)
        .await;
    let mut own = stage.assert_exact().await;
    own.sort_by_key(|event| event["event_type"] != "bridge.gap");
    assert_gap(&own, "webhook_silence", &[missed]);
}

#[tokio::test]
async fn so_it_is_on_after() {
    let mut stage = Stage::on_sqlite(After).await;
    stage.setup = stage.setup.set("webhook.retry_window", "3s");
    let (bridge, _) = stage.lead_with_webhooks().await;
    stage.agent.drop_webhooks(1);
    let missed = stage.say(1);
    wait_total(&bridge, "messages_backfilled", 1).await;
    let own: Vec<_> = stage.stored().await.iter().map(|it| it.json()).collect();
    assert_gap(&own, "webhook_silence", &missed);
}

#[tokio::test]
async fn idle_chats_are_read_once_a_day_and_active_ones_at_each_check() {
    let stage = Stage::on_sqlite(Current).await;
    let mut bridge = started(&stage, 20 * 60, 0).await;
    let idle = dropped(&stage, || say(&stage, "idle", 19 * 60)).await;
    (0..40).for_each(|number| drop(say(&stage, &format!("p{number}"), 10 * 60)));
    let active = dropped(&stage, || say(&stage, "active", 50)).await;

    check_at_start(&stage, &mut bridge, "checked_until", 60).await;
    assert_eq!(stage.requests(Route::History).len(), 1);
    assert_eq!(stage.requests(Route::Chats).len(), 3);
    check_at_start(&stage, &mut bridge, "since", 23 * 60).await;
    assert_eq!(stage.requests(Route::History).len(), 1 + 42);

    let mut own = stage.assert_exact().await;
    own.retain(|event| event["event_type"] != "bridge.gap");
    assert_backfilled(&own, &[idle, active]);
}

#[tokio::test]
async fn a_chat_that_fails_during_a_routine_check_is_retried() {
    let stage = Stage::on_sqlite(Current).await;
    let mut bridge = started(&stage, 120, 0).await;
    let missed = dropped(&stage, || say(&stage, "ana", 50)).await;
    let fault = (stage.sim).inject(Fault::new(Route::History, Effect::status(500)));
    check_at_start(&stage, &mut bridge, "checked_until", 60).await;
    wait_log(&bridge, "history cannot be read").await;
    fault.clear();
    wait_total(&bridge, "messages_backfilled", 1).await;
    assert_gap(&stage.assert_exact().await, "webhook_silence", &[missed]);
}

/// Twenty webhooks are given up, and the restarted bridge backfills them.
async fn twenty_are_backfilled(stage: &Stage, bridge: &mut Bridge) {
    let missed = stage.expire(20);
    bridge.restart();
    wait_total(bridge, "messages_backfilled", 20).await;
    assert_gap(&stage.assert_exact().await, "webhook_silence", &missed);
}

#[tokio::test]
async fn one_start_with_the_clock_a_day_ahead_hides_nothing() {
    let mut stage = Stage::on_sqlite(Current).await;
    stage.setup = (stage.setup.webhooks()).set("webhook.retry_window", "3s");
    let clock = wrong_clock(86_400).await;
    let mut ahead = stage
        .setup
        .clone()
        .env("LD_PRELOAD", clock.display())
        .lead()
        .await;
    let covered = async || saved_time(&stage, "since").is_some();
    eventually("the first start", PATIENCE, covered).await;
    assert!(ahead.terminate().await.success());
    let (mut bridge, _) = stage.lead_with_webhooks().await;
    stage.say_and_wait(3).await;
    assert!(bridge.terminate().await.success());
    twenty_are_backfilled(&stage, &mut bridge).await;
}

#[tokio::test]
async fn a_watermark_from_a_clock_that_was_a_day_ahead_hides_nothing() {
    let mut stage = Stage::on_sqlite(Current).await;
    stage.setup = stage.setup.set("webhook.retry_window", "3s");
    let mut bridge = started(&stage, 0, 0).await;
    assert!(bridge.terminate().await.success());
    // As version 0.1.0 left it.
    stage.edit_saved("recent", |saved| {
        saved["value"].as_object_mut().unwrap().remove("coverage");
        saved["value"]["watermark"] = json!(ago(-24 * 60));
    });
    twenty_are_backfilled(&stage, &mut bridge).await;
}

#[tokio::test]
async fn webhooks_that_were_dropped_before_a_change_of_transport_are_backfilled() {
    let stage = Stage::on_sqlite(Current).await;
    let (mut hooked, webhook) = stage.lead_with_webhooks().await;
    stage.say_and_wait(3).await;
    let missed = dropped(&stage, || say(&stage, "ana", 0)).await;
    assert!(hooked.terminate().await.success());
    webhook.remove();
    let bridge = stage.setup.lead().await;
    assert_gap(&stage.filled(&bridge).await, "webhook_silence", &[missed]);
}
