//! Thousands of agents that all have a backlog when the bridge starts.

use std::time::Duration;

use relay_bridge::sim::Generation::{self, Current, Cursor};
use relay_bridge::sim::Options;
use tokio::time::sleep;

use super::testbed::{InboundTestbed, options};
use crate::support::servers::Signal;
use crate::support::{Kind, TestBroker};

const WAITING_EACH: usize = 60;
const DRAINS_WITHIN: Duration = Duration::from_secs(900);

fn full_size() -> bool {
    std::env::var_os("TEST_FULL_SIZE").is_some()
}

async fn backlogged(
    kind: Kind,
    generation: Generation,
    agents: usize,
    text: &str,
) -> InboundTestbed {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let many = Options { agents, frugal: true, ..options(generation) };
    let bed = InboundTestbed::new(many, TestBroker::shared(kind).await);
    for agent in bed.sim.agents() {
        let person = |number: usize| agent.conversation(&format!("p{}", number % 20));
        (0..WAITING_EACH).for_each(|number| drop(person(number).say(text)));
    }
    bed
}

async fn drained(bed: &InboundTestbed) {
    for agent in bed.sim.agents() {
        agent.wait_acknowledged(DRAINS_WITHIN).await.unwrap();
    }
}

async fn stays_in_its_memory(generation: Generation) {
    let (agents, bytes) = if full_size() { (5000, 40) } else { (500, 7000) };
    let bed = backlogged(Kind::Nats, generation, agents, &"x".repeat(bytes)).await;
    let (setup, _file) = bed.with_all_agents();
    let bridge = setup.start();
    drained(&bed).await;
    // Idle agents hold their connections and checks too.
    sleep(Duration::from_secs(if full_size() { 60 } else { 0 })).await;
    let peak = bridge.process.peak_memory_mib();
    println!("{generation:?}: {agents} agents took {peak} MiB");
    assert!(peak < 256, "{peak} MiB");
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn the_backlogs_of_many_sockets_fit_one_memory_budget() {
    stays_in_its_memory(Current).await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn the_backlogs_of_many_polls_fit_one_memory_budget() {
    stays_in_its_memory(Cursor).await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn the_lease_holds_through_many_backlogs_under_a_cpu_limit() {
    // A debug build is several times slower already. The full size is for `--release`.
    let (agents, percent, seconds) = if full_size() { (2000, 10, 90) } else { (300, 30, 13) };
    let bed = backlogged(Kind::Nats, Current, agents, "hi").await;
    bed.sim.agents().iter().for_each(|agent| agent.hold_events(true));
    let (setup, _file) = bed.with_all_agents();
    let bridge = setup.lead().await;
    for agent in bed.sim.agents() {
        let connected = agent.wait_until(DRAINS_WITHIN, |counts| counts.sockets == 1);
        connected.await.unwrap();
    }
    bed.sim.agents().iter().for_each(|agent| agent.hold_events(false));
    // As a CPU limit in Kubernetes does it.
    for _ in 0..seconds * 10 {
        bridge.process.signal(Signal::SIGSTOP);
        sleep(Duration::from_millis(100 - percent)).await;
        bridge.process.signal(Signal::SIGCONT);
        sleep(Duration::from_millis(percent)).await;
    }
    drained(&bed).await;
    let (_, metrics) = bridge.get("/metrics").await.unwrap();
    assert!(metrics.contains("broker_sessions_total 1\n"), "the lease was lost");
}
