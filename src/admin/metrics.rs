//! The numbers that the bridge counts as it works.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

/// Clones share their values.
#[derive(Clone, Debug)]
pub struct Metrics {
    /// From a publish to the broker's confirmation, for events.
    pub broker_ack_seconds: Histogram,
    /// From an event's `created_at` to the broker's confirmation.
    pub event_age_seconds: Histogram,
    /// One request to Relay on behalf of a command.
    pub relay_request_seconds: Histogram,
    pub commands_waiting: Gauge,
    /// Unix time at which the oldest unfinished command was published, or zero.
    pub oldest_command_at: Gauge<f64, AtomicU64>,
    pub broker_sessions: Counter,
    /// Webhook connections closed at the connection limit or the header deadline.
    pub webhook_connections_dropped: Counter,
    /// In the order of the configuration.
    pub agents: Vec<AgentMetrics>,
    /// Counts the commands that name no known agent.
    pub no_agent: AgentMetrics,
}

#[derive(Clone, Debug, Default)]
pub struct AgentMetrics {
    pub events_published: Counter,
    pub events_duplicate: Counter,
    pub events_excluded: Counter,
    pub events_dead_lettered: Counter,
    pub gaps: Counter,
    pub commands_sent: Counter,
    pub commands_failed: Counter,
    pub commands_dead_lettered: Counter,
    pub command_retries: Counter,
    pub rate_limited: Counter,
    /// A wrong signature or timestamp.
    pub signatures_refused: Counter,
}

impl Metrics {
    pub fn new(agents: usize) -> Self {
        Self {
            broker_ack_seconds: Histogram::new(exponential_buckets(0.000_25, 2.0, 16)),
            event_age_seconds: Histogram::new(exponential_buckets(0.004, 4.0, 12)),
            relay_request_seconds: Histogram::new(exponential_buckets(0.004, 2.0, 13)),
            commands_waiting: Gauge::default(),
            oldest_command_at: Gauge::default(),
            broker_sessions: Counter::default(),
            webhook_connections_dropped: Counter::default(),
            agents: (0..agents).map(|_| AgentMetrics::default()).collect(),
            no_agent: AgentMetrics::default(),
        }
    }
}
