//! What one seed does: a few rounds of load, each struck by faults while work is in flight.

use std::iter::repeat_n;
use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;
use relay_bridge::internals::broker::LEASE_DURATION;
use tokio::time::sleep;

use super::fault::{Fault, up_to};
use super::testbed::{CONVERSATIONS, FLAVORS, Outcome, PARKED_WITHIN, Scenario, SimulatedTestbed};
use crate::faults::traffic::{Selection, Transport};

const ROUNDS: usize = 3;
const BATCHES: [&str; 2] = ["sale", "news"];

/// Panics if a guarantee is broken, or if the bridge does not recover.
pub async fn run(seed: u64) -> Outcome {
    // Apart from the generator that the bridge uses, so that a seed has the same faults in any build.
    let random = &mut Rng::with_seed(seed);
    let scenario = Scenario {
        flavor: FLAVORS[seed as usize % 3],
        transport: Transport::ALL[seed as usize % 4],
        latency: Duration::from_millis(random.choice([2, 10, 50]).unwrap()),
        window: random.choice([8, 8, 10_000]).unwrap(),
        is_paced: random.u8(..4) == 0,
    };
    tracing::info!("{scenario:?}");
    let mut faults = Fault::value_variants().to_vec();
    faults.retain(|fault| fault.applies(scenario.transport));
    // These matter most to commands that are being parked or cancelled.
    faults.extend([Fault::CrashLeader, Fault::CrashLeader, Fault::StopLeader, Fault::FaultyWrites]);
    let mut testbed = SimulatedTestbed::start(scenario).await;
    for _ in 0..ROUNDS {
        // The round's commands and cancels favour one person, so that they meet.
        let busy = random.usize(..CONVERSATIONS);
        if random.u8(..4) == 0 {
            stall(&mut testbed, busy, random).await;
        }
        for _ in 0..random.usize(1..=3) {
            load(&mut testbed, busy, random).await;
            let fault = random.choice(&faults).unwrap();
            fault.begin(&mut testbed, random).await;
        }
        load(&mut testbed, busy, random).await;
        sleep(pause(random)).await;
        load(&mut testbed, busy, random).await;
        tracing::info!("repair");
        testbed.repair().await;
        match random.bool() {
            true => testbed.settle().await,
            // The next round may then strike the recovery itself.
            false => sleep(pause(random)).await,
        }
    }
    testbed.judge().await
}

/// Keeps commands waiting until the repair, and at times for so long that any window parks them.
async fn stall(testbed: &mut SimulatedTestbed, person: usize, random: &mut Rng) {
    tracing::info!(person, "stall");
    testbed.stall(person, 1);
    testbed.command_to(repeat_n(person, random.usize(1..6)), batch(random));
    if random.u8(..3) == 0 {
        sleep(PARKED_WITHIN).await;
    }
}

/// Starts some events and commands, and returns at a random point on their way.
async fn load(testbed: &mut SimulatedTestbed, busy: usize, random: &mut Rng) {
    testbed.traffic.say(random.usize(..CONVERSATIONS * 3 / 2));
    // A bot in a loop repeats its last command, whatever has become of that one.
    for _ in 0..random.choice([0, 0, 1, 3]).unwrap() {
        testbed.traffic.repeat_command().into_iter().for_each(|command| testbed.publish(command));
    }
    let people = Vec::from_iter((0..random.usize(..4)).map(|_| random.usize(..CONVERSATIONS)));
    testbed.command_to(people.into_iter(), batch(random));
    if random.u8(..6) == 0 {
        testbed.command_to(repeat_n(busy, random.usize(4..14)), batch(random));
    }
    if random.u8(..6) == 0 {
        sleep(up_to(testbed.scenario.latency * 2, random)).await;
        let name = random.choice(BATCHES).unwrap();
        let selections =
            [Selection::Batch(name), Selection::Conversation, Selection::BatchInConversation(name)];
        let selection = random.choice(selections).unwrap();
        let cancel = testbed.traffic.write_cancel(busy, selection);
        tracing::info!(cancel.number, person = busy, "cancel: {selection:?}");
        testbed.publish(cancel);
    }
    sleep(up_to(testbed.scenario.latency * 4, random)).await;
}

fn batch(random: &mut Rng) -> Option<&'static str> {
    random.choice(BATCHES).filter(|_| random.bool())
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
