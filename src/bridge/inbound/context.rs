//! What the sources, the writer and the history checks of one term share.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::mpsc;

use super::checkpointer::Checkpointer;
use super::history_limits::HistoryLimits;
use super::receiving_agent::ReceivingAgent;
use super::writer::Offer;
use crate::bridge::term::Term;
use crate::broker::Session;
use crate::relay::source::{Ack, Acked, Capacity};

#[derive(Clone)]
pub struct InboundContext {
    pub(super) term: Arc<Term>,
    pub(super) checkpointer: Arc<Checkpointer>,
    pub(super) capacity: Arc<Capacity>,
    pub(super) history_limits: Arc<HistoryLimits>,
    pub(super) offers: mpsc::UnboundedSender<Offer>,
}

impl InboundContext {
    /// Hands one event to the writer.
    pub fn offer(&self, recipient: Arc<ReceivingAgent>, body: Bytes) -> Acked {
        let (ack, acked) = Ack::new();
        self.submit(Offer::new(body, recipient, ack));
        acked
    }

    pub fn session(&self) -> &Session {
        &self.term.session
    }

    pub(super) fn submit(&self, offer: Offer) {
        // Without a writer the offer is dropped, and with it the acknowledgement.
        self.offers.send(offer).ok();
    }
}
