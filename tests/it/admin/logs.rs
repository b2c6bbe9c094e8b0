use relay_bridge::admin::logging;
use relay_bridge::config::LogFormat;
use serde_json::Value;
use tracing::{Level, debug, error, info};

use super::in_own_process;

const FORGERY: &str = "a\r\n\u{1b}[31mERROR forged";

fn log(format: LogFormat) {
    logging::init(format, Level::INFO);
    for _ in 0..2 {
        error!(target: "lapin::channel", "hunter2");
        error!(target: "relay_bridge_lookalike", "hunter2");
    }
    info!(target: "relay_bridge::inbound", plain = FORGERY, shown = %FORGERY, "said {FORGERY}");
    debug!(target: "relay_bridge", "detail");
}

#[tokio::test]
async fn no_rust_log_lets_a_library_through() {
    for (rust_log, lines) in [
        ("", 1),
        ("warn", 0),
        ("trace", 2),
        ("lapin=trace", 1),
        ("relay_bridge=debug", 2),
    ] {
        let stderr = in_own_process(&[("RUST_LOG", rust_log)], || log(LogFormat::Auto)).await;
        assert!(!stderr.contains("hunter2"), "{stderr}");
        assert_eq!(
            stderr.lines().count(),
            lines,
            "RUST_LOG={rust_log}\n{stderr}"
        );
        if let Some(line) = stderr.lines().next() {
            assert_eq!(
                serde_json::from_str::<Value>(line).unwrap()["shown"],
                FORGERY
            );
        }
    }
}

#[tokio::test]
async fn text_from_outside_cannot_forge_a_line() {
    let stderr = in_own_process(&[], || log(LogFormat::Text)).await;
    assert_eq!(stderr.matches("forged").count(), 3, "{stderr}");
    assert!(!stderr.trim_end().contains(char::is_control), "{stderr:?}");
}
