//! `/status`: the one document behind the status page and the `status` command.

use std::collections::BTreeMap;

use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use serde::{Deserialize, Serialize};

use crate::telemetry::health::{Condition, Health, ReplicaStatus};
use crate::telemetry::metrics::{AgentMetrics, Metrics, Observed};

#[derive(Debug, Serialize, Deserialize)]
pub struct StatusReport {
    pub ready: bool,
    /// Why the replica is not ready.
    pub reasons: Vec<String>,
    pub version: String,
    /// The bridge's clock, for ages and rates.
    pub now: Timestamp,
    #[serde(flatten)]
    pub status: ReplicaStatus,
    pub commands_waiting: i64,
    pub oldest_command_seconds: f64,
    /// Like the other defaults here, for `status` against an earlier release.
    #[serde(default)]
    pub commands_parked: i64,
    pub totals: Totals,
    pub by_agent: BTreeMap<String, AgentSummary>,
}

/// Counts over all agents, since this process started.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub events_published: u64,
    pub events_duplicate: u64,
    pub events_excluded: u64,
    pub events_dead_lettered: u64,
    pub gaps: u64,
    pub messages_backfilled: u64,
    pub history_requests: u64,
    pub commands_sent: u64,
    pub commands_failed: u64,
    pub commands_cancelled: u64,
    pub commands_removed: u64,
    pub inbox_events_removed: u64,
    pub signatures_refused: u64,
    pub event_age_seconds: Observed,
    pub broker_ack_seconds: Observed,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AgentSummary {
    /// The worse of receiving and sending.
    #[serde(flatten)]
    pub condition: Condition,
    pub events_published: u64,
    pub commands_sent: u64,
    pub commands_failed: u64,
    #[serde(default)]
    pub commands_cancelled: u64,
    #[serde(default)]
    pub commands_waiting: i64,
    #[serde(default)]
    pub oldest_command_seconds: f64,
}

impl StatusReport {
    pub fn new(health: &Health, metrics: &Metrics) -> Self {
        let (status, now) = (health.status(), Timestamp::now());
        let reasons = status.reasons_not_ready();
        let agents = metrics.agents();
        let by_agent = status.agents.iter().map(|agent| {
            let metrics = agents.get(&agent.name).cloned().unwrap_or_default();
            let summary = AgentSummary {
                condition: agent.condition().clone(),
                events_published: metrics.events_published.get(),
                commands_sent: metrics.commands_sent.get(),
                commands_failed: metrics.commands_failed.get(),
                commands_cancelled: metrics.commands_cancelled.get(),
                commands_waiting: metrics.commands_waiting.get(),
                oldest_command_seconds: metrics.oldest_command_seconds(now),
            };
            (agent.name.clone(), summary)
        });
        Self {
            ready: reasons.is_empty(),
            reasons,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            now,
            commands_waiting: metrics.commands_waiting.get(),
            oldest_command_seconds: metrics.oldest_command_seconds(now),
            commands_parked: metrics.commands_parked.get(),
            totals: Totals::of(metrics, &agents),
            by_agent: by_agent.collect(),
            status,
        }
    }
}

impl Totals {
    fn of(metrics: &Metrics, agents: &BTreeMap<String, AgentMetrics>) -> Self {
        let sum = |counter: fn(&AgentMetrics) -> &Counter| {
            let agents = agents.values().chain([&metrics.no_agent]);
            agents.map(|agent| counter(agent).get()).sum()
        };
        Self {
            events_published: sum(|agent| &agent.events_published),
            events_duplicate: sum(|agent| &agent.events_duplicate),
            events_excluded: sum(|agent| &agent.events_excluded),
            events_dead_lettered: sum(|agent| &agent.events_dead_lettered),
            gaps: sum(|agent| &agent.gaps),
            messages_backfilled: sum(|agent| &agent.messages_backfilled),
            history_requests: sum(|agent| &agent.history_requests),
            commands_sent: sum(|agent| &agent.commands_sent),
            commands_failed: sum(|agent| &agent.commands_failed),
            commands_cancelled: sum(|agent| &agent.commands_cancelled),
            commands_removed: metrics.commands_removed.get(),
            inbox_events_removed: metrics.inbox_events_removed.get(),
            signatures_refused: sum(|agent| &agent.signatures_refused),
            event_age_seconds: metrics.event_age_seconds.observed(),
            broker_ack_seconds: metrics.broker_ack_seconds.observed(),
        }
    }
}
