//! `/metrics`, for Prometheus. Labels come from the configuration or fixed lists, never from messages.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::telemetry::health::{Condition, Health, ReplicaStatus, Role};
use crate::telemetry::metrics::{AgentMetrics, Metrics};
use crate::telemetry::stderr;

/// The `agent` of a command that names no known one. No agent can have this name.
const NO_AGENT: &str = "(none)";

type Agents = BTreeMap<String, AgentMetrics>;
type AgentCounter = (&'static str, &'static str, fn(&AgentMetrics) -> &Counter);

#[rustfmt::skip]
const AGENT_COUNTERS: &[AgentCounter] = &[
    ("events_published", "Events that the broker has confirmed.", |m| &m.events_published),
    ("events_duplicate", "Events skipped because they were already stored.", |m| &m.events_duplicate),
    ("events_excluded", "Events that the configuration excludes.", |m| &m.events_excluded),
    ("events_dead_lettered", "Events stored as dead letters.", |m| &m.events_dead_lettered),
    ("gaps", "Times that events were missed and history was read back.", |m| &m.gaps),
    ("messages_backfilled", "Missed messages that were published from history.", |m| &m.messages_backfilled),
    ("history_requests", "Requests to Relay for a page of history.", |m| &m.history_requests),
    ("command_retries", "Requests to Relay that were made again.", |m| &m.command_retries),
    ("rate_limited", "Requests that Relay answered with 429.", |m| &m.rate_limited),
    ("webhook_signatures_refused", "Webhooks with a wrong signature or timestamp.", |m| &m.signatures_refused),
    ("commands_sent", "Commands that Relay has accepted.", |m| &m.commands_sent),
    ("commands_failed", "Commands that ended with a failed result.", |m| &m.commands_failed),
    ("commands_cancelled", "Commands that a cancel ended.", |m| &m.commands_cancelled),
    ("commands_dead_lettered", "Commands stored as dead letters.", |m| &m.commands_dead_lettered),
];

type AgentGauge = (&'static str, &'static str, fn(&AgentMetrics, Timestamp) -> f64);

#[rustfmt::skip]
const BACKLOG_GAUGES: &[AgentGauge] = &[
    ("agent_commands_waiting", "An agent's unfinished commands; absent while it has none.", |m, _| m.commands_waiting.get() as f64),
    ("agent_oldest_command_age_seconds", "Age of an agent's oldest unfinished command; absent while it has none.", AgentMetrics::oldest_command_seconds),
];

pub(super) fn registry(health: Health, metrics: Metrics) -> Registry {
    let mut registry = Registry::with_prefix("relay_bridge");
    #[rustfmt::skip]
    let histograms = [
        ("broker_ack_seconds", "Time from publishing an event to the broker's confirmation", &metrics.broker_ack_seconds),
        ("event_age_seconds", "Time from an event's creation at Relay to the broker's confirmation", &metrics.event_age_seconds),
        ("relay_request_seconds", "Duration of a command's request to Relay", &metrics.relay_request_seconds),
    ];
    for (name, help, durations) in histograms {
        registry.register(name, help, durations.histogram.clone());
    }
    let help = "Commands that the bridge has taken and not finished";
    registry.register("commands_waiting", help, metrics.commands_waiting.clone());
    let help = "Commands in the bridge's backlog in the broker that have no result yet";
    registry.register("commands_parked", help, metrics.commands_parked.clone());
    #[rustfmt::skip]
    let counters = [
        ("commands_removed", "Commands that the broker removed before they were finished", &metrics.commands_removed),
        ("inbox_events_removed", "Events that the broker removed from the inbox before they were published", &metrics.inbox_events_removed),
        ("broker_sessions", "Sessions opened with the broker", &metrics.broker_sessions),
        ("webhook_connections_dropped", "Webhook connections closed at the connection limit or the header deadline", &metrics.webhook_connections_dropped),
    ];
    for (name, help, counter) in counters {
        registry.register(name, help, counter.clone());
    }
    registry.register_collector(Box::new(ScrapeCollector { health, metrics }));
    registry
}

