//! How a source of events (a socket, a poll or a webhook) hands them to the bridge.
//!
//! A source may acknowledge an event once its [`Acked`] resolves. Only the event's [`Ack`] resolves
//! it, given a [`Settlement`]. Dropping an `Ack` acknowledges nothing.

mod capacity;

use std::pin::Pin;
use std::task::{Context, Poll};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::{oneshot, watch};

pub use self::capacity::{Capacity, Reservation};
use crate::broker::{BrokerError, Settlement};
use crate::relay::error::RelayError;

/// Receives one agent's events from a socket or a poll.
#[async_trait]
pub trait Sink: Send + Sync {
    /// Takes one event. The events of a conversation are stored in the order of the calls. The
    /// source limits how many are in flight, within the [`Capacity`] that all sources share.
    fn offer(&self, body: Bytes) -> Acked;

    fn capacity(&self) -> &Capacity;

    /// Checked before each poll, so that a leader that wakes from a freeze does not evict its
    /// successor's poll.
    fn still_leads(&self) -> Result<(), Halted>;

    /// The source has connected. Relay may replay up to `window` of the events offered from now on.
    fn connected(&self, window: usize, resume: Resume);

    /// The socket is about to acknowledge everything up to this sequence.
    fn acknowledging(&self, through: u64);

    /// Every event offered is stored, and Relay has no other waiting.
    fn caught_up(&self);

    /// True while a history check waits for [`Self::caught_up`]. It is set again each second.
    fn awaits_catch_up(&self) -> watch::Receiver<bool>;

    /// Where the last poll left off.
    fn position(&self) -> Result<Option<String>, Halted>;

    async fn save_position(&self, position: &str) -> Result<(), Halted>;

    /// Relay is about to replay events from further back than the window.
    async fn expect_old_events(&self) -> Result<(), Halted>;

    /// Stores the gap event, and makes sure that the missed messages will follow. Only `Ok` allows
    /// the source to go on.
    async fn report(&self, gap: Gap) -> Result<(), Halted>;
}

/// What a new connection shows about other consumers of the agent's events.
#[derive(Clone, Copy, Debug)]
pub enum Resume {
    /// Relay's checkpoint, which any socket with the same token can move.
    AckedThrough(u64),
    /// Any poll with the token can acknowledge, and Relay does not say whether one has.
    Unknown,
    /// Reading takes nothing from other consumers.
    OwnPosition,
}

/// Relay has dropped events.
#[derive(Clone, Debug)]
pub enum Gap {
    /// The socket asks for a FULL sync through this sequence.
    FullSync { through: u64 },
    /// The poll's cursor is older than Relay's retention.
    CursorExpired { cursor: String },
    /// These sequences are missing. The gap is `certain` if the bridge has seen events on both
    /// sides of it.
    Missing { after: u64, through: u64, certain: bool },
}

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error(transparent)]
    Relay(#[from] RelayError),
    #[error(transparent)]
    Halted(#[from] Halted),
}

/// The broker session has ended. It reports its own cause, and Relay will deliver again.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the broker has not confirmed the event")]
pub struct Halted;

impl From<BrokerError> for Halted {
    fn from(_: BrokerError) -> Self {
        Self
    }
}

/// The writer's handle on one offered event.
pub struct Ack(oneshot::Sender<Settlement>);

impl Ack {
    pub fn new() -> (Self, Acked) {
        let (sender, receiver) = oneshot::channel();
        (Self(sender), Acked(receiver))
    }

    /// Lets the source acknowledge the event.
    pub fn settle(self, settlement: Settlement) {
        self.0.send(settlement).ok();
    }
}

/// Resolves to `Ok` once the event may be acknowledged. Dropping it does not stop the write.
pub struct Acked(oneshot::Receiver<Settlement>);

impl Future for Acked {
    type Output = Result<Settlement, Halted>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context).map_err(|_| Halted)
    }
}

/// Offers the events in order, and waits until each may be acknowledged.
pub async fn offer_all(sink: &dyn Sink, bodies: Vec<Bytes>) -> Result<(), Halted> {
    let open: Vec<Acked> = bodies.into_iter().map(|body| sink.offer(body)).collect();
    for acked in open {
        acked.await?;
    }
    Ok(())
}
