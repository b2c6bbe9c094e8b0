//! The probes, `/metrics`, `/status` and the `status` command.

use relay_bridge::internals::telemetry::Condition;
use relay_bridge::internals::util::Problem;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::Admin;
use crate::config::{bridge, finish};
use crate::support::TEST_TIMEOUT;
use crate::support::command::lines_with;
use crate::support::ports::free_port;
use crate::support::tools::run_blocking;

#[tokio::test]
async fn a_broker_outage_fails_readiness_with_its_cause_but_not_liveness() {
    let admin = Admin::working(&["support"]).await;
    assert!(admin.get("/readyz").await.0.starts_with("HTTP/1.1 200"));
    admin.health.set_broker(Condition::Retrying(Problem::new("connection refused", "Start it")));
    let (head, body) = admin.get("/readyz").await;
    assert!(head.starts_with("HTTP/1.1 503"));
    assert_eq!(body, "broker: connection refused. Start it\n");
    assert!(admin.get("/healthz").await.0.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn metrics_and_status_name_the_one_blocked_agent_and_no_secret() {
    let admin = Admin::working(&["support", "sales"]).await;
    admin.block(1, "Relay refused the token");
    admin.health.set_dead_letters(3);
    admin.agents[0].1.events_published.inc_by(7);
    admin.agents[1].1.commands_failed.inc();
    admin.agents[0].1.messages_backfilled.inc_by(4);
    admin.agents[1].1.history_requests.inc_by(9);
    admin.metrics.no_agent.commands_failed.inc();
    admin.metrics.event_age_seconds.observe(0.5);
    admin.metrics.oldest_command_at.set(jiff::Timestamp::now().as_second() as f64 - 1000.0);

    let (_, metrics) = admin.get("/metrics").await;
    for line in [
        r#"agent_state{agent="sales",state="blocked"} 1"#,
        r#"agent_state{agent="support",state="blocked"} 0"#,
        r#"events_published_total{agent="support"} 7"#,
        r#"commands_failed_total{agent="(none)"} 1"#,
        r#"messages_backfilled_total{agent="support"} 4"#,
        r#"history_requests_total{agent="sales"} 9"#,
        "event_age_seconds_sum 0.5",
        "oldest_command_age_seconds 10",
        "dead_letters 3",
        "leader 1",
        "ready 1",
        "build_info{version=",
    ] {
        assert!(metrics.contains(&format!("\nrelay_bridge_{line}")), "no {line} in\n{metrics}");
    }
    assert!(metrics.ends_with("# EOF\n"));

    let (_, text) = admin.get("/status").await;
    let status: Value = serde_json::from_str(&text).unwrap();
    assert_eq!((&status["ready"], &status["role"]), (&json!(true), &json!("leader")));
    assert_eq!(status["by_agent"]["sales"]["cause"], "Relay refused the token");
    assert_eq!(status["totals"]["commands_failed"], 2);
    assert_eq!(status["totals"]["messages_backfilled"], 4);
    assert_eq!(status["totals"]["history_requests"], 9);
    assert_eq!(status["totals"]["event_age_seconds"], json!({"count": 1, "sum": 0.5}));
}

#[tokio::test]
async fn an_agents_backlog_shows_everywhere_and_an_idle_agent_has_no_series_for_it() {
    let admin = Admin::working(&["support", "sales"]).await;
    admin.add_backlog(1);

    let (_, metrics) = admin.get("/metrics").await;
    for line in [
        "commands_waiting 300000",
        "commands_parked 299000",
        r#"commands_cancelled_total{agent="sales"} 12"#,
        r#"agent_commands_waiting{agent="sales"} 300000"#,
        r#"agent_oldest_command_age_seconds{agent="sales"} 7"#,
    ] {
        assert!(metrics.contains(&format!("\nrelay_bridge_{line}")), "no {line} in\n{metrics}");
    }
    assert_eq!(lines_with(&metrics, &["commands_waiting{"]), 1, "{metrics}");

    let status: Value = serde_json::from_str(&admin.get("/status").await.1).unwrap();
    assert_eq!(status["by_agent"]["sales"]["commands_waiting"], 300_000);
    assert_eq!(status["by_agent"]["support"]["oldest_command_seconds"], 0.0);

    let mut command = bridge(&format!("status --url {}", admin.address));
    let (_, stdout, _) = run_blocking(move || finish(&mut command)).await;
    let backlog = "300000 (the oldest for 2h ";
    for words in [["Waiting", backlog], ["sales", backlog], ["Waiting", "299000 parked"]] {
        assert_eq!(lines_with(&stdout, &words), 1, "{stdout}");
    }
    assert!(stdout.contains("12 cancelled"), "{stdout}");
    assert!(stdout.find("sales").unwrap() < stdout.find("support").unwrap());
}

#[tokio::test]
async fn status_lists_each_agent_once_in_the_order_of_adding() {
    let admin = Admin::working(&["support", "billing", "sales"]).await;
    admin.health.add_agent("billing", None, None);
    admin.metrics.add_agent("billing").commands_sent.inc();
    admin.agents[1].1.commands_sent.inc();

    let status: Value = serde_json::from_str(&admin.get("/status").await.1).unwrap();
    let agents = status["agents"].as_array().unwrap();
    let names: Vec<_> = agents.iter().map(|agent| &agent["name"]).collect();
    assert_eq!(names, ["support", "billing", "sales"]);
    assert_eq!(status["by_agent"]["billing"]["state"], "working");
    assert_eq!(status["by_agent"]["billing"]["commands_sent"], 2);
}

#[tokio::test]
async fn a_client_that_says_nothing_is_dropped() {
    let admin = Admin::start(&["support"]).await;
    let mut silent = TcpStream::connect(&admin.address).await.unwrap();
    assert_eq!(admin.get("/healthz").await.1, "ok\n");
    tokio::time::pause();
    let closed = tokio::time::timeout(TEST_TIMEOUT, silent.read_to_end(&mut Vec::new())).await;
    assert!(closed.is_ok());
}

#[tokio::test]
async fn the_status_command_lists_problems_first_and_exits_by_readiness() {
    let admin = Admin::working(&["support", "sales"]).await;
    let status = async |arguments: String| {
        let mut command = bridge(&format!("status {arguments}"));
        command.env("HTTP_PROXY", format!("http://127.0.0.1:{}", free_port()));
        run_blocking(move || finish(&mut command)).await
    };
    admin.block(1, "refused\n\u{1b}[2Jforged");
    let everywhere = admin.address.replace("127.0.0.1", "0.0.0.0");
    let (code, stdout, stderr) = status(format!("--admin-listen {everywhere}")).await;
    assert_eq!(code, 0, "{stderr}");
    assert!(stdout.starts_with("Ready: bridge-0 (leader)"), "{stdout}");
    assert!(stdout.find("sales").unwrap() < stdout.find("support").unwrap());
    assert!(stdout.contains(r"refused\n\u{1b}[2Jforged") && stdout.contains("Replace the token"));

    admin.block(0, "refused");
    let (code, stdout, _) = status(format!("--json --url http://{}/", admin.address)).await;
    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!((code, &report["ready"]), (1, &json!(false)));

    let (code, _, stderr) = status(format!("--url 127.0.0.1:{}", free_port())).await;
    assert!(code == 1 && stderr.contains("is running"), "{stderr}");
}
