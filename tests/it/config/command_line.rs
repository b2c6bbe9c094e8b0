//! `config show`, `config schema` and `completions`, through the binary.

use serde_json::{Value, json};

use super::{BROKER, TOKEN, WHSEC, bridge, finish};

#[test]
fn config_show_gives_origins_and_hides_secrets() {
    let show = |arguments: &str| {
        let mut command =
            bridge(&format!("config show --broker amqp://u:hunter2@h --prefix p {arguments}"));
        command.env("RELAY_AGENT_TOKEN", "hunter2").env("RELAY_WEBHOOK_SECRET", WHSEC);
        finish(command.env("RELAY_BRIDGE_KAFKA__PROPERTIES__SSL_KEY_PASSWORD", "hunter2"))
    };
    let lines: Vec<Value> = serde_json::from_str(&show("--json").1).unwrap();
    for line in [
        json!({"key": "relay.token", "value": "<secret>", "origin": "RELAY_AGENT_TOKEN"}),
        json!({"key": "broker.prefix", "value": "p", "origin": "--prefix"}),
        json!({"key": "outbound.window", "value": 10000, "origin": "default"}),
    ] {
        assert!(lines.contains(&line), "{line} is not in {lines:?}");
    }
    for (arguments, expected) in [
        ("", 0),
        ("--json", 0),
        ("--help", 0),
        ("--relay-url https://u:hunter2@h", 2),
        ("amqp://u:hunter2@h", 2),
    ] {
        let (status, stdout, stderr) = show(arguments);
        assert_eq!(status, expected, "{stderr}");
        let all = stdout + &stderr;
        assert!(!all.contains("hunter2") && !all.contains(&WHSEC[6..]), "{all}");
    }
}

#[test]
fn the_file_may_be_named_by_a_variable() {
    let (status, _, stderr) =
        finish(bridge("config show").env("RELAY_BRIDGE_CONFIG", "/missing.toml"));
    assert_eq!(status, 2);
    assert!(stderr.contains("cannot read /missing.toml"), "{stderr}");
    let (status, ..) =
        finish(bridge("config show").envs([TOKEN, BROKER, ("RELAY_BRIDGE_CONFIG", "")]));
    assert_eq!(status, 0);
}

#[test]
fn a_closed_stdout_ends_a_command_quietly() {
    for arguments in ["completions bash", "config schema", "config show", "--help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let (status, _, stderr) = finish(bridge(arguments).envs([TOKEN, BROKER]).stdout(writer));
        assert_eq!((status, &*stderr), (0, ""), "{arguments}");
    }
}

#[test]
fn completions_know_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(finish(&mut bridge(&format!("completions {shell}"))).1.contains("admin-listen"));
    }
}
