//! Publishing many messages at once, in order within each [`Message::order_key`].

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use crate::broker::{Destination, Message, Receipt, Result, Session};
use crate::lanes::Lanes;

const WINDOW: usize = 2048;
const WINDOW_BYTES: usize = 16 * 1024 * 1024;

type Lane = (Destination, String);

/// `T` tells the caller which message a receipt is for.
pub struct Outbox<T> {
    session: Session,
    lanes: Lanes<Lane, (Message, Open<T>)>,
    flying: FuturesUnordered<BoxFuture<'static, (Open<T>, Result<Receipt>)>>,
    open: usize,
    open_bytes: usize,
}

struct Open<T> {
    label: T,
    destination: Destination,
    lane: Option<Lane>,
    bytes: usize,
}

impl<T: Send + 'static> Outbox<T> {
    pub fn new(session: &Session) -> Self {
        Self {
            session: session.clone(),
            lanes: Lanes::default(),
            flying: FuturesUnordered::new(),
            open: 0,
            open_bytes: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.open < WINDOW && self.open_bytes < WINDOW_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.open == 0
    }

    pub fn push(&mut self, destination: Destination, message: Message, label: T) {
        let needs_lane = !self.session.broker().pipelines_in_order();
        let key = message.order_key.clone().filter(|_| needs_lane);
        let open = Open {
            label,
            destination,
            lane: key.map(|key| (destination, key)),
            bytes: message.body.len(),
        };
        self.open += 1;
        self.open_bytes += open.bytes;
        let ready = match open.lane.clone() {
            Some(lane) => self.lanes.enter(lane, (message, open)),
            None => Some((message, open)),
        };
        self.start(ready);
    }

    /// The next publish to end, or `None` while none is open. Cancel-safe.
    pub async fn next(&mut self) -> Option<(T, Result<Receipt>)> {
        let (done, receipt) = self.flying.next().await?;
        self.open -= 1;
        self.open_bytes -= done.bytes;
        let ready = done.lane.and_then(|lane| self.lanes.leave(&lane));
        self.start(ready);
        Some((done.label, receipt))
    }

    fn start(&mut self, ready: Option<(Message, Open<T>)>) {
        if let Some((message, open)) = ready {
            let receipt = self.session.publish(open.destination, message);
            (self.flying).push(receipt.map(|receipt| (open, receipt)).boxed());
        }
    }
}