/// The metrics that are computed at each scrape.
#[derive(Debug)]
struct ScrapeCollector {
    health: Health,
    metrics: Metrics,
}

impl Collector for ScrapeCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let status = self.health.status();
        self.gauges(&mut encoder, &status)?;
        let agents = self.metrics.agents();
        self.agent_counters(&mut encoder, &agents)?;
        agent_backlogs(&mut encoder, &agents)?;
        agent_states(&mut encoder, &status)?;

        let help = "Log lines dropped because stderr was not read.";
        let dropped =
            encoder.encode_descriptor("log_lines_dropped", help, None, MetricType::Counter)?;
        ConstCounter::new(stderr::lines_dropped()).encode(dropped)?;

        let help = "The version, broker and prefix of this process.";
        let labels = [
            ("version", env!("CARGO_PKG_VERSION")),
            ("broker", &status.broker_kind),
            ("prefix", &status.prefix),
        ];
        let mut build = encoder.encode_descriptor("build_info", help, None, MetricType::Gauge)?;
        build.encode_family(&labels)?.encode_gauge(&1_i64)
    }
}

impl ScrapeCollector {
    fn gauges(&self, encoder: &mut DescriptorEncoder, status: &ReplicaStatus) -> fmt::Result {
        let flag = |on: bool| Some(f64::from(u8::from(on)));
        let oldest = self.metrics.oldest_command_seconds(Timestamp::now());
        #[rustfmt::skip]
        let gauges = [
            ("ready", "1 while /readyz says so.", flag(status.reasons_not_ready().is_empty())),
            ("leader", "1 while this replica holds the lease.", flag(status.role == Role::Leader)),
            ("broker_up", "1 while the broker session works.", flag(status.broker == Condition::Working)),
            ("broker_warnings", "Broker settings that break a guarantee.", Some(status.warnings.len() as f64)),
            ("dead_letters", "Dead letters in the broker; absent while they cannot be counted.", status.dead_letters.map(|n| n as f64)),
            ("oldest_command_age_seconds", "Age of the oldest unfinished command, or 0.", Some(oldest)),
            ("start_time_seconds", "Unix time at which this process started.", Some(status.started_at.as_second() as f64)),
        ];
        gauges.into_iter().try_for_each(|(name, help, value)| {
            let gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            value.map_or(Ok(()), |value| ConstGauge::new(value).encode(gauge))
        })
    }

    fn agent_counters(&self, encoder: &mut DescriptorEncoder, agents: &Agents) -> fmt::Result {
        for (name, help, counter) in AGENT_COUNTERS {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            let named = agents.iter().map(|(name, metrics)| (&**name, metrics));
            let no_agent = (NO_AGENT, &self.metrics.no_agent);
            let no_agent = name.starts_with("commands_").then_some(no_agent);
            for (agent, metrics) in named.chain(no_agent) {
                counter(metrics).encode(family.encode_family(&[("agent", agent)])?)?;
            }
        }
        Ok(())
    }
}

/// Leaves out idle agents, of which there may be thousands.
fn agent_backlogs(encoder: &mut DescriptorEncoder, agents: &Agents) -> fmt::Result {
    let now = Timestamp::now();
    for (name, help, value) in BACKLOG_GAUGES {
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
        for (agent, metrics) in agents.iter().filter(|(_, it)| it.commands_waiting.get() > 0) {
            let labels = [("agent", agent.as_str())];
            family.encode_family(&labels)?.encode_gauge(&value(metrics, now))?;
        }
    }
    Ok(())
}

fn agent_states(encoder: &mut DescriptorEncoder, status: &ReplicaStatus) -> fmt::Result {
    let help = "1 for the state that an agent is in, 0 for the others.";
    let mut family = encoder.encode_descriptor("agent_state", help, None, MetricType::Gauge)?;
    for agent in &status.agents {
        for state in ["starting", "working", "retrying", "blocked"] {
            let labels = [("agent", agent.name.as_str()), ("state", state)];
            let value = i64::from(agent.condition().name() == state);
            family.encode_family(&labels)?.encode_gauge(&value)?;
        }
    }
    Ok(())
}
