//! Webhooks that Relay gave up on. Hours pass by moving the saved times back.

use jiff::{SignedDuration, Timestamp};
use relay_bridge::sim::Generation::Current;
use relay_bridge::sim::{Effect, Event, Fault, Options, Route};
use serde_json::json;

use super::stage::{Stage, assert_backfilled, assert_gap, options, wait_total};
use crate::support::{Bridge, PATIENCE, eventually};

fn ago(hours: i64) -> Timestamp {
    Timestamp::now() - SignedDuration::from_hours(hours)
}

fn say(stage: &Stage, hours_ago: i64) -> Event {
    stage.agent.conversation("ana").say_at("hi", ago(hours_ago))
}

/// A stopped bridge that stored its last webhook five hours ago.
async fn fallen_silent(stage: &Stage) -> Bridge {
    let (mut bridge, _) = stage.hooked().await;
    eventually("the leader's first look", PATIENCE, async || {
        stage.saved("recent").is_some()
    })
    .await;
    say(stage, 5);
    wait_total(&bridge, "events_published", 1).await;
    assert!(bridge.terminate().await.success());
    stage.edit_saved("recent", |saved| {
        saved["value"]["watermark"] = json!(ago(6));
        saved["value"]["heard_at"] = json!(ago(5));
    });
    bridge
}

async fn history_is_read(stage: &Stage) {
    eventually("the watermark to move", PATIENCE, async || {
        let watermark = stage.saved("recent").unwrap()["value"]["watermark"].take();
        serde_json::from_value::<Timestamp>(watermark).unwrap() > ago(1)
    })
    .await;
}

#[tokio::test]
async fn what_relay_gave_up_on_is_backfilled_and_what_it_retries_is_not() {
    let stage = Stage::embedded(Current).await;
    let mut bridge = fallen_silent(&stage).await;
    let missed = [say(&stage, 4), say(&stage, 2)];
    stage.agent.expire_pending();
    say(&stage, 0);
    bridge.restart();
    history_is_read(&stage).await;
    assert_gap(&stage.assert_exact().await, "webhook_silence", &missed);
}

#[tokio::test]
async fn silence_with_nothing_missed_is_no_gap() {
    let quiet = async |early_revision| {
        let stage = Stage::with(Options {
            early_revision,
            ..options(Current)
        })
        .await;
        let mut bridge = fallen_silent(&stage).await;
        bridge.restart();
        history_is_read(&stage).await;
        assert!(stage.assert_exact().await.is_empty());
    };
    tokio::join!(quiet(false), quiet(true));
}

#[tokio::test]
async fn a_silence_that_went_on_after_its_recovery_broke_off_is_filled_to_its_end() {
    let stage = Stage::embedded(Current).await;
    let mut bridge = fallen_silent(&stage).await;
    let missed = [say(&stage, 4), say(&stage, 2)];
    stage.agent.expire_pending();
    let backfill = Fault::new(Route::History, Effect::Hang).after(1).times(1);
    let hang = stage.sim.inject(backfill);
    bridge.restart();
    eventually("the backfill", PATIENCE, async || hang.hits() == 1).await;
    bridge.kill();
    stage.edit_saved("recovery", |saved| saved["value"]["until"] = json!(ago(3)));
    bridge.restart();
    history_is_read(&stage).await;
    let mut own = stage.assert_exact().await;
    own.retain(|event| event["event_type"] != "bridge.gap");
    assert_backfilled(&own, &missed);
}
