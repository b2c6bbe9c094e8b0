//! The agent that an event is for, and how to dead-letter one of its events.

use std::sync::Arc;

use bytes::Bytes;
use tracing::warn;

use crate::bridge::dead_letters;
use crate::bridge::registry::RegisteredAgent;
use crate::broker::{Receipt, Result, Session};
use crate::model::dead_letter::{DeadLetter, DeadLetterKind};
use crate::model::destination::Destination;
use crate::telemetry::metrics::AgentMetrics;
use crate::util::clock;
use crate::util::digest::digest;

/// A dead letter's code.
pub const REFUSED_BY_BROKER: &str = "refused_by_broker";

pub struct ReceivingAgent {
    pub agent: String,
    pub metrics: AgentMetrics,
    /// The id of the dead letter that the event is redriven from.
    pub redrive: Option<String>,
}

impl ReceivingAgent {
    pub fn of(registered: &RegisteredAgent) -> Arc<Self> {
        Arc::new(Self {
            agent: registered.config.name.clone(),
            metrics: registered.metrics.clone(),
            redrive: None,
        })
    }

    pub async fn dead_letter(
        &self,
        session: &Session,
        destination: &Destination,
        code: &str,
        reason: String,
        body: Bytes,
    ) -> Result<Receipt> {
        // A redrive removes the old letter, so a second failure must not get that one's id.
        let redrive = self.redrive.as_deref().unwrap_or_default();
        let id = digest(&[self.agent.as_bytes(), redrive.as_bytes(), &body]);
        let letter = DeadLetter {
            id: format!("{id:032x}"),
            kind: DeadLetterKind::Event,
            agent: Some(self.agent.clone()),
            code: code.to_owned(),
            reason,
            idempotency_key: None,
            time: clock::now(),
            body,
        };
        let receipt = dead_letters::publish(session, destination, &letter).await?;
        self.metrics.events_dead_lettered.inc();
        warn!(agent = self.agent, code, id = letter.id, "an event became a dead letter");
        Ok(receipt)
    }
}
