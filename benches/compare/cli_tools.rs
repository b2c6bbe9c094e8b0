//! The command-line tools, each on 100,000 messages, beside a running bridge.

use std::io::{Seek, Write};
use std::process::Command;
use std::time::Instant;

use serde_json::json;

use crate::harness::Harness;
use crate::support::tools::run_blocking;
use crate::support::{BridgeSetup, Kind, TEST_TIMEOUT, eventually};
use crate::transport::{Transport, start_sim};

const COUNT: usize = 100_000;
const CONVERSATIONS: usize = 200;

/// Runs the command to its end, and returns how many lines it printed.
async fn time(case: &str, mut command: Command) -> usize {
    let started = Instant::now();
    let output = run_blocking(move || command.output().unwrap()).await;
    let seconds = started.elapsed().as_secs_f64();
    println!("| `{case}` | {seconds:.1} | {:.0} |", COUNT as f64 / seconds);
    output.stdout.iter().filter(|&&byte| byte == b'\n').count()
}

pub async fn measure(harness: &Harness<'_>) {
    harness.heading("Tools, on 100,000 messages", &["Case", "Seconds", "Per second"]);
    let (sim, broker) = (start_sim(Transport::Socket), harness.new_prefix().await);
    let (agent, setup) = (sim.agent(), BridgeSetup::new(&sim, &broker));
    let bridge = setup.lead().await;
    let reaches = async |total: &str, count: usize| {
        eventually(total, TEST_TIMEOUT, async || bridge.status().await["totals"][total] == count)
            .await;
    };

    // History that the bridge has never seen, and no gap to tell it so.
    let unseen = start_sim(Transport::Socket);
    for number in 0..COUNT {
        let person = format!("person-{}", number % CONVERSATIONS);
        unseen.agent().conversation(&person).say("hello");
    }
    let backfill = BridgeSetup::new(&unseen, &broker).command(&["backfill", "--since", "1h"]);
    time("backfill", backfill).await;
    reaches("events_published", COUNT).await;
    if harness.kind != Kind::RabbitMq {
        let tail = setup.command(&["tail", "--json", "--from-start", "-n", &COUNT.to_string()]);
        assert_eq!(time("tail --from-start", tail).await, COUNT);
    }

    // A misspelt field, so that each becomes a dead letter and Relay's pace plays no part.
    let mut commands = tempfile::tempfile().unwrap();
    for number in 0..COUNT {
        let command = json!({"chat_id": (number % CONVERSATIONS).to_string(), "txt": "hello"});
        commands.write_all(format!("{command}\n").as_bytes()).unwrap();
    }
    commands.rewind().unwrap();
    let mut send = setup.command(&["send", "--json"]);
    send.stdin(commands);
    assert_eq!(time("send", send).await, COUNT);
    assert!(time("dead-letters list", setup.command(&["dead-letters", "list"])).await >= COUNT);
    time("dead-letters redrive", setup.command(&["dead-letters", "redrive", "--all"])).await;
    reaches("commands_failed", 2 * COUNT).await;
    assert_eq!(agent.counts().sent, 0);
}
