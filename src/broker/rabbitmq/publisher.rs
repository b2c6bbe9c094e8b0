//! Persistent, mandatory, confirmed publishes to one exchange, on a channel of their own.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::{self, BoxFuture};
use lapin::types::{AMQPValue, ShortString};
use lapin::{BasicProperties, Channel, Confirmation};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::client::AmqpClient;
use super::observer::CopyPublisher;
use super::routing_key;
use super::wire::{self, MANDATORY, SizeLimits, name};
use crate::broker::{BrokerError, Pending, Receipt, Result};
use crate::model::message::Message;

pub struct ExchangePublisher {
    client: Arc<AmqpClient>,
    /// In an `Arc`, because each publish clones it, and a `Channel` has a dozen reference counts.
    channel: Arc<Channel>,
    exchange: ShortString,
    /// The patterns of the bindings, if the exchange is `direct`.
    direct_patterns: Option<Vec<String>>,
    limits: SizeLimits,
    copies: Option<Arc<CopyPublisher>>,
    /// In the order of publishing.
    in_flight: Mutex<VecDeque<PendingPublish>>,
    started: Notify,
}

struct PendingPublish {
    confirm: PublishConfirm,
    message: Message,
    receipt: oneshot::Sender<Receipt>,
}

/// The server's answer to one publish. Unlike a future, it can be polled after it is ready.
enum PublishConfirm {
    Awaited(BoxFuture<'static, lapin::Result<Confirmation>>),
    Acked,
    Failed(ConfirmFailure),
}

#[derive(Clone, Debug)]
enum ConfirmFailure {
    Returned,
    Nacked,
    Channel(lapin::Error),
}

impl PublishConfirm {
    fn acked(&mut self, waker: &Waker) -> std::result::Result<bool, ConfirmFailure> {
        if let Self::Awaited(answer) = self
            && let Poll::Ready(answer) = answer.poll_unpin(&mut Context::from_waker(waker))
        {
            *self = match answer {
                Ok(Confirmation::Ack(None)) => Self::Acked,
                Ok(Confirmation::Ack(Some(_))) => Self::Failed(ConfirmFailure::Returned),
                Ok(_) => Self::Failed(ConfirmFailure::Nacked),
                Err(error) => Self::Failed(ConfirmFailure::Channel(error)),
            };
        }
        match self {
            Self::Awaited(_) => Ok(false),
            Self::Acked => Ok(true),
            Self::Failed(failure) => Err(failure.clone()),
        }
    }
}

/// How many of the oldest publishes are stored. The waker is told when there are more.
///
/// lapin attaches a return to whichever publish is confirmed next, so a returned message can show
/// a clean ack. But the return arrives before that ack, so by then some publish in flight shows it.
/// Acks therefore count only if all the other publishes, polled afterwards, show no failure.
fn stored_prefix<'a>(
    mut confirms: impl Iterator<Item = &'a mut PublishConfirm>,
    waker: &Waker,
) -> std::result::Result<usize, ConfirmFailure> {
    let mut stored = 0;
    for confirm in confirms.by_ref() {
        if !confirm.acked(waker)? {
            break;
        }
        stored += 1;
    }
    if stored > 0 {
        for confirm in confirms {
            confirm.acked(Waker::noop())?;
        }
    }
    Ok(stored)
}

/// A direct exchange cannot match patterns, so those that match `key` go along as further routing
/// keys. The server removes the `BCC` header.
fn with_bcc_keys(
    patterns: &[String],
    key: &ShortString,
    properties: BasicProperties,
) -> BasicProperties {
    let matching = patterns.iter().filter(|pattern| routing_key::matches(pattern, key.as_str()));
    let keys = matching.map(|pattern| AMQPValue::LongString(pattern.as_str().into()));
    let mut headers = properties.headers().clone().unwrap_or_default();
    headers.insert("BCC".into(), AMQPValue::FieldArray(Vec::from_iter(keys).into()));
    properties.with_headers(headers)
}

impl ExchangePublisher {
    pub async fn open(
        client: &Arc<AmqpClient>,
        exchange: &str,
        direct_patterns: Option<Vec<String>>,
        copies: Option<Arc<CopyPublisher>>,
    ) -> Result<Arc<Self>> {
        let channel = client.publishing.confirm_channel().await?;
        let publisher = Arc::new(Self {
            client: Arc::clone(client),
            channel: Arc::new(channel),
            exchange: name(exchange)?,
            direct_patterns,
            limits: client.size_limits(),
            copies,
            in_flight: Mutex::default(),
            started: Notify::new(),
        });
        tokio::spawn(Arc::clone(&publisher).process_confirms());
        Ok(publisher)
    }

