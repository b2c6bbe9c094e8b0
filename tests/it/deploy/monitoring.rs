//! The alerts, their runbook and the dashboard.

use std::collections::BTreeSet;

use relay_bridge::sim::{Effect, Fault, Route};
use serde_json::{Value, json};

use super::helm_release::{EVERYTHING, Release, items, temp_file_with, text};
use super::read;
use crate::support::tools::{in_checkout, stdout_of, tool};
use crate::support::{TEST_TIMEOUT, Testbed, eventually};

const ALERTS: &str = "deploy/helm/relay-bridge/alerts.yaml";
const ALERT_TESTS: &str = "deploy/monitoring/alerts.test.yaml";
const DASHBOARD: &str = "deploy/monitoring/dashboard.json";
const RUNBOOK: &str = "docs/runbook.md";

#[tokio::test]
async fn every_metric_that_is_named_exists() {
    let bed = Testbed::on_sqlite().await;
    let bridge = bed.setup.lead().await;
    // An agent's backlog has samples only while a command waits.
    bed.sim.inject(Fault::new(Route::Send, Effect::Hang));
    bed.publish_command(&json!({"chat_id": bed.person("ada").id(), "text": "hi"})).await;
    let sources = [ALERTS, DASHBOARD, RUNBOOK].map(read).join("\n");
    let named = metrics_in(&sources);
    assert!(named.len() > 20, "{named:?}");
    eventually("every metric to have a sample", TEST_TIMEOUT, async || {
        let (_, page) = bridge.get("/metrics").await.unwrap();
        let samples = page.lines().filter(|line| !line.starts_with('#'));
        let missing = &named - &samples.flat_map(metrics_in).collect();
        missing.is_empty().then_some(()).ok_or(format!("{missing:?}"))
    })
    .await;
}

fn metrics_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("relay_bridge_")).collect()
}

#[test]
fn every_alert_has_a_test_and_links_to_its_runbook_entry() {
    let (rules, tests, runbook) = (read(ALERTS), read(ALERT_TESTS), read(RUNBOOK));
    let mut alerts = Vec::new();
    for rule in rules.split("- alert: ").skip(1) {
        let name = rule.lines().next().unwrap();
        assert!(rule.contains(&format!("{RUNBOOK}#{}\n", name.to_lowercase())), "{name}");
        assert!(tests.contains(&format!("alertname: {name}\n")), "{name}");
        alerts.push(name);
    }
    let entries: Vec<_> = runbook.lines().filter_map(|line| line.strip_prefix("## ")).collect();
    assert_eq!(alerts, entries);
}

#[test]
#[ignore = "needs promtool"]
fn alerts_fire_when_they_should_and_only_then() {
    stdout_of(tool("promtool").args(["test", "rules"]).arg(in_checkout(ALERT_TESTS)));
}

#[test]
#[ignore = "needs helm, kubectl and promtool"]
fn the_charts_rules_are_valid_and_select_their_own_release() {
    let release = Release::render(&[EVERYTHING]);
    let service = release.named("Service", &json!("relay-bridge-admin"));
    let selector = &release.get("ServiceMonitor")["spec"]["selector"]["matchLabels"];
    for (label, value) in selector.as_object().unwrap() {
        assert_eq!(service["metadata"]["labels"][label], *value);
    }
    let spec = &release.get("PrometheusRule")["spec"];
    check_rules(spec);
    for rule in items(&spec["groups"][0]["rules"]) {
        let query = text(&rule["expr"]);
        let own = query.matches(r#"{namespace="bots",job="relay-bridge-admin""#);
        assert_eq!(own.count(), query.matches("relay_bridge_").count(), "{query}");
        let link = text(&rule["annotations"]["runbook_url"]);
        assert!(link.starts_with("https://wiki.example.com/runbook#"), "{link}");
    }
}

#[test]
#[ignore = "needs promtool"]
fn the_dashboards_queries_are_valid() {
    let dashboard = read(DASHBOARD).replace("$__rate_interval", "1m");
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let targets = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"]));
    let rules: Vec<_> = targets
        .enumerate()
        .map(|(n, target)| json!({"record": format!("query_{n}"), "expr": target["expr"]}))
        .collect();
    assert!(!rules.is_empty());
    check_rules(&json!({"groups": [{"name": "dashboard", "rules": rules}]}));
}

fn check_rules(rules: &Value) {
    let file = temp_file_with(rules);
    stdout_of(tool("promtool").args(["check", "rules"]).arg(file.path()));
}
