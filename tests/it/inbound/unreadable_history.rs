//! Gaps during which Relay will not show some of its history.

use relay_bridge::sim::Generation::{Current, Cursor};
use relay_bridge::sim::{Effect, Fault, Route};
use serde_json::json;

use super::stage::{Stage, assert_gap, wait_log, wait_total};
use crate::support::{PATIENCE, eventually};

#[tokio::test]
async fn a_chat_that_relay_refuses_is_named_and_stops_nothing() {
    let stage = Stage::embedded(Current).await;
    stage.store_and_stop(3).await;
    let mut missed = stage.expire(6);
    let hidden = stage.agent.conversation("person-1");
    hidden.hide_history(true);
    missed.retain(|event| event.conversation_id.as_deref() != Some(hidden.id()));
    let bridge = stage.setup.lead().await;
    let own = stage.filled(&bridge).await;
    assert_gap(&own, "full_sync", &missed);
    assert_eq!(own[0]["data"]["unreadable_chats"], json!([hidden.id()]));
}

#[tokio::test]
async fn a_chat_that_fails_is_named_lets_events_flow_and_is_retried_until_filled() {
    let run = async |generation, reason, restart| {
        let stage = Stage::embedded(generation).await;
        stage.store_and_stop(3).await;
        let (missed, broken) = (stage.expire(6), stage.agent.conversation("person-1"));
        let fault = Fault::new(Route::History, Effect::status(500)).conversation(&broken);
        let (fault, mut bridge) = (stage.sim.inject(fault), stage.setup.lead().await);
        stage.pass(3).await;
        wait_total(&bridge, "messages_backfilled", 4).await;
        if restart {
            assert!(bridge.terminate().await.success());
            bridge.restart();
        }
        let before = fault.hits();
        eventually("a retry", PATIENCE, async || fault.hits() > before).await;
        wait_log(&bridge, "history cannot be read").await;
        fault.clear();

        let own = stage.filled(&bridge).await;
        assert_gap(&own, reason, &missed);
        assert_eq!(own[0]["data"]["unreadable_chats"], json!([broken.id()]));
    };
    tokio::join!(
        run(Current, "full_sync", false),
        run(Current, "full_sync", true),
        run(Cursor, "cursor_expired", false)
    );
}

#[tokio::test]
async fn events_flow_while_no_history_can_be_read_and_the_gap_is_filled_afterwards() {
    let run = async |in_circles: bool| {
        let stage = Stage::embedded(Current).await;
        stage.store_and_stop(3).await;
        let missed = stage.expire(330);
        match in_circles {
            true => stage.agent.repeat_history_cursor(true),
            false => drop(
                stage
                    .sim
                    .inject(Fault::new(Route::Chats, Effect::Html(502))),
            ),
        }
        let bridge = stage.setup.lead().await;
        stage.pass(3).await;
        wait_log(&bridge, "history cannot be read").await;
        stage.agent.repeat_history_cursor(false);
        stage.sim.clear_faults();
        assert_gap(&stage.filled(&bridge).await, "full_sync", &missed);
    };
    tokio::join!(run(true), run(false));
}
