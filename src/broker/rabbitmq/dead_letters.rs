//! Browses dead letters by holding them all unacknowledged, and then giving them back.
//!
//! It takes all because a quorum queue puts returned messages behind those returned earlier, so
//! taking only the first few would rotate the queue.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use lapin::types::FieldTable;
use lapin::{Channel, Consumer};
use tokio::time::{sleep, timeout};

use super::amqp_connection::AmqpConnection;
use super::client::AmqpClient;
use super::declare::{queue_status, temporary_queue};
use super::error::{RESOURCE_LOCKED, has_code};
use super::topology::Topology;
use super::{consumer, wire};
use crate::broker::{BrokerError, Browser, DeliveryTag, Result, Stored};
use crate::model::destination::Destination;

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct RabbitMqBrowser {
    /// Dropped first: closing the connection gives everything back at once, and frees the lock.
    _connection: Arc<AmqpConnection>,
    client: Arc<AmqpClient>,
    channel: Channel,
    queue: String,
    /// One consumer holds 65,535 messages at most. With each, how many it has yet to deliver.
    consumers: Vec<(Consumer, u16)>,
}

impl RabbitMqBrowser {
    pub async fn open(
        client: &Arc<AmqpClient>,
        topology: &Topology,
        destination: &Destination,
    ) -> Result<Self> {
        let queue = destination.name();
        let connection = client.connect_auxiliary("dead letters").await?;
        let lock = topology.temporary_prefix.clone() + &topology.qualify("browsing", destination);
        let locked = timeout(LOCK_TIMEOUT, take_lock(&connection, &lock)).await;
        locked.map_err(|_| in_use(queue))??;
        let (channel, probe, mut left) = count_when_alone(&connection, queue).await?;
        let mut consumers = Vec::from_iter(probe.map(|probe| (probe, 1)));
        while left > 0 {
            let prefetch = u16::try_from(left).unwrap_or(u16::MAX);
            let consumer = consumer::consume(&channel, queue, prefetch, FieldTable::default());
            consumers.push((consumer.await?, prefetch));
            left -= u32::from(prefetch);
        }
        Ok(Self {
            _connection: connection,
            client: Arc::clone(client),
            channel,
            queue: queue.to_owned(),
            consumers,
        })
    }
}

/// The lock is an exclusive queue, so it lasts as long as the connection.
async fn take_lock(connection: &AmqpConnection, lock: &str) -> Result<()> {
    loop {
        let channel = connection.channel().await?;
        match temporary_queue(&channel, wire::name(lock)?, FieldTable::default()).await {
            Ok(_) => return Ok(()),
            Err(error) if has_code(&error, RESOURCE_LOCKED) => sleep(RETRY_INTERVAL).await,
            Err(error) => return Err(error.into()),
        }
    }
}

/// Waits to be the queue's only reader, and counts its messages.
///
/// A quorum queue that is busy, as with taking back a predecessor's messages, is reported with no
/// messages and no consumers. So a zero is tested with a probe, a consumer of one message: a report
/// that counts the probe is true. The probe is returned if it holds the oldest message.
async fn count_when_alone(
    connection: &AmqpConnection,
    queue: &str,
) -> Result<(Channel, Option<Consumer>, u32)> {
    let mut channel = connection.channel().await?;
    let (mut probe, mut nearly_empty, mut waited) = (None, false, Duration::ZERO);
    while waited < LOCK_TIMEOUT {
        let found = queue_status(&channel, queue).await?;
        if found.consumer_count() != u32::from(probe.is_some()) {
            sleep(RETRY_INTERVAL).await;
            waited += RETRY_INTERVAL;
        } else if found.message_count() > 0 || nearly_empty {
            return Ok((channel, probe, found.message_count()));
        } else if probe.is_none() {
            probe = Some(consumer::consume(&channel, queue, 1, FieldTable::default()).await?);
        } else {
            // The probe may hold the only message. Give it back, and count again.
            channel.close(200, "OK".into()).await?;
            channel = connection.channel().await?;
            (probe, nearly_empty) = (None, true);
        }
    }
    Err(in_use(queue))
}

fn in_use(queue: &str) -> BrokerError {
    BrokerError::setup(
        format!("Another program is reading `{queue}`, and holds messages that would be missed"),
        "Try again when it has finished.",
    )
}

#[async_trait]
impl Browser for RabbitMqBrowser {
    async fn next(&mut self) -> Result<Option<(DeliveryTag, Stored)>> {
        let Some((consumer, left)) = self.consumers.iter_mut().find(|(_, left)| *left > 0) else {
            return Ok(None);
        };
        let delivery = timeout(DELIVERY_TIMEOUT, self.client.run(consumer::next(consumer))).await;
        let delivery = delivery.map_err(|_| {
            BrokerError::unavailable("dead letters went missing while being read")
        })??;
        *left -= 1;
        let tag = DeliveryTag(delivery.delivery_tag);
        Ok(Some((tag, wire::decode(delivery))))
    }

    async fn remove(&mut self, tags: &[DeliveryTag]) -> Result<()> {
        for tag in tags {
            consumer::ack(&self.channel, tag.0);
        }
        // The flush may take a message that is newer than the browser. It goes back with the rest.
        let flush = consumer::flush_acks(&self.channel, &self.queue);
        self.client.run(flush).await.map(drop)
    }
}
