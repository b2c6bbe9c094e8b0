//! From a webhook's first byte to its 2xx, at 100 events a second.

use std::time::{Duration, Instant};

use crate::baselines::Headers;
use crate::event_fixtures::{DEFAULT_SHAPE, Events};
use crate::external::ExternalProgram;
use crate::harness::Harness;
use crate::load::{self, Connection};
use crate::measure::quantile;
use crate::support::{BridgeSetup, Kind};
use crate::transport::{WEBHOOKS_64, start_sim};

const WARM_UP: usize = 200;
const SAMPLES: usize = 1000;

/// The two take turns, so that whatever else the machine does falls on both.
pub async fn compare(harness: &Harness<'_>) {
    if harness.kind == Kind::Sqlite {
        return;
    }
    let (sim, brokers) =
        (start_sim(WEBHOOKS_64), [harness.new_prefix().await, harness.new_prefix().await]);
    let bridge = BridgeSetup::new(&sim, &brokers[0]).webhooks().lead().await;
    let bare = ExternalProgram::BareHandler(Headers::None).start(&sim, &brokers[1]);
    let mut events = Events::new(DEFAULT_SHAPE);
    let requests = load::webhooks(events.make(WARM_UP + SAMPLES));

    let mut delays = [Vec::new(), Vec::new()];
    load::on_one_thread(async {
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

    harness.heading("Delay at 100 events a second", &["Case", "Median ms", "p99 ms"]);
    let [ours, theirs] =
        delays.map(|mut delays| [0.5, 0.99].map(|share| quantile(&mut delays[WARM_UP..], share)));
    let ratio = [ours[0] / theirs[0], ours[1] / theirs[1]];
    for (case, [median, p99]) in
        [("relay-bridge", ours), ("bare handler", theirs), ("ratio", ratio)]
    {
        println!("| {case} | {median:.2} | {p99:.2} |");
    }
}
