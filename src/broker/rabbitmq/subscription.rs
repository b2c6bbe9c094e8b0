//! Consumes commands and the inbox.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use lapin::Channel;
use lapin::options::BasicAckOptions;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::ack_batcher::{AckBatcher, BasicAck};
use super::client::AmqpClient;
use super::consumer::{self, ChannelConsumer};
use super::declare::queue_status;
use super::exchange_check::ROUTE_PROBE_TYPE;
use super::marker::MarkerQueue;
use super::queue_spec::SINGLE_ACTIVE;
use super::wire;
use crate::broker::{
    Acknowledger, BrokerError, Delivery, DeliveryTag, Offsets, Result, Subscription,
};

/// A queue that takes longer to apply acks may have lost its leader, and the acks with it.
const WITHDRAW_MARKER_AFTER: Duration = Duration::from_secs(1);

struct RabbitMqAcknowledger {
    client: Arc<AmqpClient>,
    pending: Arc<PendingAcks>,
    queue: String,
    /// Whether the queue is known to serve several consumers at once.
    shared: bool,
    markers: Option<MarkerQueue>,
    acked: AtomicU64,
    /// How many of `acked` the queue has applied. Locked while that is being found out, because
    /// the server allows nothing else on a channel that is committing a publish.
    committed: tokio::sync::Mutex<u64>,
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
        if self.add_to_transaction() {
            self.channel.tx_commit().await?;
        }
        Ok(())
    }

    /// Returns whether there were any. The caller holds `sending`.
    fn add_to_transaction(&self) -> bool {
        let acks = self.batcher.lock().take_acks();
        for &BasicAck { tag, multiple } in &acks {
            consumer::send_ack(&self.channel, tag, BasicAckOptions { multiple });
        }
        !acks.is_empty()
    }
}

/// The prefetch is the whole window from the start. A quorum queue puts returned messages behind
/// those returned earlier, so a consumer that took only some of them and died would reorder them.
pub async fn consume(
    client: &Arc<AmqpClient>,
    queue: &str,
    shared: bool,
    markers: Option<MarkerQueue>,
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
        markers,
        acked: AtomicU64::new(0),
        committed: tokio::sync::Mutex::default(),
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
        let mut committed = self.committed.lock().await;
        let acked = self.acked.load(Ordering::Acquire);
        if acked != *committed {
            self.client.run(self.pending.send()).await?;
            self.client.run(self.flush()).await?;
            *committed = acked;
        }
        Ok(Offsets::default())
    }

    async fn ack_with_marker(&self, tags: &[DeliveryTag], marker: u64) -> Result<()> {
        let acknowledge = async {
            match &self.markers {
                Some(markers) if markers.is_writable().await => {
                    self.send_with_marker(tags, markers, marker).await
                }
                _ => {
                    tags.iter().for_each(|&tag| self.ack(tag));
                    Ok(())
                }
            }
        };
        self.client.run(acknowledge).await
    }

    async fn last_marker(&self) -> Result<Option<u64>> {
        let Some(markers) = &self.markers else { return Ok(None) };
        self.client.run(async { Ok(markers.read().await) }).await
    }
}

impl RabbitMqAcknowledger {
    async fn send_with_marker(
        &self,
        tags: &[DeliveryTag],
        markers: &MarkerQueue,
        marker: u64,
    ) -> Result<()> {
        let mut committed = self.committed.lock().await;
        let (pending, channel) = (&self.pending, &self.pending.channel);
        let _sending = pending.sending.lock().await;
        if self.acked.load(Ordering::Acquire) != *committed {
            // A channel that is busy with earlier acks would hold these back, but not the marker.
            self.flush().await?;
        }
        tags.iter().for_each(|&tag| self.ack(tag));
        let acked = self.acked.load(Ordering::Acquire);
        pending.add_to_transaction();
        markers.publish(channel, marker).await?;
        channel.tx_commit().await?;

        let mut flush = pin!(self.flush());
        let in_time = timeout(WITHDRAW_MARKER_AFTER, &mut flush).await;
        if !matches!(in_time, Ok(Ok(()))) {
            markers.withdraw().await;
            match in_time {
                Ok(failure) => failure?,
                Err(_) => flush.await?,
            }
            markers.publish(channel, marker).await?;
            channel.tx_commit().await?;
        }
        *committed = acked;
        Ok(())
    }

    /// Waits until the queue has applied the acks that were sent.
    async fn flush(&self) -> Result<()> {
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
