//! What one seed does: a few rounds of load, each struck by faults while work is in flight.

use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;
use relay_bridge::broker::LEASE_DURATION;
use relay_bridge::broker::memory::Flavor;
use tokio::time::sleep;

use super::fault::{Fault, up_to};
use super::testbed::{CONVERSATIONS, Outcome, Scenario, SimulatedTestbed};
use crate::faults::traffic::Transport;

const ROUNDS: usize = 3;

pub fn scenario_of(seed: u64) -> Scenario {
    let mut random = Rng::with_seed(seed);
    Scenario {
        flavor: [Flavor::PartitionedLog, Flavor::Stream, Flavor::Queue][seed as usize % 3],
        transport: Transport::ALL[seed as usize % 4],
        latency: Duration::from_millis(random.choice([2, 10, 50]).unwrap()),
        window: random.choice([8, 10_000]).unwrap(),
    }
}

/// Panics if a guarantee is broken, or if the bridge does not recover.
pub async fn run(seed: u64) -> Outcome {
    let scenario = scenario_of(seed);
    tracing::info!("{scenario:?}");
    let mut faults = Fault::value_variants().to_vec();
    faults.retain(|fault| fault.applies(scenario.transport));
    let mut testbed = SimulatedTestbed::start(scenario).await;
    for _ in 0..ROUNDS {
        for _ in 0..fastrand::usize(1..=3) {
            load(&mut testbed, scenario).await;
            fastrand::choice(&faults).unwrap().begin(&mut testbed).await;
        }
        load(&mut testbed, scenario).await;
        sleep(pause()).await;
        load(&mut testbed, scenario).await;
        tracing::info!("repair");
        testbed.repair().await;
        // Otherwise the next round may strike the recovery itself.
        match fastrand::bool() {
            true => testbed.settle().await,
            false => sleep(pause()).await,
        }
    }
    let dead_letters = testbed.destinations().dead_letters.clone();
    let broker = testbed.broker.clone();
    let outcome = testbed.judge().await;
    // Without a log, events and results are stored at least once.
    let may_repeat = if scenario.flavor.has_log() {
        0
    } else {
        usize::MAX
    };
    outcome.verdict.assert_guarantees_hold(may_repeat);
    assert_eq!(broker.count_unacknowledged(&dead_letters), 0);
    outcome
}

/// Starts some events and commands, and returns at a random point on their way.
async fn load(testbed: &mut SimulatedTestbed, scenario: Scenario) {
    testbed
        .traffic
        .say(fastrand::usize(..CONVERSATIONS * 3 / 2));
    testbed.command(fastrand::usize(..5));
    sleep(up_to(scenario.latency * 4)).await;
}

/// Short, long, or about as long as a takeover.
fn pause() -> Duration {
    match fastrand::u8(..4) {
        0 => up_to(Duration::from_millis(100)),
        1 => up_to(LEASE_DURATION),
        2 => LEASE_DURATION + up_to(Duration::from_secs(3)),
        _ => up_to(Duration::from_secs(20)),
    }
}
