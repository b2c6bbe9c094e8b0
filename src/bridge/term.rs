//! One term as leader, and what the two directions share during it.

use std::sync::Arc;

use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;

use super::recent_writers::RecentWriters;
use super::registry::AgentRegistry;
use super::state::State;
use crate::broker::{BrokerError, Result, Session};
use crate::config::Config;
use crate::model::destination::{Destination, Destinations};
use crate::telemetry::metrics::Metrics;
use crate::telemetry::traces::{Parent, Span, SpanKind};

pub struct Term {
    pub config: Arc<Config>,
    pub registry: Arc<AgentRegistry>,
    pub metrics: Arc<Metrics>,
    pub session: Session,
    pub state: State,
    pub recent_writers: RecentWriters,
    /// When cancelled: take nothing new, but finish and acknowledge what is in flight.
    pub stop: CancellationToken,
}

impl Term {
    pub fn destinations(&self) -> &Destinations {
        &self.config.broker.destinations
    }

    /// A span by OpenTelemetry's messaging conventions.
    pub fn span(&self, kind: SpanKind, destination: &Destination, parent: Parent) -> Span {
        let operation = match kind {
            SpanKind::Consumer => "process",
            _ => "send",
        };
        let name = destination.name();
        let mut span = Span::start(kind, &[operation, name], parent);
        span.set("messaging.system", self.config.broker.kind.name());
        span.set("messaging.operation.name", operation);
        span.set("messaging.operation.type", operation);
        span.set("messaging.destination.name", name);
        span
    }
}

/// Waits for every task, or for the first that fails. Dropping the future aborts them.
pub async fn join_all(mut tasks: JoinSet<Result<()>>) -> Result<()> {
    while let Some(ended) = tasks.join_next().await {
        ended.map_err(panicked)??;
    }
    Ok(())
}

/// A bug ends the term like any other failure, and the next one starts from what the broker holds.
pub fn panicked(_: JoinError) -> BrokerError {
    BrokerError::unavailable("a task of the bridge has panicked")
}
