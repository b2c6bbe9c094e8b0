//! Copies of events and results for `tail` and `send`.
//!
//! A watcher's queue on the real exchange would make every publish routable, and so hide a missing
//! queue or binding. Watchers therefore bind to an exchange of their own, to which a publisher
//! copies what it has stored, unless it has just proved that nobody is bound there.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Confirmation};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

use super::provision::bind;
use super::publisher::MANDATORY;
use super::reader::{Reader, ack};
use super::session::Session;
use super::topology::{Queue, Topology, name};
use super::wire::{self, Limits};
use crate::broker::{Destination, Message, Messages, Result};

/// How long a returned probe counts as proof, and so how long a new watcher waits.
const PROOF_LASTS: Duration = Duration::from_millis(200);
const PREFETCH: u16 = 256;
/// A watcher that falls this far behind loses the oldest copies.
const BACKLOG_BYTES: i64 = 256 * 1024 * 1024;

fn routing_key(destination: Destination) -> &'static str {
    match destination {
        Destination::Events => "events",
        _ => "results",
    }
}

pub struct Copier {
    channel: Channel,
    exchange: ShortString,
    key: ShortString,
    limits: Limits,
    unwatched_until: Mutex<Instant>,
    asked: Notify,
}

impl Copier {
    pub async fn open(
        session: &Arc<Session>,
        topology: &Topology,
        destination: Destination,
    ) -> Result<Arc<Self>> {
        let connection = &session.publishing.connection;
        let probes = connection.create_channel().await?;
        probes
            .confirm_select(ConfirmSelectOptions::default())
            .await?;
        let copier = Arc::new(Self {
            channel: connection.create_channel().await?,
            exchange: name(&topology.copies)?,
            key: routing_key(destination).into(),
            limits: session.limits(),
            unwatched_until: Mutex::new(Instant::now()),
            asked: Notify::new(),
        });
        session.spawn(Arc::clone(&copier).probe(probes));
        Ok(copier)
    }

    pub fn may_be_watched(&self) -> bool {
        self.asked.notify_one();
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

    /// Keeps the proof fresh for as long as messages flow.
    async fn probe(self: Arc<Self>, channel: Channel) -> Result<()> {
        loop {
            self.asked.notified().await;
            let began = Instant::now();
            let (exchange, key) = (self.exchange.clone(), self.key.clone());
            let sent =
                channel.basic_publish(exchange, key, MANDATORY, b"", BasicProperties::default());
            if let Confirmation::Ack(Some(_returned)) = sent.await?.await? {
                *self.unwatched_until.lock() = began + PROOF_LASTS;
            }
            sleep_until(began + PROOF_LASTS / 2).await;
        }
    }
}

pub async fn watch(
    session: &Arc<Session>,
    topology: &Topology,
    destination: Destination,
) -> Result<Messages> {
    let queue = Queue {
        name: format!("{}{}", topology.temporary, Uuid::new_v4().simple()),
        exchange: topology.copies.clone(),
        bindings: vec![routing_key(destination).to_owned()],
        destination: Some(destination),
    };
    let channel = session.consuming.connection.create_channel().await?;
    let mut arguments = FieldTable::default();
    arguments.insert(
        "x-max-length-bytes".into(),
        AMQPValue::LongLongInt(BACKLOG_BYTES),
    );
    declare_temporary(&channel, name(&queue.name)?, arguments).await?;
    bind(&channel, &queue).await?;
    let mut reader = Reader::start(channel, &queue.name, PREFETCH).await?;
    sleep(PROOF_LASTS).await;

    let session = Arc::clone(session);
    let copies = async_stream::try_stream! {
        loop {
            let delivery = session.run(reader.next()).await?;
            ack(&reader.channel, delivery.delivery_tag);
            let is_probe = delivery.properties.content_type().is_none();
            if !is_probe {
                yield wire::stored(delivery);
            }
        }
    };
    Ok(copies.boxed())
}

/// A queue that goes with its connection or its last consumer.
pub async fn declare_temporary(
    channel: &Channel,
    queue: ShortString,
    mut arguments: FieldTable,
) -> lapin::Result<lapin::Queue> {
    let options = QueueDeclareOptions {
        exclusive: true,
        auto_delete: true,
        ..QueueDeclareOptions::default()
    };
    // The virtual host's default type may be one that cannot be exclusive.
    arguments.insert(
        "x-queue-type".into(),
        AMQPValue::LongString("classic".into()),
    );
    channel.queue_declare(queue, options, arguments).await
}
