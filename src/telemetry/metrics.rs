//! The counters, gauges and histograms that the bridge updates as it works.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use serde::{Deserialize, Serialize};

/// Clones share their values.
#[derive(Clone, Debug)]
pub struct Metrics {
    /// From a publish to the broker's confirmation, for events.
    pub broker_ack_seconds: DurationHistogram,
    /// From an event's `created_at` to the broker's confirmation.
    pub event_age_seconds: DurationHistogram,
    /// One request to Relay on behalf of a command.
    pub relay_request_seconds: DurationHistogram,
    pub commands_waiting: Gauge,
    /// Unix time at which the oldest unfinished command was published, or zero.
    pub oldest_command_at: Gauge<f64, AtomicU64>,
    /// Commands in the backlog's destination that have no result yet, cancelled ones included.
    pub commands_parked: Gauge,
    pub broker_sessions: Counter,
    /// Commands that retention, a purge or a limit removed before the bridge had finished them.
    pub commands_removed: Counter,
    pub inbox_events_removed: Counter,
    /// Webhook connections closed at the connection limit or the header deadline.
    pub webhook_connections_dropped: Counter,
    agents: Arc<Mutex<BTreeMap<String, AgentMetrics>>>,
    /// Counts the commands that name no known agent.
    pub no_agent: AgentMetrics,
}

/// One agent's counters. Clones share their values.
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
    pub commands_cancelled: Counter,
    /// The agent's share of [`Metrics::commands_waiting`], and the time of its oldest.
    pub commands_waiting: Gauge,
    pub oldest_command_at: Gauge<f64, AtomicU64>,
    pub commands_dead_lettered: Counter,
    pub command_retries: Counter,
    pub rate_limited: Counter,
    /// Webhooks with a wrong signature or timestamp.
    pub signatures_refused: Counter,
}

impl Metrics {
    /// The counters of the agent called `name`. A name that is already known keeps its counts.
    pub fn add_agent(&self, name: &str) -> AgentMetrics {
        let mut agents = self.agents.lock();
        agents.entry(name.to_owned()).or_default().clone()
    }

    /// Every agent's counters, by name.
    pub fn agents(&self) -> BTreeMap<String, AgentMetrics> {
        self.agents.lock().clone()
    }

    /// How long the oldest unfinished command has waited, or zero.
    pub fn oldest_command_seconds(&self, now: jiff::Timestamp) -> f64 {
        seconds_since(self.oldest_command_at.get(), now)
    }
}

impl AgentMetrics {
    /// How long the agent's oldest unfinished command has waited, or zero.
    pub fn oldest_command_seconds(&self, now: jiff::Timestamp) -> f64 {
        seconds_since(self.oldest_command_at.get(), now)
    }
}

/// A `unix_time` of zero stands for none.
fn seconds_since(unix_time: f64, now: jiff::Timestamp) -> f64 {
    match unix_time > 0.0 {
        true => (now.as_duration().as_secs_f64() - unix_time).max(0.0),
        false => 0.0,
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            broker_ack_seconds: DurationHistogram::new(exponential_buckets(0.000_25, 2.0, 16)),
            event_age_seconds: DurationHistogram::new(exponential_buckets(0.004, 4.0, 12)),
            relay_request_seconds: DurationHistogram::new(exponential_buckets(0.004, 2.0, 13)),
            commands_waiting: Gauge::default(),
            oldest_command_at: Gauge::default(),
            commands_parked: Gauge::default(),
            broker_sessions: Counter::default(),
            commands_removed: Counter::default(),
            inbox_events_removed: Counter::default(),
            webhook_connections_dropped: Counter::default(),
            agents: Arc::default(),
            no_agent: AgentMetrics::default(),
        }
    }
}

/// A histogram of seconds whose count and sum can be read back, which the library's cannot.
#[derive(Clone, Debug)]
pub struct DurationHistogram {
    pub histogram: Histogram,
    count: Counter,
    sum: Counter<f64, AtomicU64>,
}

/// A histogram's count and sum. Two readings give the mean over the time between them.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Observed {
    pub count: u64,
    pub sum: f64,
}

impl DurationHistogram {
    fn new(buckets: impl Iterator<Item = f64>) -> Self {
        Self {
            histogram: Histogram::new(buckets),
            count: Counter::default(),
            sum: Counter::default(),
        }
    }

    /// A negative time, which two clocks can give, counts as zero.
    pub fn observe(&self, seconds: f64) {
        let seconds = seconds.max(0.0);
        self.histogram.observe(seconds);
        self.count.inc();
        self.sum.inc_by(seconds);
    }

    pub fn observed(&self) -> Observed {
        Observed { count: self.count.get(), sum: self.sum.get() }
    }
}
