//! Consuming commands and the inbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use lapin::Channel;
use lapin::options::BasicAckOptions;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::exchange::PROBE;
use super::provision::look_at;
use super::reader::{self, Reader};
use super::session::Session;
use super::tags::{Ack, Tags};
use super::topology::SINGLE_ACTIVE;
use super::wire;
use crate::broker::{
    Acknowledger, BrokerError, Delivery, DeliveryTag, Mark, Receipt, Result, Subscription,
};

struct Acks {
    session: Arc<Session>,
    outbox: Arc<AckOutbox>,
    queue: String,
    /// Whether the queue is known to serve several consumers at once.
    shared: bool,
    acked: AtomicU64,
    committed: AtomicU64,
    _stop_reading: DropGuard,
}

/// Gathers the acks of one turn of the scheduler.
struct AckOutbox {
    channel: Channel,
    tags: Mutex<Tags>,
    filled: Notify,
}

impl AckOutbox {
    fn send(&self) {
        // Under the lock, or an ack could arrive after a later one that covers it.
        let mut tags = self.tags.lock();
        for Ack { tag, multiple } in tags.take_acks() {
            reader::send_ack(&self.channel, tag, BasicAckOptions { multiple });
        }
    }
}

/// The prefetch is the whole window from the start. A quorum queue puts returned messages behind
/// those returned earlier, so a consumer that took only some of them and died would reorder them.
pub async fn subscribe(
    session: &Arc<Session>,
    queue: &str,
    shared: bool,
    window: usize,
) -> Result<Subscription> {
    let channel = session.consuming.connection.create_channel().await?;
    let prefetch = u16::try_from(window.max(1)).unwrap_or(u16::MAX);
    let mut reader = Reader::start(channel.clone(), queue, prefetch).await?;

    // Reading ahead, within the prefetch, notices a cancellation although nobody polls.
    let (sender, mut received) = mpsc::unbounded_channel();
    let unwanted = CancellationToken::new();
    let outbox = Arc::new(AckOutbox {
        channel,
        tags: Mutex::default(),
        filled: Notify::new(),
    });
    let acks = Arc::new(Acks {
        session: Arc::clone(session),
        outbox: Arc::clone(&outbox),
        queue: queue.to_owned(),
        shared,
        acked: AtomicU64::new(0),
        committed: AtomicU64::new(0),
        _stop_reading: unwanted.clone().drop_guard(),
    });
    session.spawn(async move {
        let read = async {
            loop {
                let delivery = reader.next().await?;
                outbox.tags.lock().deliver(delivery.delivery_tag);
                // From a replica that saw no consumer a moment ago.
                if (delivery.properties.kind().as_ref()).is_some_and(|kind| kind.as_str() == PROBE)
                {
                    outbox.tags.lock().finish(delivery.delivery_tag);
                    outbox.filled.notify_one();
                    continue;
                }
                let delivery = Delivery {
                    tag: DeliveryTag(delivery.delivery_tag),
                    redelivered: delivery.redelivered,
                    stored: wire::stored(delivery),
                };
                sender.send(Box::new(delivery)).ok();
            }
        };
        let acknowledge = async {
            while (unwanted.run_until_cancelled(outbox.filled.notified()).await).is_some() {
                outbox.send();
            }
            outbox.send();
            Ok(())
        };
        tokio::select! {
            ended = read => ended,
            ended = acknowledge => ended,
        }
    });

    let held = Arc::clone(&acks);
    let deliveries = session.ending.guard_stream(async_stream::stream! {
        while let Some(delivery) = received.recv().await {
            yield Ok(*delivery);
        }
        yield Err(held.session.ending.ended().await);
    });
    Ok(Subscription { deliveries, acks })
}

#[async_trait]
impl Acknowledger for Acks {
    fn ack(&self, tag: DeliveryTag, _receipt: Receipt) {
        self.outbox.tags.lock().finish(tag.0);
        self.outbox.filled.notify_one();
        self.acked.fetch_add(1, Ordering::AcqRel);
    }

    async fn commit(&self) -> Result<Mark> {
        self.session.ending.check()?;
        let acked = self.acked.load(Ordering::Acquire);
        if acked != self.committed.load(Ordering::Acquire) {
            self.session.run(self.flush()).await?;
            self.committed.store(acked, Ordering::Release);
        }
        Ok(Mark::default())
    }
}

impl Acks {
    async fn flush(&self) -> Result<()> {
        self.outbox.send();
        let channel = &self.outbox.channel;
        if self.shared {
            // A second consumer would be given messages, so a round trip has to do.
            look_at(channel, &self.queue).await?;
        } else if reader::flush_acks(channel, &self.queue).await? {
            return Err(self.session.ending.end(BrokerError::setup(
                format!("Queue `{}` lacks `{SINGLE_ACTIVE}`", self.queue),
                "Drain it and declare it again as `relay-bridge check --requirements` prints.",
            )));
        }
        Ok(())
    }
}
