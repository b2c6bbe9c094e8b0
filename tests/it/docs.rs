//! The manual's links lead somewhere, and the product accepts its snippets.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::Subcommand;
use relay_bridge::internals::CliCommand;
use relay_bridge::internals::config::Config;
use relay_bridge::internals::model::parse_command;
use serde_json::{Deserializer, Value};

use crate::support::ports::free_port;
use crate::support::process::Process;
use crate::support::tools::in_checkout;
use crate::support::{TEST_TIMEOUT, eventually};

/// The `./my-bot` of the simulator's page.
const BOT: &str = r#"#!/bin/sh
exec jq -c --unbuffered 'select(.event_type == "message.received") | {chat_id: .data.chat.id, text: "9 to 5"}'
"#;

struct Page {
    path: PathBuf,
    prose: String,
    /// The language and the text of each fenced block.
    blocks: Vec<(String, String)>,
}

impl Page {
    fn read(path: PathBuf) -> Self {
        let (mut prose, mut blocks) = (String::new(), Vec::new());
        for (index, part) in fs::read_to_string(&path).unwrap().split("```").enumerate() {
            if index % 2 == 0 {
                prose.push_str(part);
            } else {
                let (language, text) = part.split_once('\n').unwrap();
                blocks.push((language.to_owned(), text.to_owned()));
            }
        }
        Self { path, prose, blocks }
    }

    fn blocks_in(&self, languages: &[&str]) -> Vec<&str> {
        self.blocks
            .iter()
            .filter(|(language, _)| languages.contains(&language.as_str()))
            .map(|(_, text)| text.as_str())
            .collect()
    }

    /// The anchors that GitHub makes from the headings.
    fn anchors(&self) -> Vec<String> {
        let headings = self.prose.lines().filter(|line| line.starts_with('#'));
        let anchors = headings.map(|line| {
            let title = line.trim_start_matches('#').trim().to_lowercase();
            let kept = title.replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
            kept.replace(' ', "-")
        });
        anchors.collect()
    }
}

