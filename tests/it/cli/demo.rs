//! Tests `demo`.

use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::support::bridge::http_client;
use crate::support::command::RunningCommand;
use crate::support::ports::free_port;
use crate::support::{Kind, Testbed, on_every_broker};

const ROUND_TRIP: [&str; 7] = [
    "person → Relay",
    "Relay  → bridge  message.received",
    "bridge → broker  event stored in relay-demo.events",
    "bridge → Relay   acknowledged",
    "bot    → broker",
    "bridge → Relay   “You said: ",
    "bridge → broker  result stored",
];

#[track_caller]
fn assert_round_trips(printed: &str, count: usize) {
    let steps: Vec<_> = printed.lines().filter(|line| line.contains('→')).collect();
    assert_eq!(steps.len(), count * ROUND_TRIP.len(), "{printed}");
    for (step, expected) in steps.iter().zip(ROUND_TRIP.iter().cycle()) {
        assert!(step.contains(expected), "no `{expected}` in its place: {printed}");
    }
    let (_, closing) = printed.split_once("export RELAY_AGENT_TOKEN=").expect(printed);
    assert!(closing.contains("writes relay.outbound;"), "{printed}");
}

fn demo(arguments: &[&str], folder: &TempDir) -> Command {
    let mut demo = Command::new(env!("CARGO_BIN_EXE_relay-bridge"));
    demo.arg("demo").args(arguments).env("TMPDIR", folder.path());
    demo
}

on_every_broker!(a_second_demo_is_not_confused_by_the_first);

async fn a_second_demo_is_not_confused_by_the_first(kind: Kind) {
    let bed = Testbed::on(kind).await;
    let demo = format!("demo --broker {} --exit-after", bed.broker.url);
    assert_round_trips(&bed.run_tool(&format!("{demo} 1")).await.exits(0).stdout, 1);
    let leftover = "send --prefix relay-demo --no-wait --conversation gone --text late";
    bed.run_tool(leftover).await.exits(0);
    assert_round_trips(&bed.run_tool(&format!("{demo} 4")).await.exits(0).stdout, 4);
}

#[tokio::test]
async fn with_no_input_it_plays_a_script_ignores_the_environment_and_leaves_no_file() {
    let (bed, folder) = (Testbed::on_sqlite().await, TempDir::new().unwrap());
    let mut command = bed.setup.command(&["demo"]);
    command.env("TMPDIR", folder.path());
    command.env("RELAY_BRIDGE_CONFIG", "missing.toml");
    command.env("RELAY_BRIDGE_EVENTS__EXCLUDE", "*");
    command.env("HTTP_PROXY", bed.sim.url());
    let mut demo = RunningCommand::start(command);
    // With stdin open and silent, as in CI.
    demo.wait_for_output("RELAY_AGENT_TOKEN").await;
    let output = demo.finish().await.exits(0);
    assert_round_trips(&output.stdout, 3);
    assert_eq!(output.stderr, "");
    assert!(bed.sim.requests().is_empty());
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn piped_lines_are_the_persons_and_the_status_page_is_served() {
    let folder = TempDir::new().unwrap();
    let mut demo = RunningCommand::start(demo(&[], &folder));
    demo.write("\u{feff}one\r\n\ntwo\u{1b}[2J\n").await;
    demo.wait_for_output(r"“You said: two\u{1b}[2J”").await;
    let printed = demo.stdout();
    let page = printed.split_whitespace().find(|word| word.starts_with("http://"));
    let page = http_client().get(page.unwrap()).send().await.unwrap();
    assert!(page.status().is_success());

    let output = demo.finish().await.exits(0);
    assert_round_trips(&output.stdout, 2);
    assert!(output.stdout.contains("“You said: one”"));
}

#[tokio::test]
async fn without_its_bot_it_waits_for_the_users() {
    let (bed, folder) = (Testbed::on_sqlite().await, TempDir::new().unwrap());
    let arguments = ["--no-bot", "--exit-after", "1", "--broker", &bed.broker.url];
    let mut demo = RunningCommand::start(demo(&arguments, &folder));
    demo.write("anyone?\n").await;
    demo.wait_for_output("acknowledged").await;

    let tail = bed.run_tool("tail --prefix relay-demo --from-start --json -n 1");
    let chat = tail.await.exits(0).json_lines()[0]["data"]["chat_id"].clone();
    for command in [json!({"txt": "me"}), json!({"chat_id": chat, "text": "me"})] {
        let send = bed.pipe_to_tool(command.to_string(), "send --prefix relay-demo --no-wait");
        send.await.exits(0);
        demo.wait_for_output("a command failed (unknown_field)").await;
    }
    assert!(demo.finish().await.exits(0).stdout.contains("bridge → Relay   “me”"));
}

#[tokio::test]
async fn an_interrupt_or_a_missing_broker_ends_it_tidily() {
    let folder = TempDir::new().unwrap();
    let mut waiting = RunningCommand::start(demo(&["--no-bot"], &folder));
    waiting.wait_for_output("Waiting for your bot").await;
    assert!(waiting.interrupt().await.exits(0).stdout.contains("your own agent"));

    let nowhere = Kind::Nats.url([free_port()]);
    let failed = RunningCommand::start(demo(&["--broker", &nowhere], &folder));
    failed.finish().await.exits_with(1, "Check `--broker`");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
