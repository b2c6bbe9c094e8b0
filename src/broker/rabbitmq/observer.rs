//! Gives `tail` and `send` copies of events and results.
//!
//! A watcher's queue on the real exchange would make every publish routable, and so hide a missing
//! queue or binding. Watchers therefore bind to a separate exchange. A publisher copies what it has
//! stored to that exchange, unless a probe has just shown that nobody is bound there.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use lapin::options::BasicPublishOptions;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Confirmation};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

use super::client::AmqpClient;
use super::consumer::{ChannelConsumer, ack};
use super::declare::{bind, temporary_queue};
use super::topology::Topology;
use super::wire::{self, MANDATORY, SizeLimits, name};
use crate::broker::{Messages, Result};
use crate::model::destination::{Destination, DestinationKind};
use crate::model::message::Message;

/// How long copying pauses after a probe was returned, and so how long a new watcher waits.
const PROBE_VALIDITY: Duration = Duration::from_millis(200);
const PREFETCH: u16 = 256;
/// A watcher that falls this far behind loses the oldest copies.
const BACKLOG_BYTES: i64 = 256 * 1024 * 1024;

fn routing_key(topology: &Topology, destination: &Destination) -> String {
    match destination.kind() {
        DestinationKind::Events => topology.qualify("events", destination),
        _ => topology.qualify("results", destination),
    }
}

pub struct CopyPublisher {
    channel: Channel,
    exchange: ShortString,
    key: ShortString,
    limits: SizeLimits,
    unwatched_until: Mutex<Instant>,
    probe_wanted: Notify,
}

impl CopyPublisher {
    pub async fn open(
        client: &AmqpClient,
        topology: &Topology,
        destination: &Destination,
    ) -> Result<Arc<Self>> {
        let probes = client.publishing.confirm_channel().await?;
        let publisher = Arc::new(Self {
            channel: client.publishing.channel().await?,
            exchange: name(&topology.copies_exchange)?,
            key: routing_key(topology, destination).into(),
            limits: client.size_limits(),
            unwatched_until: Mutex::new(Instant::now()),
            probe_wanted: Notify::new(),
        });
        client.latch.spawn(Arc::clone(&publisher).probe(probes));
        Ok(publisher)
    }

    pub fn may_be_watched(&self) -> bool {
        self.probe_wanted.notify_one();
        Instant::now() >= *self.unwatched_until.lock()
    }

    pub fn copy(&self, message: &Message) {
        if let Ok(properties) = wire::properties(message, self.limits) {
            let (exchange, key) = (self.exchange.clone(), self.key.clone());
            let options = BasicPublishOptions::default();
            // The first poll hands the frames to lapin.
            self.channel
                .basic_publish(exchange, key, options, &message.body, properties)
                .now_or_never();
        }
    }

    /// Probes for watchers for as long as messages flow.
    async fn probe(self: Arc<Self>, channel: Channel) -> Result<()> {
        loop {
            self.probe_wanted.notified().await;
            let began = Instant::now();
            let (exchange, key) = (self.exchange.clone(), self.key.clone());
            let sent =
                channel.basic_publish(exchange, key, MANDATORY, b"", BasicProperties::default());
            if let Confirmation::Ack(Some(_returned)) = sent.await?.await? {
                *self.unwatched_until.lock() = began + PROBE_VALIDITY;
            }
            sleep_until(began + PROBE_VALIDITY / 2).await;
        }
    }
}

pub async fn watch(
    client: &Arc<AmqpClient>,
    topology: &Topology,
    destination: &Destination,
) -> Result<Messages> {
    let queue = format!("{}{}", topology.temporary_prefix, Uuid::new_v4().simple());
    let channel = client.consuming.channel().await?;
    let (mut arguments, backlog) = (FieldTable::default(), AMQPValue::LongLongInt(BACKLOG_BYTES));
    arguments.insert("x-max-length-bytes".into(), backlog);
    temporary_queue(&channel, name(&queue)?, arguments).await?;
    let key = routing_key(topology, destination);
    bind(&channel, &queue, &topology.copies_exchange, &[key]).await?;
    let mut consumer = ChannelConsumer::start(channel, &queue, PREFETCH).await?;
    sleep(PROBE_VALIDITY).await;

    let client = Arc::clone(client);
    let copies = async_stream::try_stream! {
        loop {
            let delivery = client.run(consumer.next()).await?;
            ack(&consumer.channel, delivery.delivery_tag);
            let is_probe = delivery.properties.content_type().is_none();
            if !is_probe {
                yield wire::decode(delivery);
            }
        }
    };
    Ok(copies.boxed())
}
