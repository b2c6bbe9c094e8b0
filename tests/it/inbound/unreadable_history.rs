//! Gaps during which Relay will not show some of its history.

use relay_bridge::sim::Generation::{Current, Cursor};
use relay_bridge::sim::{Effect, Event, Fault, Options, Route};
use serde_json::json;

use super::testbed::{
    InboundTestbed, assert_backfilled, assert_gap, options, wait_log, wait_total,
};
use crate::support::{TEST_TIMEOUT, eventually};

#[tokio::test]
async fn a_chat_that_relay_refuses_is_named_and_stops_nothing() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    bed.store_and_stop(3).await;
    let mut missed = bed.expire(6);
    let hidden = bed.agent.conversation("person-1");
    hidden.hide_history(true);
    missed.retain(|event| event.conversation_id.as_deref() != Some(hidden.id()));
    let bridge = bed.setup.lead().await;
    let own = bed.filled(&bridge).await;
    assert_gap(&own, "full_sync", &missed);
    assert_eq!(own[0]["data"]["unreadable_chats"], json!([hidden.id()]));
}

#[tokio::test]
async fn a_chat_that_fails_is_named_lets_events_flow_and_is_retried_until_filled() {
    let run = async |generation, reason, restart| {
        let bed = InboundTestbed::on_sqlite(generation).await;
        bed.store_and_stop(3).await;
        let (missed, broken) = (bed.expire(6), bed.agent.conversation("person-1"));
        let fault = Fault::new(Route::History, Effect::status(500)).conversation(&broken);
        let (fault, mut bridge) = (bed.sim.inject(fault), bed.setup.lead().await);
        bed.say_and_wait(3).await;
        wait_total(&bridge, "messages_backfilled", 4).await;
        if restart {
            assert!(bridge.terminate().await.success());
            bridge.restart();
        }
        let before = fault.hits();
        eventually("a retry", TEST_TIMEOUT, async || fault.hits() > before).await;
        wait_log(&bridge, "history cannot be read").await;
        fault.clear();

        let own = bed.filled(&bridge).await;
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
        let bed = InboundTestbed::on_sqlite(Current).await;
        bed.store_and_stop(3).await;
        let missed = bed.expire(330);
        match in_circles {
            true => bed.agent.repeat_history_cursor(true),
            false => drop(bed.sim.inject(Fault::new(Route::Chats, Effect::Html(502)))),
        }
        let bridge = bed.setup.lead().await;
        bed.say_and_wait(3).await;
        wait_log(&bridge, "history cannot be read").await;
        bed.agent.repeat_history_cursor(false);
        bed.sim.clear_faults();
        assert_gap(&bed.filled(&bridge).await, "full_sync", &missed);
    };
    tokio::join!(run(true), run(false));
}

/// Another consumer takes five messages of two chats. The third chat may be failing.
fn taken_elsewhere(bed: &InboundTestbed) -> Vec<Event> {
    (0..5).for_each(|number| drop(bed.agent.conversation(&format!("p{}", number % 2)).say("hi")));
    bed.agent.acknowledge_elsewhere()
}

#[tokio::test]
async fn a_refusal_of_every_chat_is_retried() {
    let bed = InboundTestbed::on_sqlite(Cursor).await;
    let mut bridge = bed.store_and_stop(3).await;
    let taken = taken_elsewhere(&bed);
    let fault = bed.sim.inject(Fault::new(Route::History, Effect::status(403)));
    bridge.restart();
    wait_log(&bridge, "history cannot be read").await;
    fault.clear();
    assert_gap(&bed.filled(&bridge).await, "other_consumer", &taken);
}

#[tokio::test]
async fn a_failing_chat_hides_no_later_gap_and_outlasts_a_restart_and_a_new_token() {
    let mut bed = InboundTestbed::on_sqlite(Cursor).await;
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, bed.agent.token()).unwrap();
    bed.setup =
        bed.setup.env("RELAY_AGENT_TOKEN", "").set("relay.token_file", token.path().display());
    let mut bridge = bed.store_and_stop(3).await;
    let broken = bed.agent.conversation("broken");
    let fault = Fault::new(Route::History, Effect::status(500)).conversation(&broken);
    let fault = bed.sim.inject(fault);
    broken.say("hi");
    let mut missed = Vec::new();
    for _ in 0..2 {
        missed.extend(taken_elsewhere(&bed));
        bridge.restart();
        wait_total(&bridge, "gaps", 1).await;
        eventually("a failed retry", TEST_TIMEOUT, async || {
            bed.saved("recent").unwrap()["value"]["coverage"]["doubt"]["failing_chats"] != json!([])
                && bridge.status().await["totals"]["messages_backfilled"] == 5
        })
        .await;
        assert!(bridge.terminate().await.success());
    }
    let before = fault.hits();
    bridge.restart();
    eventually("another failure", TEST_TIMEOUT, async || fault.hits() > before + 1).await;
    std::fs::write(&token, bed.agent.rotate_token()).unwrap();
    let accepted = async || bridge.log().matches("Relay accepts the token").count() == 5;
    eventually("the new token", TEST_TIMEOUT, accepted).await;
    fault.clear();

    let mut own = bed.filled(&bridge).await;
    own.retain(|event| event["event_type"] != "bridge.gap");
    assert_backfilled(&own, &missed);
    assert_eq!(bridge.status().await["totals"]["gaps"], 0);
}

#[tokio::test]
async fn agents_that_wait_for_history_hold_up_no_other_agents_poll() {
    let many = Options { agents: 40, ..options(Cursor) };
    let bed = InboundTestbed::with(many).await;
    let agents = bed.sim.agents();
    for agent in &agents[1..] {
        agent.conversation("ana").say("hi");
        agent.expire_pending();
    }
    let hang = bed.sim.inject(Fault::new(Route::History, Effect::Hang));
    let (setup, _file) = bed.with_all_agents();
    let _bridge = setup.start();
    eventually("every gap", TEST_TIMEOUT, async || hang.hits() >= 39).await;
    bed.say_and_wait(1).await;
    assert!(agents.iter().all(|agent| agent.counts().resyncs == 0));
}
