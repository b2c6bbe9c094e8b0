//! The numbers that the bridge counts as it works.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use serde::{Deserialize, Serialize};

/// Clones share their values.
#[derive(Clone, Debug)]
pub struct Metrics {
    /// From a publish to the broker's confirmation, for events.
    pub broker_ack_seconds: Durations,
    /// From an event's `created_at` to the broker's confirmation.
    pub event_age_seconds: Durations,
    /// One request to Relay on behalf of a command.
    pub relay_request_seconds: Durations,
    pub commands_waiting: Gauge,
    /// Unix time at which the oldest unfinished command was published, or zero.
    pub oldest_command_at: Gauge<f64, AtomicU64>,
    pub broker_sessions: Counter,
    /// Taken by retention, a purge or a limit before the bridge had finished them.
    pub commands_removed: Counter,
    pub inbox_events_removed: Counter,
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
    pub messages_backfilled: Counter,
    /// Requests for a page of chats or messages.
    pub history_requests: Counter,
    pub commands_sent: Counter,
    pub commands_failed: Counter,
    pub commands_dead_lettered: Counter,
    pub command_retries: Counter,
    pub rate_limited: Counter,
    /// A wrong signature or timestamp.
    pub signatures_refused: Counter,
}

impl Metrics {
    /// How long the oldest unfinished command has waited, or zero.
    pub fn oldest_command_seconds(&self, now: jiff::Timestamp) -> f64 {
        let published = Some(self.oldest_command_at.get()).filter(|&time| time > 0.0);
        published.map_or(0.0, |time| {
            (now.as_duration().as_secs_f64() - time).max(0.0)
        })
    }

    pub fn new(agents: usize) -> Self {
        Self {
            broker_ack_seconds: Durations::new(exponential_buckets(0.000_25, 2.0, 16)),
            event_age_seconds: Durations::new(exponential_buckets(0.004, 4.0, 12)),
            relay_request_seconds: Durations::new(exponential_buckets(0.004, 2.0, 13)),
            commands_waiting: Gauge::default(),
            oldest_command_at: Gauge::default(),
            broker_sessions: Counter::default(),
            commands_removed: Counter::default(),
            inbox_events_removed: Counter::default(),
            webhook_connections_dropped: Counter::default(),
            agents: (0..agents).map(|_| AgentMetrics::default()).collect(),
            no_agent: AgentMetrics::default(),
        }
    }
}

/// A histogram of seconds whose count and sum can be read back, which the library's cannot.
#[derive(Clone, Debug)]
pub struct Durations {
    pub(super) histogram: Histogram,
    count: Counter,
    sum: Counter<f64, AtomicU64>,
}

/// Two readings give the mean over the time between them.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Observed {
    pub count: u64,
    pub sum: f64,
}

impl Durations {
    fn new(buckets: impl Iterator<Item = f64>) -> Self {
        Self {
            histogram: Histogram::new(buckets),
            count: Counter::default(),
            sum: Counter::default(),
        }
    }

    /// Less than zero, as between two clocks, counts as zero.
    pub fn observe(&self, seconds: f64) {
        let seconds = seconds.max(0.0);
        self.histogram.observe(seconds);
        self.count.inc();
        self.sum.inc_by(seconds);
    }

    pub fn observed(&self) -> Observed {
        Observed {
            count: self.count.get(),
            sum: self.sum.get(),
        }
    }
}
