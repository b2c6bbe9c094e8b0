//! Events that expired before a socket or poll took them.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use relay_bridge::sim::Generation::{self, After, Current, Cursor};
use relay_bridge::sim::{Effect, Event, Fault, Options, Route, Spelling};
use serde_json::json;

use super::testbed::{InboundTestbed, assert_gap, options, wait_total};
use crate::support::bridge::http_client;
use crate::support::{Kind, TEST_TIMEOUT, eventually, on_every_broker};

const REPORTING: [(Generation, &str); 2] = [(Current, "full_sync"), (Cursor, "cursor_expired")];

/// Stores `before` events, stops the bridge, and lets `missed` expire.
async fn expire(bed: &InboundTestbed, before: usize, missed: usize) -> Vec<Event> {
    bed.store_and_stop(before).await;
    bed.expire(missed)
}

async fn resynced(bed: &InboundTestbed) {
    bed.until(|counts| counts.resyncs > 0).await;
}

/// Runs `test` on both API versions that make the bridge confirm a gap.
async fn on_both(test: impl AsyncFn(InboundTestbed, &str)) {
    let run = async |(generation, reason)| {
        test(InboundTestbed::on_sqlite(generation).await, reason).await
    };
    futures_util::future::join_all(REPORTING.map(run)).await;
}

/// Each event is stamped 1.9 s after its message, so the stored events are later than the missed
/// messages.
async fn only_the_expired_are_backfilled(options: Options, reason: &str) {
    let bed = InboundTestbed::with(options).await;
    let missed = expire(&bed, 600, 100).await;
    bed.say(3000);
    let bridge = bed.setup.lead().await;
    assert_gap(&bed.filled(&bridge).await, reason, &missed);
    let totals = &bridge.status().await["totals"];
    assert_eq!([&totals["gaps"], &totals["messages_backfilled"]], [1, 100]);
}

#[tokio::test]
async fn a_full_sync_backfills_what_expired_and_not_what_still_waits() {
    only_the_expired_are_backfilled(options(Current), "full_sync").await;
}

#[tokio::test]
async fn so_it_does_where_relay_tells_an_agent_only_its_handle() {
    let early = Options { early_revision: true, ..options(Current) };
    only_the_expired_are_backfilled(early, "full_sync").await;
}

#[tokio::test]
async fn an_expired_cursor_is_reconciled() {
    only_the_expired_are_backfilled(options(Cursor), "cursor_expired").await;
}

#[tokio::test]
async fn a_hole_in_the_sequences_is_filled_in_both_spellings() {
    let spelt = |spelling| {
        let options = Options { spelling, ..options(After) };
        only_the_expired_are_backfilled(options, "sequence_hole")
    };
    tokio::join!(spelt(Spelling::Chat), spelt(Spelling::Conversation));
}

#[tokio::test]
async fn a_gap_is_filled_while_the_stream_is_never_idle() {
    on_both(async |bed, reason| {
        let missed = expire(&bed, 3, 6).await;
        let bridge = bed.setup.lead().await;
        eventually("the backfill", TEST_TIMEOUT, async || {
            bed.say(1);
            bridge.log().contains("the gap is filled")
        })
        .await;
        assert_gap(&bed.filled(&bridge).await, reason, &missed);
    })
    .await;
}

#[tokio::test]
async fn a_hole_that_took_no_message_is_still_told() {
    let bed = InboundTestbed::on_sqlite(After).await;
    expire(&bed, 3, 0).await;
    bed.agent.emit("reaction.added", &json!({}));
    bed.agent.expire_pending();
    bed.say(1);
    let bridge = bed.setup.lead().await;
    assert_gap(&bed.filled(&bridge).await, "sequence_hole", &[]);
}

