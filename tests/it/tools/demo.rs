use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use super::{Stage, Tool};
use crate::support::bridge::http_client;
use crate::support::ports::free_port;
use crate::support::{Kind, on_every_broker};

const TRIP: [&str; 7] = [
    "person → Relay",
    "Relay  → bridge  message.received",
    "bridge → broker  event stored in relay-demo.events",
    "bridge → Relay   acknowledged",
    "bot    → broker",
    "bridge → Relay   “You said: ",
    "bridge → broker  result stored",
];

#[track_caller]
fn assert_trips(told: &str, count: usize) {
    let steps: Vec<_> = told.lines().filter(|line| line.contains('→')).collect();
    assert_eq!(steps.len(), count * TRIP.len(), "{told}");
    for (step, expected) in steps.iter().zip(TRIP.iter().cycle()) {
        assert!(
            step.contains(expected),
            "no `{expected}` in its place: {told}"
        );
    }
    assert!(told.contains("export RELAY_AGENT_TOKEN="), "{told}");
}

fn demo(arguments: &[&str], folder: &TempDir) -> Command {
    let mut demo = Command::new(env!("CARGO_BIN_EXE_relay-bridge"));
    demo.arg("demo")
        .args(arguments)
        .env("TMPDIR", folder.path());
    demo
}

on_every_broker!(a_second_demo_is_not_confused_by_the_first);

async fn a_second_demo_is_not_confused_by_the_first(kind: Kind) {
    let stage = Stage::new(kind).await;
    let demo = format!("demo --broker {} --exit-after", stage.broker.url);
    assert_trips(&stage.run(&format!("{demo} 1")).await.ok().stdout, 1);
    let leftover = "send --prefix relay-demo --no-wait --conversation gone --text late";
    stage.run(leftover).await.ok();
    assert_trips(&stage.run(&format!("{demo} 4")).await.ok().stdout, 4);
}

#[tokio::test]
async fn with_no_input_it_plays_a_script_ignores_the_environment_and_leaves_no_file() {
    let (stage, folder) = (Stage::new(Kind::Sqlite).await, TempDir::new().unwrap());
    let mut command = stage.setup.command(&["demo"]);
    command.env("TMPDIR", folder.path());
    command.env("RELAY_BRIDGE_CONFIG", "missing.toml");
    command.env("RELAY_BRIDGE_EVENTS__EXCLUDE", "*");
    command.env("HTTP_PROXY", stage.sim.url());
    let mut demo = Tool::start(command);
    // With stdin open and silent, as in CI.
    demo.says("RELAY_AGENT_TOKEN").await;
    let ended = demo.end().await.ok();
    assert_trips(&ended.stdout, 3);
    assert_eq!(ended.stderr, "");
    assert!(stage.sim.requests().is_empty());
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn piped_lines_are_the_persons_and_the_status_page_is_served() {
    let folder = TempDir::new().unwrap();
    let mut demo = Tool::start(demo(&[], &folder));
    demo.write("\u{feff}one\r\n\ntwo\u{1b}[2J\n").await;
    demo.says(r"“You said: two\u{1b}[2J”").await;
    let told = demo.stdout();
    let page = told
        .split_whitespace()
        .find(|word| word.starts_with("http://"));
    let page = http_client().get(page.unwrap()).send().await.unwrap();
    assert!(page.status().is_success());

    let ended = demo.end().await.ok();
    assert_trips(&ended.stdout, 2);
    assert!(ended.stdout.contains("“You said: one”"));
}

#[tokio::test]
async fn without_its_bot_it_waits_for_the_users() {
    let (stage, folder) = (Stage::new(Kind::Sqlite).await, TempDir::new().unwrap());
    let arguments = [
        "--no-bot",
        "--exit-after",
        "1",
        "--broker",
        &stage.broker.url,
    ];
    let mut demo = Tool::start(demo(&arguments, &folder));
    demo.write("anyone?\n").await;
    demo.says("acknowledged").await;

    let tail = stage.run("tail --prefix relay-demo --from-start --json -n 1");
    let chat = tail.await.ok().json()[0]["data"]["chat_id"].clone();
    for command in [json!({"txt": "me"}), json!({"chat_id": chat, "text": "me"})] {
        let send = stage.pipe(command.to_string(), "send --prefix relay-demo --no-wait");
        send.await.ok();
        demo.says("a command failed (unknown_field)").await;
    }
    assert!(
        demo.end()
            .await
            .ok()
            .stdout
            .contains("bridge → Relay   “me”")
    );
}

#[tokio::test]
async fn an_interrupt_or_a_missing_broker_ends_it_tidily() {
    let folder = TempDir::new().unwrap();
    let mut waiting = Tool::start(demo(&["--no-bot"], &folder));
    waiting.says("Waiting for your bot").await;
    assert!(
        waiting
            .interrupt()
            .await
            .ok()
            .stdout
            .contains("your own agent")
    );

    let nowhere = Kind::Nats.url([free_port()]);
    let failed = Tool::start(demo(&["--broker", &nowhere], &folder));
    failed.end().await.with(1, "Check `--broker`");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
