//! The leader is killed while events are in flight.

use relay_bridge::sim::Generation::{self, Current, Cursor};

use super::testbed::{InboundTestbed, wait_total};
use crate::support::{Kind, on_every_broker};

on_every_broker!(
    a_kill_with_lost_acks_stores_each_event_once,
    a_kill_in_mid_stream_repeats_one_window_at_most
);

async fn a_kill_with_lost_acks_stores_each_event_once(kind: Kind) {
    let crash = async |webhooks: bool| {
        let bed = InboundTestbed::on(kind, Current).await;
        let mut bridge = match webhooks {
            true => bed.lead_with_webhooks().await.0,
            false => bed.pulling().await,
        };
        bed.say_and_wait(20).await;
        bed.agent.lose_acks(true);
        bed.agent.renumber_on_replay(true);
        bed.say(50);
        wait_total(&bridge, "events_published", 70).await;
        bridge.kill();
        bed.agent.lose_acks(false);
        bridge.restart();
        bed.say(5);
        bed.assert_exact_but_for(50).await;
    };
    tokio::join!(crash(false), crash(true));
}

async fn a_kill_in_mid_stream_repeats_one_window_at_most(kind: Kind) {
    let crash = async |generation: Generation, window| {
        let bed = InboundTestbed::on(kind, generation).await;
        let mut bridge = bed.pulling().await;
        bed.agent.hold_events(true);
        bed.say(600);
        bed.agent.hold_events(false);
        bed.until(|counts| counts.delivered > 250).await;
        bridge.kill();
        bridge.restart();
        bed.assert_exact_but_for(window).await;
    };
    tokio::join!(crash(Current, 64), crash(Cursor, 100));
}

#[tokio::test]
async fn a_replay_from_before_the_checkpoint_and_beyond_the_window_is_stored_once() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let mut bridge = bed.pulling().await;
    bed.agent.lose_acks(true);
    bed.say(700);
    wait_total(&bridge, "events_published", 700).await;
    assert!(bridge.terminate().await.success());
    bed.agent.lose_acks(false);
    bridge.restart();
    assert!(bed.assert_exact().await.is_empty());
}