    /// Messages reach the server in the order of these calls.
    pub fn publish(&self, message: Message) -> Pending {
        let receipt = match self.start(message) {
            Ok(receipt) => receipt,
            Err(error) => return future::err(error).boxed(),
        };
        let client = Arc::clone(&self.client);
        Box::pin(async move {
            match receipt.await {
                Ok(receipt) => Ok(receipt),
                Err(_) => Err(client.latch.failed().await),
            }
        })
    }

    fn start(&self, message: Message) -> Result<oneshot::Receiver<Receipt>> {
        let mut properties = wire::properties(&message, self.limits)?;
        let event = message.attributes.as_ref();
        let key = event.map(|event| routing_key::of(&event.event_type));
        let key = key.unwrap_or_default();
        if let Some(patterns) = &self.direct_patterns {
            properties = with_bcc_keys(patterns, &key, properties);
        }
        let (channel, exchange) = (Arc::clone(&self.channel), self.exchange.clone());
        let body = message.body.clone();
        let mut confirm = PublishConfirm::Awaited(Box::pin(async move {
            let sent = channel.basic_publish(exchange, key, MANDATORY, &body, properties);
            sent.await?.await
        }));

        let (receipt, awaited) = oneshot::channel();
        let mut in_flight = self.in_flight.lock();
        self.client.latch.check()?;
        // The first poll hands the frames to lapin. A failure is kept for `process_confirms`.
        confirm.acked(Waker::noop()).ok();
        in_flight.push_back(PendingPublish { confirm, message, receipt });
        if in_flight.len() == 1 {
            self.started.notify_one();
        }
        Ok(awaited)
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.lock().is_empty()
    }

    async fn process_confirms(self: Arc<Self>) {
        let until_failure = async {
            loop {
                self.started.notified().await;
                let emptied = poll_fn(|context| self.poll_receipts(context.waker())).await;
                if let Err(failure) = emptied {
                    return self.to_error(failure);
                }
            }
        };
        let cause = tokio::select! {
            biased;
            cause = self.client.latch.failed() => cause,
            cause = until_failure => cause,
        };
        self.client.latch.fail(cause);
        let abandoned = std::mem::take(&mut *self.in_flight.lock());
        if !abandoned.is_empty() {
            // lapin may still hold some of them, and they must not land under a successor.
            self.client.publishing.abort();
        }
    }

    /// Ready once nothing is in flight.
    fn poll_receipts(&self, waker: &Waker) -> Poll<std::result::Result<(), ConfirmFailure>> {
        let mut in_flight = self.in_flight.lock();
        let stored = stored_prefix(in_flight.iter_mut().map(|write| &mut write.confirm), waker)?;
        let copies = self.copies.as_ref();
        let copies = copies.filter(|copies| stored > 0 && copies.may_be_watched());
        for write in in_flight.drain(..stored) {
            if let Some(copies) = copies {
                copies.copy(&write.message);
            }
            write.receipt.send(Receipt::confirmed()).ok();
        }
        if in_flight.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn to_error(&self, failure: ConfirmFailure) -> BrokerError {
        let exchange = &self.exchange;
        match failure {
            ConfirmFailure::Returned => BrokerError::setup(
                format!("No queue is bound to take a message from exchange `{exchange}`"),
                "Restore the queue and binding that `relay-bridge check --requirements` prints; \
                 with `broker.create = true` the bridge does so itself. If they exist, see that \
                 the exchange is of type `topic`.",
            ),
            ConfirmFailure::Nacked => BrokerError::unavailable(format!(
                "a queue of exchange `{exchange}` is full or down, and rejected a message"
            )),
            ConfirmFailure::Channel(error) => {
                self.client.learn_size_limit(&error);
                error.into()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn awaited() -> PublishConfirm {
        PublishConfirm::Awaited(future::pending().boxed())
    }

    #[test]
    fn receipts_stop_at_the_first_unconfirmed_publish() {
        let mut in_flight = [PublishConfirm::Acked, awaited(), PublishConfirm::Acked];
        assert_eq!(stored_prefix(in_flight.iter_mut(), Waker::noop()).unwrap(), 1);
    }

    #[test]
    fn a_return_pinned_on_a_later_publish_voids_an_earlier_ack() {
        let mut in_flight =
            [PublishConfirm::Acked, awaited(), PublishConfirm::Failed(ConfirmFailure::Returned)];
        assert!(stored_prefix(in_flight.iter_mut(), Waker::noop()).is_err());
    }
}
