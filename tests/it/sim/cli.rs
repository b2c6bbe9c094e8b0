//! The `sim` commands.

use std::process::{Command, Output};

use nix::sys::signal::Signal;
use relay_bridge::sim::Generation::Current;
use serde_json::Value;

use super::client::{Client, text_message};
use crate::support::process::Process;
use crate::support::{TEST_TIMEOUT, eventually};

fn sim(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_relay-bridge"));
    command.arg("sim").args(arguments);
    command
}

fn run(url: &str, arguments: &[&str]) -> (Option<i32>, String, String) {
    let Output { status, stdout, stderr } =
        sim(arguments).env("RELAY_SIM_URL", url).output().unwrap();
    (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

#[tokio::test]
async fn the_simulator_prints_its_exports_takes_messages_and_stops_on_sigterm() {
    let folder = tempfile::tempdir().unwrap();
    let command = sim(&["--listen", "127.0.0.1:0", "--generation", "cursor", "--token", "it's"]);
    let mut server = Process::spawn(&command, &folder.path().join("log"));
    eventually("the exports", TEST_TIMEOUT, async || server.log().contains("Simulating")).await;
    let log = server.log();
    assert!(log.contains(r"export RELAY_AGENT_TOKEN='it'\''s'"), "{log}");
    let url = log.lines().find_map(|line| line.strip_prefix("export RELAY_API_URL=")).unwrap();

    let (status, ids, _) = run(url, &["say", "person", "Hello", "--count", "3"]);
    assert_eq!((status, ids.matches("evt_").count()), (Some(0), 3));

    server.signal(Signal::SIGTERM);
    eventually("the simulator stops", TEST_TIMEOUT, async || !server.is_running()).await;
    let (status, _, complaint) = run(url, &["say", "person", "Hello"]);
    assert_eq!(status, Some(1));
    assert!(complaint.contains("no simulator answers"), "{complaint}");
}

#[tokio::test]
async fn the_transcript_fails_when_the_awaited_answers_do_not_come() {
    let client = Client::quiet(Current);
    for name in ["person", "other"] {
        let path = format!("/v1/chats/{}/messages", client.agent.conversation(name).id());
        client.post(&path, text_message("two\nlines")).await;
    }
    let (status, lines, _) = run(client.sim.url(), &["transcript", "--wait", "2"]);
    assert_eq!((status, &*lines), (Some(0), "person: two\\nlines\nother: two\\nlines\n"));

    let (status, line, complaint) = run(
        client.sim.url(),
        &["transcript", "person", "--json", "--wait", "2", "--timeout", "50ms"],
    );
    assert_eq!(status, Some(1));
    assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["text"], "two\nlines");
    assert!(complaint.contains("got 1 of 2 messages"), "{complaint}");
}
