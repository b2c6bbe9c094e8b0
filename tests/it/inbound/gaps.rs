//! Events that expired before a socket or poll took them.

use jiff::{SignedDuration, Timestamp};
use relay_bridge::sim::Generation::{self, After, Current, Cursor};
use relay_bridge::sim::{Effect, Event, Fault, Options, Route, Spelling};
use serde_json::json;

use super::stage::{Stage, assert_gap, options, wait_total};
use crate::support::{Kind, PATIENCE, eventually, on_every_broker};

/// Stores `before` events, stops the bridge, and lets `missed` expire.
async fn expire(stage: &Stage, before: usize, missed: usize) -> Vec<Event> {
    let mut bridge = stage.pulling().await;
    stage.pass(before).await;
    assert!(bridge.terminate().await.success());
    let missed = stage.say(missed);
    stage.agent.expire_pending();
    missed
}

async fn resynced(stage: &Stage) {
    stage.until(|counts| counts.resyncs > 0).await;
}

async fn the_stream_tells(options: Options, reason: &str) {
    let stage = Stage::with(options).await;
    let missed = expire(&stage, 300, 330).await;
    let _bridge = stage.setup.lead().await;
    if stage.sim.generation() != After {
        resynced(&stage).await;
    }
    stage.say(2);
    assert_gap(&stage.assert_exact().await, reason, &missed);
}

#[tokio::test]
async fn a_full_sync_backfills_exactly_what_was_missed() {
    the_stream_tells(options(Current), "full_sync").await;
}

#[tokio::test]
async fn so_it_does_where_relay_tells_an_agent_only_its_handle() {
    let early = Options {
        early_revision: true,
        ..options(Current)
    };
    the_stream_tells(early, "full_sync").await;
}

#[tokio::test]
async fn an_expired_cursor_is_reconciled() {
    the_stream_tells(options(Cursor), "cursor_expired").await;
}

#[tokio::test]
async fn a_hole_in_the_sequences_is_filled_in_both_spellings() {
    for spelling in [Spelling::Chat, Spelling::Conversation] {
        the_stream_tells(
            Options {
                spelling,
                ..options(After)
            },
            "sequence_hole",
        )
        .await;
    }
}

#[tokio::test]
async fn a_hole_that_took_no_message_is_still_told() {
    let stage = Stage::embedded(After).await;
    expire(&stage, 3, 0).await;
    stage.agent.emit("reaction.added", &json!({}));
    stage.agent.expire_pending();
    stage.say(1);
    let _bridge = stage.setup.lead().await;
    assert_gap(&stage.assert_exact().await, "sequence_hole", &[]);
}

#[tokio::test]
async fn a_log_that_has_expired_from_its_first_event_to_its_last_is_a_hole() {
    let stage = Stage::embedded(After).await;
    expire(&stage, 0, 0).await;
    let long_ago = Timestamp::now() - SignedDuration::from_hours(8 * 24);
    let missed = stage.agent.conversation("ana").say_at("hello?", long_ago);
    stage.agent.expire_pending();
    let bridge = stage.setup.lead().await;
    wait_total(&bridge, "events_published", 2).await;
    assert_gap(&stage.assert_exact().await, "sequence_hole", &[missed]);
}

#[tokio::test]
async fn an_unreadable_chat_is_named_and_stops_nothing() {
    let stage = Stage::embedded(Current).await;
    let mut missed = expire(&stage, 3, 6).await;
    let hidden = stage.agent.conversation("person-1");
    hidden.hide_history(true);
    missed.retain(|event| event.conversation_id.as_deref() != Some(hidden.id()));
    let _bridge = stage.setup.lead().await;
    resynced(&stage).await;
    let own = stage.assert_exact().await;
    assert_gap(&own, "full_sync", &missed);
    assert_eq!(own[0]["data"]["unreadable_chats"], json!([hidden.id()]));
}

#[tokio::test]
async fn a_chat_that_turns_unreadable_half_way_is_named_too() {
    let stage = Stage::embedded(Current).await;
    expire(&stage, 1, 1).await;
    let backfill = Fault::new(Route::History, Effect::Hang).after(1).times(1);
    let (hang, _bridge) = (stage.sim.inject(backfill), stage.setup.start());
    eventually("the backfill", PATIENCE, async || hang.hits() == 1).await;
    let hidden = stage.agent.conversation("person-0");
    hidden.hide_history(true);
    hang.clear();
    resynced(&stage).await;
    let own = stage.assert_exact().await;
    assert_eq!(own.len(), 2);
    assert_eq!(own[1]["data"]["unreadable_chats"], json!([hidden.id()]));
}

