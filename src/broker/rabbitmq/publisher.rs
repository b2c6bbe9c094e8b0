//! Persistent, mandatory, confirmed publishes to one exchange, on a channel of their own.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::{self, BoxFuture};
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::types::{AMQPValue, ShortString};
use lapin::{BasicProperties, Channel, Confirmation};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::session::Session;
use super::topic;
use super::topology::name;
use super::watch::Copier;
use super::wire::{self, Limits};
use crate::broker::{BrokerError, Message, Pending, Receipt, Result};

pub const MANDATORY: BasicPublishOptions = BasicPublishOptions {
    mandatory: true,
    immediate: false,
};

pub struct Publisher {
    session: Arc<Session>,
    /// Cloned for every publish, and a `Channel` is a dozen reference counts.
    channel: Arc<Channel>,
    exchange: ShortString,
    /// The patterns of the bindings, if the exchange is `direct`.
    literal_patterns: Option<Vec<String>>,
    limits: Limits,
    copier: Option<Arc<Copier>>,
    /// In the order of publishing.
    open: Mutex<VecDeque<Write>>,
    started: Notify,
}

struct Write {
    confirm: Confirm,
    message: Message,
    receipt: oneshot::Sender<Receipt>,
}

/// The server's answer to one publish, which can be asked for repeatedly.
enum Confirm {
    Awaited(BoxFuture<'static, lapin::Result<Confirmation>>),
    Acked,
    Failed(Failure),
}

#[derive(Clone, Debug)]
enum Failure {
    Returned,
    Nacked,
    Channel(lapin::Error),
}

impl Confirm {
    fn acked(&mut self, waker: &Waker) -> std::result::Result<bool, Failure> {
        if let Self::Awaited(answer) = self
            && let Poll::Ready(answer) = answer.poll_unpin(&mut Context::from_waker(waker))
        {
            *self = match answer {
                Ok(Confirmation::Ack(None)) => Self::Acked,
                Ok(Confirmation::Ack(Some(_))) => Self::Failed(Failure::Returned),
                Ok(_) => Self::Failed(Failure::Nacked),
                Err(error) => Self::Failed(Failure::Channel(error)),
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
/// lapin pins a return on whichever publish is confirmed next, so a returned message can show a
/// clean ack. But the return precedes that ack, so by then some open publish shows it: acks count
/// only if a look at all the others, made afterwards, finds no failure.
fn stored_prefix<'a>(
    mut confirms: impl Iterator<Item = &'a mut Confirm>,
    waker: &Waker,
) -> std::result::Result<usize, Failure> {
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
fn also_routed_by(
    patterns: &[String],
    key: &ShortString,
    properties: BasicProperties,
) -> BasicProperties {
    let matching = (patterns.iter()).filter(|pattern| topic::matches(pattern, key.as_str()));
    let keys = matching.map(|pattern| AMQPValue::LongString(pattern.as_str().into()));
    let mut headers = properties.headers().clone().unwrap_or_default();
    headers.insert(
        "BCC".into(),
        AMQPValue::FieldArray(Vec::from_iter(keys).into()),
    );
    properties.with_headers(headers)
}

impl Publisher {
    pub async fn open(
        session: &Arc<Session>,
        exchange: &str,
        copier: Option<Arc<Copier>>,
    ) -> Result<Arc<Self>> {
        let channel = session.publishing.connection.create_channel().await?;
        channel
            .confirm_select(ConfirmSelectOptions::default())
            .await?;
        let publisher = Arc::new(Self {
            session: Arc::clone(session),
            channel: Arc::new(channel),
            exchange: name(exchange)?,
            literal_patterns: session.direct_exchanges.lock().get(exchange).cloned(),
            limits: session.limits(),
            copier,
            open: Mutex::default(),
            started: Notify::new(),
        });
        tokio::spawn(Arc::clone(&publisher).settle());
        Ok(publisher)
    }

    /// Messages reach the server in the order of these calls.
    pub fn publish(&self, message: Message) -> Pending {
        let receipt = match self.start(message) {
            Ok(receipt) => receipt,
            Err(error) => return future::err(error).boxed(),
        };
        let session = Arc::clone(&self.session);
        Box::pin(async move {
            match receipt.await {
                Ok(receipt) => Ok(receipt),
                Err(_) => Err(session.ending.ended().await),
            }
        })
    }

    fn start(&self, message: Message) -> Result<oneshot::Receiver<Receipt>> {
        let mut properties = wire::properties(&message, self.limits)?;
        let event = message.attributes.as_ref();
        let key = event.map(|event| topic::routing_key(&event.event_type));
        let key = key.unwrap_or_default();
        if let Some(patterns) = &self.literal_patterns {
            properties = also_routed_by(patterns, &key, properties);
        }
        let (channel, exchange) = (Arc::clone(&self.channel), self.exchange.clone());
        let body = message.body.clone();
        let mut confirm = Confirm::Awaited(Box::pin(async move {
            let sent = channel.basic_publish(exchange, key, MANDATORY, &body, properties);
            sent.await?.await
        }));

        let (receipt, awaited) = oneshot::channel();
        let mut open = self.open.lock();
        self.session.ending.check()?;
        // The first poll hands the frames to lapin. A failure is kept for `settle`.
        confirm.acked(Waker::noop()).ok();
        open.push_back(Write {
            confirm,
            message,
            receipt,
        });
        if open.len() == 1 {
            self.started.notify_one();
        }
        Ok(awaited)
    }

    pub fn is_idle(&self) -> bool {
        self.open.lock().is_empty()
    }

    async fn settle(self: Arc<Self>) {
        let until_failure = async {
            loop {
                self.started.notified().await;
                let emptied = poll_fn(|context| self.hand_out_receipts(context.waker())).await;
                if let Err(failure) = emptied {
                    return self.explain(failure);
                }
            }
        };
        let cause = tokio::select! {
            biased;
            cause = self.session.ending.ended() => cause,
            cause = until_failure => cause,
        };
        self.session.ending.end(cause);
        let abandoned = std::mem::take(&mut *self.open.lock());
        if !abandoned.is_empty() {
            // lapin may still hold some of them, and they must not land under a successor.
            self.session.publishing.sever();
        }
    }

    /// Ready once nothing is open.
    fn hand_out_receipts(&self, waker: &Waker) -> Poll<std::result::Result<(), Failure>> {
        let mut open = self.open.lock();
        let stored = stored_prefix(open.iter_mut().map(|write| &mut write.confirm), waker)?;
        let copier = self.copier.as_ref();
        let copier = copier.filter(|copier| stored > 0 && copier.may_be_watched());
        for write in open.drain(..stored) {
            if let Some(copier) = copier {
                copier.copy(&write.message);
            }
            write.receipt.send(Receipt::confirmed()).ok();
        }
        if open.is_empty() {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    fn explain(&self, failure: Failure) -> BrokerError {
        let exchange = &self.exchange;
        match failure {
            Failure::Returned => BrokerError::setup(
                format!("No queue is bound to take a message from exchange `{exchange}`"),
                "Restore the queue and binding that `relay-bridge check --requirements` prints; \
                 with `broker.create = true` the bridge does so itself. If they exist, see that \
                 the exchange is of type `topic`.",
            ),
            Failure::Nacked => BrokerError::unavailable(format!(
                "a queue of exchange `{exchange}` is full or down, and rejected a message"
            )),
            Failure::Channel(error) => {
                self.session.learn_from(&error);
                error.into()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn awaited() -> Confirm {
        Confirm::Awaited(future::pending().boxed())
    }

    #[test]
    fn receipts_stop_at_the_first_unconfirmed_publish() {
        let mut open = [Confirm::Acked, awaited(), Confirm::Acked];
        assert_eq!(stored_prefix(open.iter_mut(), Waker::noop()).unwrap(), 1);
    }

    #[test]
    fn a_return_pinned_on_a_later_publish_voids_an_earlier_ack() {
        let mut open = [
            Confirm::Acked,
            awaited(),
            Confirm::Failed(Failure::Returned),
        ];
        assert!(stored_prefix(open.iter_mut(), Waker::noop()).is_err());
    }
}
