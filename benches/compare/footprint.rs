//! What a pod needs: time to start and to take over, and memory for many agents and a long run.

use std::io::Write;
use std::time::{Duration, Instant};

use relay_bridge::sim::{Generation, Options, Sim};
use tempfile::NamedTempFile;

use crate::event_fixtures::{DEFAULT_SHAPE, Events};
use crate::harness::Harness;
use crate::measure::{cpu_seconds, peak_mib, quantile};
use crate::support::{BridgeSetup, Kind, TEST_TIMEOUT, eventually};
use crate::transport::{Transport, WEBHOOKS_64, start_sim};

const AGENTS: usize = 1000;
/// One heartbeat of every socket.
const IDLE_FOR: Duration = Duration::from_secs(30);
const READ_BACK: usize = 1_000_000;
const BATCH: usize = 50_000;

pub async fn measure(harness: &Harness<'_>) {
    harness.heading("Footprint", &["Case", "Figure"]);
    if harness.wants("start") {
        start(harness).await;
    }
    if harness.wants("agents") {
        many_agents(harness).await;
    }
    if harness.wants("takeover") && harness.kind != Kind::RabbitMq {
        takeover(harness).await;
    }
}

async fn start(harness: &Harness<'_>) {
    let (sim, mut seconds) = (start_sim(Transport::Socket), Vec::new());
    let broker = harness.new_prefix().await;
    for opened in 1..=5 {
        let (started, mut bridge) = (Instant::now(), BridgeSetup::new(&sim, &broker).start());
        sim.agent()
            .wait_until(TEST_TIMEOUT, move |counts| counts.sockets_opened == opened)
            .await
            .unwrap();
        seconds.push(started.elapsed().as_secs_f64());
        assert!(bridge.terminate().await.success());
    }
    println!("| start, until the socket is open | {:.2} s |", quantile(&mut seconds, 0.5));
}

async fn many_agents(harness: &Harness<'_>) {
    let options = Options { agents: AGENTS, ..Options::quiet(Generation::Current) };
    let (sim, broker) = (Sim::start(options).unwrap(), harness.new_prefix().await);
    let mut file = NamedTempFile::new().unwrap();
    for agent in sim.agents() {
        writeln!(file, "[[agents]]\nname = {:?}\ntoken = {:?}", agent.handle(), agent.token())
            .unwrap();
    }
    let setup = BridgeSetup::new(&sim, &broker).env("RELAY_AGENT_TOKEN", "");
    let bridge = setup.env("RELAY_BRIDGE_CONFIG", file.path().display()).lead().await;
    for agent in sim.agents() {
        let person = agent.conversation("person");
        (0..10).for_each(|_| drop(person.say("hello")));
    }
    for agent in sim.agents() {
        agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
    }
    // Waits out the checkpoint that follows the events, which must not count as idle CPU.
    tokio::time::sleep(Duration::from_secs(8)).await;
    let before = cpu_seconds(&bridge.process);
    tokio::time::sleep(IDLE_FOR).await;
    let share = (cpu_seconds(&bridge.process) - before) / IDLE_FOR.as_secs_f64() * 100.0;
    let peak = peak_mib(&bridge.process);
    println!("| {AGENTS} agents on sockets | {peak:.0} MiB; {share:.2}% of a core when idle |");
}

/// With a webhook secret, a new leader reads the last hour back.
async fn takeover(harness: &Harness<'_>) {
    let (sim, broker, mut events) =
        (start_sim(Transport::Socket), harness.new_prefix().await, Events::new(DEFAULT_SHAPE));
    let setup = BridgeSetup::new(&sim, &broker).webhooks().set("relay.transport", "websocket");
    let mut first = setup.lead().await;
    while events.made < READ_BACK {
        Transport::Socket.deliver(&sim, first.webhook_port, events.make(BATCH)).await;
    }
    println!("| after {READ_BACK} events, all remembered | {:.1} MiB |", peak_mib(&first.process));
    assert!(first.terminate().await.success());

    let second = setup.start();
    let line = eventually("the read-back", TEST_TIMEOUT, async || {
        let log = second.log();
        let line = log.lines().find(|line| line.contains("read the broker back"))?;
        serde_json::from_str::<serde_json::Value>(line).ok()
    });
    let line = line.await;
    let (read, seconds) = (&line["events"], line["ms"].as_f64().unwrap() / 1000.0);
    println!(
        "| takeover, reading back {read} events | {seconds:.2} s; {:.1} MiB |",
        peak_mib(&second.process)
    );
}

/// Reads the events as it goes, which also keeps RabbitMQ's queue short.
pub async fn measure_endurance(harness: &Harness<'_>) {
    harness.heading("Webhooks at full load", &["Minutes", "Events", "Peak MiB"]);
    let (sim, broker, mut events) =
        (start_sim(WEBHOOKS_64), harness.new_prefix().await, Events::new(DEFAULT_SHAPE));
    let bridge = BridgeSetup::new(&sim, &broker).webhooks().lead().await;
    let (mut stored, mut topic) = (0, crate::support::Topic::open(&broker, "events").await);
    let started = Instant::now();
    for minutes in [1, 2, 5, 10] {
        while started.elapsed() < Duration::from_secs(minutes * 60) {
            WEBHOOKS_64.deliver(&sim, bridge.webhook_port, events.make(BATCH)).await;
            topic.stream(|_| stored += 1).await.unwrap();
        }
        assert_eq!(stored, events.made);
        println!("| {minutes} | {stored} | {:.1} |", peak_mib(&bridge.process));
    }
}