#[tokio::test]
async fn relay_is_not_told_while_history_goes_in_circles() {
    for (generation, reason) in [(Current, "full_sync"), (Cursor, "cursor_expired")] {
        let stage = Stage::embedded(generation).await;
        let missed = expire(&stage, 3, 330).await;
        stage.agent.repeat_history_cursor(true);
        let bridge = stage.setup.start();
        bridge.wait_not_ready("cursor came twice").await;
        assert_eq!(stage.agent.counts().resyncs, 0);
        stage.agent.repeat_history_cursor(false);
        resynced(&stage).await;
        assert_gap(&stage.assert_exact().await, reason, &missed);
    }
}

#[tokio::test]
async fn relay_is_not_told_before_the_backfill_is_stored() {
    for (generation, reason) in [(Current, "full_sync"), (Cursor, "cursor_expired")] {
        let stage = Stage::embedded(generation).await;
        let missed = expire(&stage, 3, 9).await;
        // Three reads survey the chats, and three fetch their messages.
        let last_read = Fault::new(Route::History, Effect::Hang).after(5).times(1);
        let (hang, bridge) = (stage.sim.inject(last_read), stage.setup.start());
        eventually("the last read", PATIENCE, async || hang.hits() == 1).await;
        let stall = stage.stall();
        hang.clear();
        bridge.wait_not_ready("broker").await;
        assert_eq!(stage.agent.counts().resyncs, 0);
        drop(stall);
        resynced(&stage).await;
        assert_gap(&stage.assert_exact().await, reason, &missed);
    }
}

#[tokio::test]
async fn a_chat_that_becomes_active_while_the_list_is_paged_is_not_overlooked() {
    let stage = Stage::embedded(Cursor).await;
    expire(&stage, 1, 0).await;
    let say = |number| stage.agent.conversation(&format!("p{number}")).say("hi");
    let mut missed: Vec<_> = (0..105).map(say).collect();
    stage.agent.expire_pending();
    let second_page = Fault::new(Route::Chats, Effect::Hang).after(1).times(1);
    let (hang, _bridge) = (stage.sim.inject(second_page), stage.setup.start());
    eventually("the second page", PATIENCE, async || hang.hits() == 1).await;
    missed.push(say(0));
    hang.clear();
    resynced(&stage).await;
    assert_gap(&stage.assert_exact().await, "cursor_expired", &missed);
}

async fn a_lost_answer_is_survived(generation: Generation, route: Route, reason: &str) {
    let stage = Stage::embedded(generation).await;
    let missed = expire(&stage, 3, 6).await;
    stage
        .sim
        .inject(Fault::new(route, Effect::LoseResponse).times(1));
    let _bridge = stage.setup.lead().await;
    resynced(&stage).await;
    stage.say(1);
    assert_gap(&stage.assert_exact().await, reason, &missed);
}

#[tokio::test]
async fn a_lost_answer_during_a_recovery_doubles_nothing() {
    a_lost_answer_is_survived(Cursor, Route::Reconcile, "cursor_expired").await;
    a_lost_answer_is_survived(Current, Route::History, "full_sync").await;
}

on_every_broker!(a_recovery_that_is_killed_resumes_without_doubling);

async fn a_recovery_that_is_killed_resumes_without_doubling(kind: Kind) {
    let stage = Stage::on(kind, Current).await;
    let missed = expire(&stage, 3, 9).await;
    let second_chat = Fault::new(Route::History, Effect::Hang).after(4).times(1);
    let (hang, mut bridge) = (stage.sim.inject(second_chat), stage.setup.start());
    eventually("the second chat", PATIENCE, async || hang.hits() == 1).await;
    bridge.kill();
    bridge.restart();
    resynced(&stage).await;
    let mut own = stage.assert_exact().await;
    // Kafka's partitions are read in no common order.
    own.sort_by_key(|event| event["event_type"] != "bridge.gap");
    assert_gap(&own, "full_sync", &missed);
}
