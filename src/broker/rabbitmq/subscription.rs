//! Consumes commands and the inbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use lapin::Channel;
use lapin::options::BasicAckOptions;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::ack_batcher::{AckBatcher, BasicAck};
use super::client::AmqpClient;
use super::consumer::{self, ChannelConsumer};
use super::declare::queue_status;
use super::exchange::ROUTE_PROBE_TYPE;
use super::queue_spec::SINGLE_ACTIVE;
use super::wire;
use crate::broker::{
    Acknowledger, BrokerError, Delivery, DeliveryTag, Offsets, Result, Subscription,
};

struct RabbitMqAcknowledger {
    client: Arc<AmqpClient>,
    pending: Arc<PendingAcks>,
    queue: String,
    /// Whether the queue is known to serve several consumers at once.
    shared: bool,
    acked: AtomicU64,
    committed: AtomicU64,
    _stop_reading: DropGuard,
}

/// Collects the acks made before the reading task next runs, to send them together.
struct PendingAcks {
    channel: Channel,
    batcher: Mutex<AckBatcher>,
    filled: Notify,
    /// Held for each transaction. It also keeps an ack from following a later one that covers it.
    sending: tokio::sync::Mutex<()>,
}

impl PendingAcks {
    fn add(&self, tag: u64) {
        self.batcher.lock().finish(tag);
        self.filled.notify_one();
    }

    /// In one transaction, so that a connection that breaks half way acknowledges none of them.
    async fn send(&self) -> Result<()> {
        let _sending = self.sending.lock().await;
        let acks = self.batcher.lock().take_acks();
        for &BasicAck { tag, multiple } in &acks {
            consumer::send_ack(&self.channel, tag, BasicAckOptions { multiple });
        }
        if !acks.is_empty() {
            self.channel.tx_commit().await?;
        }
        Ok(())
    }
}

/// The prefetch is the whole window from the start. A quorum queue puts returned messages behind
/// those returned earlier, so a consumer that took only some of them and died would reorder them.
pub async fn consume(
    client: &Arc<AmqpClient>,
    queue: &str,
    shared: bool,
    window: usize,
) -> Result<Subscription> {
    let channel = client.consuming.channel().await?;
    channel.tx_select().await?;
    let prefetch = u16::try_from(window.max(1)).unwrap_or(u16::MAX);
    let mut consumer = ChannelConsumer::start(channel.clone(), queue, prefetch).await?;

    // Reading ahead, within the prefetch, notices a cancellation although nobody polls.
    let (sender, mut received) = mpsc::unbounded_channel();
    let dropped = CancellationToken::new();
    let pending = Arc::new(PendingAcks {
        channel,
        batcher: Mutex::default(),
        filled: Notify::new(),
        sending: tokio::sync::Mutex::default(),
    });
    let acks = Arc::new(RabbitMqAcknowledger {
        client: Arc::clone(client),
        pending: Arc::clone(&pending),
        queue: queue.to_owned(),
        shared,
        acked: AtomicU64::new(0),
        committed: AtomicU64::new(0),
        _stop_reading: dropped.clone().drop_guard(),
    });
    client.latch.spawn(async move {
        let read = async {
            loop {
                let delivery = consumer.next().await?;
                pending.batcher.lock().deliver(delivery.delivery_tag);
                // A route probe, from a process that saw no consumer a moment ago.
                let kind = delivery.properties.kind().as_ref();
                if kind.is_some_and(|kind| kind.as_str() == ROUTE_PROBE_TYPE) {
                    pending.add(delivery.delivery_tag);
                    continue;
                }
                let delivery = Delivery {
                    tag: DeliveryTag(delivery.delivery_tag),
                    redelivered: delivery.redelivered,
                    stored: wire::decode(delivery),
                };
                sender.send(Box::new(delivery)).ok();
            }
        };
        let acknowledge = async {
            while dropped.run_until_cancelled(pending.filled.notified()).await.is_some() {
                pending.send().await?;
            }
            pending.send().await
        };
        tokio::select! {
            ended = read => ended,
            ended = acknowledge => ended,
        }
    });

    let held = Arc::clone(&acks);
    let deliveries = client.latch.guard_stream(async_stream::stream! {
        while let Some(delivery) = received.recv().await {
            yield Ok(*delivery);
        }
        yield Err(held.client.latch.failed().await);
    });
    Ok(Subscription { deliveries, acks })
}

#[async_trait]
impl Acknowledger for RabbitMqAcknowledger {
    fn ack(&self, tag: DeliveryTag) {
        self.pending.add(tag.0);
        self.acked.fetch_add(1, Ordering::AcqRel);
    }

    async fn commit(&self) -> Result<Offsets> {
        self.client.latch.check()?;
        let acked = self.acked.load(Ordering::Acquire);
        if acked != self.committed.load(Ordering::Acquire) {
            self.client.run(self.flush()).await?;
            self.committed.store(acked, Ordering::Release);
        }
        Ok(Offsets::default())
    }
}

impl RabbitMqAcknowledger {
    async fn flush(&self) -> Result<()> {
        self.pending.send().await?;
        let channel = &self.pending.channel;
        if self.shared {
            // A second consumer would be given messages, so a round trip has to do.
            queue_status(channel, &self.queue).await?;
        } else if consumer::flush_acks(channel, &self.queue).await? {
            return Err(self.client.latch.fail(BrokerError::setup(
                format!("Queue `{}` lacks `{SINGLE_ACTIVE}`", self.queue),
                "Drain it and declare it again as `relay-bridge check --requirements` prints.",
            )));
        }
        Ok(())
    }
}