#[tokio::test]
async fn a_log_that_has_expired_to_its_last_event_is_one_hole() {
    let bed = InboundTestbed::on_sqlite(After).await;
    let missed = expire(&bed, 1, 2).await;
    let bridge = bed.setup.lead().await;
    assert_gap(&bed.filled(&bridge).await, "sequence_hole", &missed);
    bed.say(1);
    assert_gap(&bed.assert_exact().await, "sequence_hole", &missed);
}

#[tokio::test]
async fn holes_after_a_first_start_on_an_expired_log_are_each_told() {
    let bed = InboundTestbed::on_sqlite(After).await;
    let long_ago = Timestamp::now() - SignedDuration::from_hours(200);
    bed.agent.conversation("ana").say_at("earlier", long_ago);
    bed.agent.expire_pending();
    let mut bridge = bed.setup.lead().await;
    eventually("the first start", TEST_TIMEOUT, async || {
        bed.saved("recent").is_some_and(|saved| saved["value"]["coverage"]["since"].is_string())
    })
    .await;
    for gaps in 1..=2 {
        assert!(bridge.terminate().await.success());
        let missed = bed.expire(5);
        bridge.restart();
        let filled = async || bridge.log().matches("the gap is filled").count() == gaps;
        eventually("the backfill", TEST_TIMEOUT, filled).await;
        assert_gap(&bed.assert_exact().await[(gaps - 1) * 6..], "sequence_hole", &missed);
    }
}

#[tokio::test]
async fn nothing_is_backfilled_from_before_the_agent_joined() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let mut missed = expire(&bed, 3, 0).await;
    let group = bed.agent.group("club");
    (0..150).for_each(|_| group.say_before_joining("earlier"));
    missed.push(group.say("welcome"));
    bed.agent.expire_pending();
    let bridge = bed.setup.lead().await;
    assert_gap(&bed.filled(&bridge).await, "full_sync", &missed);
}

/// As the program that served the agent before the bridge would have.
async fn answer(bed: &InboundTestbed, chat: &str) {
    let (path, body) = match bed.sim.generation() {
        Current => (
            format!("chats/{chat}/messages"),
            json!({"message": {"parts": [{"type": "text", "value": "hi"}]}}),
        ),
        _ => (
            "messages".to_owned(),
            json!({"conversation_id": chat, "parts": [{"type": "text", "text": "hi"}]}),
        ),
    };
    let request = (http_client().post(format!("{}/v1/{path}", bed.sim.url())))
        .bearer_auth(bed.agent.token())
        .header("idempotency-key", chat);
    assert_eq!(request.json(&body).send().await.unwrap().status(), 202);
}

#[tokio::test]
async fn a_first_start_backfills_only_what_follows_the_agents_last_message() {
    on_both(async |bed, reason| {
        let long_ago = Timestamp::now() - SignedDuration::from_hours(900);
        let people = ["person-0", "person-1", "person-2"].map(|it| bed.agent.conversation(it));
        for person in people.iter().cycle().take(5001) {
            person.say_at("answered", long_ago);
        }
        bed.agent.acknowledge_elsewhere();
        for person in &people {
            answer(&bed, person.id()).await;
        }
        let missed = bed.expire(10);
        let bridge = bed.setup.lead().await;
        assert_gap(&bed.filled(&bridge).await, reason, &missed);
    })
    .await;
}

#[tokio::test]
async fn the_chats_of_a_wide_gap_are_read_side_by_side() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    expire(&bed, 1, 0).await;
    let say = |number| bed.agent.conversation(&format!("p{number}")).say("hi");
    let missed: Vec<_> = (0..2000).map(say).collect();
    bed.agent.expire_pending();
    let slow = |route| Fault::new(route, Effect::Delay(Duration::from_millis(100)));
    bed.sim.inject(slow(Route::Chats));
    bed.sim.inject(slow(Route::History));
    let hang = bed.sim.inject(Fault::new(Route::History, Effect::Hang));
    let bridge = bed.setup.lead().await;
    eventually("64 reads at once", TEST_TIMEOUT, async || hang.hits() == 64).await;
    hang.clear();
    assert_gap(&bed.filled(&bridge).await, "full_sync", &missed);
    let (socket, resync) = (&bed.requests(Route::Socket)[1], bed.agent.resyncs()[0]);
    println!("live events waited {:?}", resync.completed - socket.received);
    assert_eq!(bed.agent.counts().history_pages, 2001);
}

