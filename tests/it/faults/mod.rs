//! The fault suite: two replicas of the real binary under load, with faults drawn from a seed.
//! `docs/testing.md` has the commands for the long run and for a replay.

pub mod checker;
mod command_checker;
pub mod deployment;
mod fault;
mod plan;
mod servers;
mod testbed;
pub mod traffic;
pub mod verdict;

use std::time::Instant;

use fastrand::Rng;

use self::plan::{Plan, TransportRun};
use self::servers::Servers;
use self::testbed::FaultTestbed;
use self::verdict::Verdict;
use crate::support::{Kind, on_every_broker};

/// On RabbitMQ a crash repeats what was in flight: a page for each agent, or the inbox's window and
/// the open webhooks.
const MOST_REPEATS_PER_FAULT: usize = 600;

on_every_broker!(nothing_is_lost_doubled_or_reordered);

async fn nothing_is_lost_doubled_or_reordered(kind: Kind) {
    let plan = Plan::from_environment(kind);
    let mut servers = Servers::start(kind, plan.nodes > 1).await;
    let mut random = Rng::with_seed(plan.seed + kind as u64);
    let (started, mut total, mut faults) = (Instant::now(), Verdict::default(), 0);
    for transport_run in &plan.runs {
        let verdict = run(&plan, transport_run, &mut servers, &mut random).await;
        println!("{kind:?}, {:?}: {verdict}", transport_run.0);
        total += verdict;
        faults += transport_run.1.len();
    }
    let (seed, took) = (plan.seed, started.elapsed());
    println!("{kind:?}, seed {seed}, {faults} faults in {took:.0?}: {total}");
    total.assert_guarantees_hold(match kind {
        Kind::RabbitMq => faults * MOST_REPEATS_PER_FAULT,
        _ => 0,
    });
    assert!(total.cancels.cancelled > 0);
}

async fn run(
    plan: &Plan,
    transport_run: &TransportRun,
    servers: &mut Servers,
    random: &mut Rng,
) -> Verdict {
    let (kind, (transport, faults)) = (servers.kind, transport_run);
    let mut testbed = FaultTestbed::start(servers, *transport, plan.commands_per_fault).await;
    for fault in faults {
        println!("{kind:?}, {transport:?}: {fault:?}");
        // Most of the load is on its way when the fault strikes. The rest comes while it lasts.
        let (early, late) = (plan.events_per_fault * 9 / 10, plan.events_per_fault / 10);
        testbed.park_commands().await;
        testbed.command_and_cancel(random).await;
        let reached = random.usize(..early / 2);
        testbed.deployment.say_and_reach(early, reached).await;
        fault.inject(&mut testbed, random, late).await;
        testbed.settle().await;
    }
    testbed.judge().await
}
