//! What one seed does: a few rounds of load, each struck by faults while work is in flight.

use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;
use relay_bridge::internals::broker::LEASE_DURATION;
use relay_bridge::internals::broker::memory::Flavor;
use tokio::time::sleep;

use super::fault::{Fault, up_to};
use super::testbed::{CONVERSATIONS, Outcome, Scenario, SimulatedTestbed};
use crate::faults::traffic::Transport;

const ROUNDS: usize = 3;

/// Panics if a guarantee is broken, or if the bridge does not recover.
pub async fn run(seed: u64) -> Outcome {
    // Apart from the generator that the bridge uses, so that a seed has the same faults in any build.
    let random = &mut Rng::with_seed(seed);
    let scenario = Scenario {
        flavor: [Flavor::PartitionedLog, Flavor::Stream, Flavor::Queue][seed as usize % 3],
        transport: Transport::ALL[seed as usize % 4],
        latency: Duration::from_millis(random.choice([2, 10, 50]).unwrap()),
        window: random.choice([8, 10_000]).unwrap(),
    };
    tracing::info!("{scenario:?}");
    let mut faults = Fault::value_variants().to_vec();
    faults.retain(|fault| fault.applies(scenario.transport));
    let mut testbed = SimulatedTestbed::start(scenario).await;
    for _ in 0..ROUNDS {
        for _ in 0..random.usize(1..=3) {
            load(&mut testbed, random).await;
            let fault = random.choice(&faults).unwrap();
            fault.begin(&mut testbed, random).await;
        }
        load(&mut testbed, random).await;
        sleep(pause(random)).await;
        load(&mut testbed, random).await;
        tracing::info!("repair");
        testbed.repair().await;
        match random.bool() {
            true => testbed.settle().await,
            // The next round may then strike the recovery itself.
            false => sleep(pause(random)).await,
        }
    }
    let outcome = testbed.judge().await;
    // Without a log, events and results are stored at least once.
    let may_repeat = match scenario.flavor.has_log() {
        true => 0,
        false => usize::MAX,
    };
    outcome.verdict.assert_guarantees_hold(may_repeat);
    assert_eq!(outcome.dead_letters, 0);
    outcome
}

/// Starts some events and commands, and returns at a random point on their way.
async fn load(testbed: &mut SimulatedTestbed, random: &mut Rng) {
    testbed.traffic.say(random.usize(..CONVERSATIONS * 3 / 2));
    let commands = 0..random.usize(..5);
    testbed.command_to(commands.map(|_| random.usize(..CONVERSATIONS)));
    sleep(up_to(testbed.scenario.latency * 4, random)).await;
}

/// Short, long, or about as long as a takeover.
fn pause(random: &mut Rng) -> Duration {
    match random.u8(..4) {
        0 => up_to(Duration::from_millis(100), random),
        1 => up_to(LEASE_DURATION, random),
        2 => LEASE_DURATION + up_to(Duration::from_secs(3), random),
        _ => up_to(Duration::from_secs(20), random),
    }
}
