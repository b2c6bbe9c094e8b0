//! What reaches the log, and what must not.

use relay_bridge::internals::config::{Config, watch_secret_files};
use relay_bridge::internals::telemetry::logging::{self, LogFormat};
use serde_json::Value;
use tracing::{Level, debug, error, info};

use super::in_own_process;
use crate::config::exposed;
use crate::support::{TEST_TIMEOUT, eventually};

const FORGERY: &str = "a\r\n\u{1b}[31mERROR forged";

fn log(format: LogFormat) {
    logging::init(format, Level::INFO);
    for _ in 0..2 {
        error!(target: "lapin::channel", "hunter2");
        error!(target: "relay_bridge_lookalike", "hunter2");
    }
    info!(target: "relay_bridge::bridge::inbound", plain = FORGERY, shown = %FORGERY, "said {FORGERY}");
    debug!(target: "relay_bridge", "detail");
}

#[tokio::test]
async fn no_rust_log_lets_a_library_through() {
    for (rust_log, lines) in
        [("", 1), ("warn", 0), ("trace", 2), ("lapin=trace", 1), ("relay_bridge=debug", 2)]
    {
        let stderr = in_own_process(&[("RUST_LOG", rust_log)], || log(LogFormat::Auto)).await;
        assert!(!stderr.contains("hunter2"), "{stderr}");
        assert_eq!(stderr.lines().count(), lines, "RUST_LOG={rust_log}\n{stderr}");
        if let Some(line) = stderr.lines().next() {
            assert_eq!(serde_json::from_str::<Value>(line).unwrap()["shown"], FORGERY);
        }
    }
}

#[tokio::test]
async fn text_from_outside_cannot_forge_a_line() {
    let stderr = in_own_process(&[], || log(LogFormat::Text)).await;
    assert_eq!(stderr.matches("forged").count(), 3, "{stderr}");
    assert!(!stderr.trim_end().contains(char::is_control), "{stderr:?}");
}

#[tokio::main(flavor = "current_thread")]
async fn spoil_a_secret_file() {
    logging::init(LogFormat::Text, Level::INFO);
    let [spoiled, clock] = ["a", "0"].map(|token| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, token).unwrap();
        file
    });
    let config = Config::from_toml(&format!(
        "broker.url = 'nats://h'
         agents = [{{ name = 'a', token_file = {:?} }}, {{ name = 'b', token_file = {:?} }}]",
        spoiled.path(),
        clock.path(),
    ));
    let config = config.unwrap();
    std::fs::write(&spoiled, "Bearer hunter2").unwrap();
    tokio::spawn(watch_secret_files(&config));
    for round in ["1", "2"] {
        std::fs::write(&clock, round).unwrap();
        eventually("a round", TEST_TIMEOUT, async || exposed(&config.agents[1].token) == round)
            .await;
    }
}

#[tokio::test]
async fn a_bad_secret_file_is_logged_once_by_its_key() {
    let work = || std::thread::spawn(spoil_a_secret_file).join().unwrap();
    let stderr = in_own_process(&[], work).await;
    assert_eq!(stderr.matches("agents.0.token_file").count(), 1, "{stderr}");
    assert!(stderr.contains("white space") && !stderr.contains("hunter2"), "{stderr}");
}