#[tokio::test]
async fn a_chat_that_has_missed_more_than_is_staged_at_once_is_filled_in_order() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    expire(&bed, 1, 0).await;
    let (ana, bo) = (bed.agent.conversation("ana"), bed.agent.conversation("bo"));
    let mut missed: Vec<_> = (0..250).map(|_| ana.say(&"x".repeat(40_000))).collect();
    missed.extend([bo.say("small"), bo.say(&"x".repeat(200_000))]);
    bed.agent.expire_pending();
    let bridge = bed.setup.lead().await;
    assert_gap(&bed.filled(&bridge).await, "full_sync", &missed);
}

#[tokio::test]
async fn relay_is_not_told_before_history_is_staged() {
    on_both(async |bed, reason| {
        let missed = expire(&bed, 3, 9).await;
        let last_read = Fault::new(Route::History, Effect::Hang).after(2).times(1);
        let (hang, bridge) = (bed.sim.inject(last_read), bed.setup.start());
        eventually("the last read", TEST_TIMEOUT, async || hang.hits() == 1).await;
        let stall = bed.stall();
        hang.clear();
        bridge.wait_not_ready("broker").await;
        assert_eq!(bed.agent.counts().resyncs, 0);
        drop(stall);
        assert_gap(&bed.filled(&bridge).await, reason, &missed);
    })
    .await;
}

#[tokio::test]
async fn a_chat_that_becomes_active_while_the_list_is_paged_is_not_overlooked() {
    let bed = InboundTestbed::on_sqlite(Cursor).await;
    expire(&bed, 1, 0).await;
    let say = |number| bed.agent.conversation(&format!("p{number}")).say("hi");
    let missed: Vec<_> = (0..105).map(say).collect();
    bed.agent.expire_pending();
    // One request asks for the time, and one for the first page.
    let second_page = Fault::new(Route::Chats, Effect::Hang).after(2).times(1);
    let (hang, bridge) = (bed.sim.inject(second_page), bed.setup.start());
    eventually("the second page", TEST_TIMEOUT, async || hang.hits() == 1).await;
    say(0);
    hang.clear();
    assert_gap(&bed.filled(&bridge).await, "cursor_expired", &missed);
}

#[tokio::test]
async fn a_lost_answer_during_a_recovery_doubles_nothing() {
    let lose = async |generation, route, reason| {
        let bed = InboundTestbed::on_sqlite(generation).await;
        let missed = expire(&bed, 3, 6).await;
        bed.sim.inject(Fault::new(route, Effect::LoseResponse).times(1));
        let bridge = bed.setup.lead().await;
        resynced(&bed).await;
        bed.say(1);
        assert_gap(&bed.filled(&bridge).await, reason, &missed);
    };
    tokio::join!(
        lose(Cursor, Route::Reconcile, "cursor_expired"),
        lose(Current, Route::History, "full_sync")
    );
}

on_every_broker!(staged_history_outlasts_a_crash_and_needs_relay_no_more);

async fn staged_history_outlasts_a_crash_and_needs_relay_no_more(kind: Kind) {
    let bed = InboundTestbed::on(kind, Current).await;
    let missed = expire(&bed, 3, 9).await;
    bed.say(30);
    bed.agent.hold_events(true);
    let mut bridge = bed.setup.start();
    resynced(&bed).await;
    bridge.kill();
    bed.agent.hold_events(false);
    bed.sim.inject(Fault::new(Route::History, Effect::status(500)));
    bridge.restart();
    wait_total(&bridge, "messages_backfilled", 9).await;
    bed.sim.clear_faults();
    assert_gap(&bed.filled(&bridge).await, "full_sync", &missed);
}