fn pages() -> Vec<Page> {
    [".", "docs", "examples"]
        .into_iter()
        .flat_map(|folder| fs::read_dir(in_checkout(folder)).unwrap())
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|end| end == "md"))
        .map(Page::read)
        .collect()
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages() {
        for rest in page.prose.split("](").skip(1) {
            let (link, _) = rest.split_once(')').unwrap();
            if link.contains("://") {
                continue;
            }
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => page.path.clone(),
                _ => page.path.parent().unwrap().join(file),
            };
            let resolves = target.exists()
                && (anchor.is_empty() || Page::read(target).anchors().contains(&anchor.to_owned()));
            if !resolves {
                broken.push(format!("{}: {link}", page.path.display()));
            }
            checked += 1;
        }
    }
    assert!(checked > 0 && broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_toml_fragment_loads_over_a_token_and_a_broker() {
    let mut checked = 0;
    for page in pages() {
        // Its snippets name secret files, which `config::generated` makes before it loads them.
        if page.path.ends_with("configuration.md") {
            continue;
        }
        for fragment in page.blocks_in(&["toml"]) {
            let scheme = match page.path.file_stem().unwrap().to_str() {
                Some("rabbitmq") => "amqp",
                Some("nats") => "nats",
                _ => "kafka",
            };
            let text = format!("relay.token = 't'\nbroker.url = '{scheme}://host'\n{fragment}");
            if let Err(error) = Config::from_toml(&text) {
                panic!("{}:\n{fragment}\n{error}", page.path.display());
            }
            checked += 1;
        }
    }
    assert!(checked > 0);
}

#[test]
fn every_json_snippet_is_an_event_a_result_or_a_valid_command() {
    let mut checked = 0;
    for page in pages() {
        let mut snippets = page.blocks_in(&["json"]);
        for block in page.blocks_in(&["sh", "sql"]) {
            for line in block.lines().filter(|line| line.contains("relay.outbound")) {
                snippets.extend(line.split('\'').filter(|quoted| quoted.starts_with('{')));
            }
        }
        for snippet in snippets {
            for value in Deserializer::from_str(snippet).into_iter::<Value>() {
                let value = value.unwrap_or_else(|error| panic!("{snippet}\n{error}"));
                if value.get("event_id").is_none() && value.get("status").is_none() {
                    let (_, parsed) = parse_command(value.to_string().as_bytes());
                    assert!(parsed.is_ok(), "{value}\n{parsed:?}");
                    checked += 1;
                }
            }
        }
    }
    assert!(checked > 0);
}

/// Each call of the binary in a line of shell, from the binary's name on.
fn calls(line: &str) -> Vec<Vec<String>> {
    let words = shlex::split(line).unwrap_or_else(|| panic!("an open quote in {line}"));
    let mut calls = Vec::new();
    for words in words.split(|word| ["|", "&", "&&", "<", ">"].contains(&word.as_str())) {
        let Some(at) = words.iter().position(|word| word == "relay-bridge") else {
            continue;
        };
        // Otherwise the word names something else, such as a Helm release or a Secret.
        let (before, call) = words.split_at(at);
        if before.iter().all(|word| word == "$" || word.contains('='))
            || before.iter().any(|word| word == "exec")
        {
            calls.push(call.to_vec());
        }
    }
    calls
}

#[test]
fn the_argument_parser_accepts_every_command_line() {
    let parser = CliCommand::augment_subcommands(clap::Command::new("relay-bridge").version("0"));
    let mut checked = 0;
    for page in pages() {
        for block in page.blocks_in(&["sh", "console"]) {
            let block = block.replace("\\\n", " ").replace("cargo run --", "relay-bridge");
            let lines = block.lines().filter(|line| line.contains("relay-bridge"));
            for call in lines.flat_map(calls) {
                // `--help` and `--version` are errors too, but ones that go to stdout.
                if let Err(error) = parser.clone().try_get_matches_from(&call) {
                    assert!(!error.use_stderr(), "{call:?}\n{error}");
                }
                checked += 1;
            }
        }
    }
    assert!(checked > 0);
}

#[tokio::test]
#[ignore = "needs curl and jq"]
async fn the_simulators_page_runs_from_top_to_bottom() {
    let [sim, admin] = [free_port(), free_port()].map(|port| format!("127.0.0.1:{port}"));
    let script = Page::read(in_checkout("docs/simulator.md"))
        .blocks_in(&["sh"])
        .concat()
        .replace("127.0.0.1:8787", &sim)
        .replace("127.0.0.1:9464", &admin)
        .replace("sim &", &format!("sim --listen {sim} &"));

    let folder = tempfile::tempdir().unwrap();
    let bot = folder.path().join("my-bot");
    fs::write(&bot, BOT).unwrap();
    fs::set_permissions(&bot, fs::Permissions::from_mode(0o755)).unwrap();
    let binary = Path::new(env!("CARGO_BIN_EXE_relay-bridge"));
    let path = std::env::var("PATH").unwrap();

    // A clean environment that names the simulator, so that nothing can default to the real Relay.
    let mut shell = Command::new("env");
    shell
        .current_dir(folder.path())
        .arg("-i")
        .arg(format!("PATH={}:{path}", binary.parent().unwrap().display()))
        .arg(format!("RELAY_BRIDGE_RELAY__URL=http://{sim}"))
        .arg(format!("RELAY_SIM_URL=http://{sim}"))
        .arg(format!("RELAY_BRIDGE_ADMIN__LISTEN={admin}"))
        .args(["bash", "-euxo", "pipefail", "-c", script.as_str()]);
    let mut shell = Process::spawn(&shell, &folder.path().join("log"));
    let status = eventually("the page's end", TEST_TIMEOUT, async || shell.exit_status()).await;
    assert!(status.success(), "{}", shell.log());
}
