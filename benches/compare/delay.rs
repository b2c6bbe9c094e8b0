//! From a webhook's first byte to its 2xx, at 100 events a second.

use std::time::{Duration, Instant};

use crate::bare::Headers;
use crate::contender::Other;
use crate::events::{Events, USUAL};
use crate::load::{self, Connection};
use crate::measure::quantile;
use crate::rig::Rig;
use crate::support::{Kind, Setup};
use crate::way::{AT_64, relay};

const WARM_UP: usize = 200;
const SAMPLES: usize = 1000;

/// The two take turns, so that whatever else the machine does falls on both.
pub async fn compare(rig: &Rig<'_>) {
    if rig.kind == Kind::Sqlite {
        return;
    }
    let (sim, brokers) = (relay(AT_64), [rig.fresh().await, rig.fresh().await]);
    let bridge = Setup::new(&sim, &brokers[0]).webhooks().lead().await;
    let bare = Other::BareHandler(Headers::None).start(&sim, &brokers[1]);
    let mut events = Events::new(USUAL);
    let requests = load::webhooks(events.make(WARM_UP + SAMPLES));

    let mut delays = [Vec::new(), Vec::new()];
    load::alone(async {
        let mut connections = [
            Connection::open(bridge.webhook_port).await,
            Connection::open(bare.webhook_port).await,
        ];
        let mut turns = tokio::time::interval(Duration::from_millis(5));
        turns.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        for request in &requests {
            for (connection, delays) in connections.iter_mut().zip(&mut delays) {
                turns.tick().await;
                let started = Instant::now();
                assert!(connection.post(request).await);
                delays.push(started.elapsed().as_secs_f64() * 1000.0);
            }
        }
    });
    for broker in &brokers {
        events.assert_stored(broker).await;
    }

    rig.heading(
        "Delay at 100 events a second",
        &["Case", "Median ms", "p99 ms"],
    );
    let [ours, theirs] =
        delays.map(|mut delays| [0.5, 0.99].map(|share| quantile(&mut delays[WARM_UP..], share)));
    let ratio = [ours[0] / theirs[0], ours[1] / theirs[1]];
    for (case, [median, p99]) in [
        ("relay-bridge", ours),
        ("bare handler", theirs),
        ("ratio", ratio),
    ] {
        println!("| {case} | {median:.2} | {p99:.2} |");
    }
}
