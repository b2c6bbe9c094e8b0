use relay_bridge::sim::Generation::{self, Current, Cursor};

use super::stage::{Stage, wait_total};
use crate::support::{Kind, on_every_broker};

on_every_broker!(
    a_kill_with_lost_acks_stores_each_event_once,
    a_kill_in_mid_stream_repeats_one_window_at_most
);

async fn a_kill_with_lost_acks_stores_each_event_once(kind: Kind) {
    let crash = async |webhooks: bool| {
        let stage = Stage::on(kind, Current).await;
        let mut bridge = match webhooks {
            true => stage.lead_with_webhooks().await.0,
            false => stage.pulling().await,
        };
        stage.say_and_wait(20).await;
        stage.agent.lose_acks(true);
        stage.agent.renumber_on_replay(true);
        stage.say(50);
        wait_total(&bridge, "events_published", 70).await;
        bridge.kill();
        stage.agent.lose_acks(false);
        bridge.restart();
        stage.say(5);
        stage.assert_exact_but_for(50).await;
    };
    tokio::join!(crash(false), crash(true));
}

async fn a_kill_in_mid_stream_repeats_one_window_at_most(kind: Kind) {
    let crash = async |generation: Generation, window| {
        let stage = Stage::on(kind, generation).await;
        let mut bridge = stage.pulling().await;
        stage.agent.hold_events(true);
        stage.say(600);
        stage.agent.hold_events(false);
        stage.until(|counts| counts.delivered > 250).await;
        bridge.kill();
        bridge.restart();
        stage.assert_exact_but_for(window).await;
    };
    tokio::join!(crash(Current, 64), crash(Cursor, 100));
}

#[tokio::test]
async fn a_replay_from_before_the_checkpoint_and_beyond_the_window_is_stored_once() {
    let stage = Stage::on_sqlite(Current).await;
    let mut bridge = stage.pulling().await;
    stage.agent.lose_acks(true);
    stage.say(700);
    wait_total(&bridge, "events_published", 700).await;
    assert!(bridge.terminate().await.success());
    stage.agent.lose_acks(false);
    bridge.restart();
    assert!(stage.assert_exact().await.is_empty());
}
