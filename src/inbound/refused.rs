//! Dead letters for what Relay delivered and the events' destination cannot take.

use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use tracing::warn;

use crate::admin::metrics::AgentMetrics;
use crate::broker::{Receipt, Result, Session};
use crate::dead_letter::{DeadLetter, Kind};
use crate::digest::digest;
use crate::event::NotAnEvent;
use crate::roster::Member;
use crate::source::Ack;
use crate::term::Term;

pub const BY_THE_BROKER: &str = "refused_by_broker";

/// For whom, and by which way, a body has come.
pub struct Route {
    pub agent: String,
    pub metrics: AgentMetrics,
    /// Names the redrive that brought it.
    pub redrive: Option<String>,
}

impl Route {
    pub fn of(member: &Member) -> Arc<Self> {
        Arc::new(Self {
            agent: member.config.name.clone(),
            metrics: member.metrics.clone(),
            redrive: None,
        })
    }

    pub async fn bury(
        &self,
        session: &Session,
        code: &str,
        reason: String,
        body: Bytes,
    ) -> Result<Receipt> {
        // A redrive removes the old letter, so a second failure must not get that one's id.
        let redrive = self.redrive.as_deref().unwrap_or_default();
        let id = digest(&[self.agent.as_bytes(), redrive.as_bytes(), &body]);
        let letter = DeadLetter {
            id: format!("{id:032x}"),
            kind: Kind::Event,
            agent: Some(self.agent.clone()),
            code: code.to_owned(),
            reason,
            idempotency_key: None,
            time: Timestamp::now(),
            body,
        };
        let receipt = letter.publish(session).await?;
        self.metrics.events_dead_lettered.inc();
        warn!(
            agent = self.agent,
            code,
            id = letter.id,
            "an event became a dead letter"
        );
        Ok(receipt)
    }
}

pub async fn not_an_event(
    term: &Term,
    why: NotAnEvent,
    body: Bytes,
    route: Arc<Route>,
    ack: Ack,
) -> Result<()> {
    let receipt = route
        .bury(&term.session, "not_an_event", why.to_string(), body)
        .await?;
    ack.confirm(receipt);
    Ok(())
}
