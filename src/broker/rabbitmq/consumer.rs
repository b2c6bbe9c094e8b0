//! Consuming from a queue, and acknowledging so that the queue is known to have heard.

use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicCancelOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Consumer};
use tokio::runtime::Handle;

use super::wire::name;
use crate::broker::{BrokerError, Result};

/// A consumer that is alone on its channel.
pub struct ChannelConsumer {
    pub channel: Channel,
    consumer: Consumer,
}

impl ChannelConsumer {
    pub async fn start(channel: Channel, queue: &str, prefetch: u16) -> Result<Self> {
        let consumer = consume(&channel, queue, prefetch, FieldTable::default()).await?;
        Ok(Self { channel, consumer })
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Delivery> {
        next(&mut self.consumer).await
    }
}

impl Drop for ChannelConsumer {
    /// Dropping lapin's consumer cancels it, and a queue then activates the next consumer while
    /// this one still holds the oldest messages. Closing the channel first gives those back.
    fn drop(&mut self) {
        let (channel, consumer) = (self.channel.clone(), self.consumer.clone());
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move {
                channel.close(200, "OK".into()).await.ok();
                drop(consumer);
            });
        }
    }
}

pub async fn consume(
    channel: &Channel,
    queue: &str,
    prefetch: u16,
    arguments: FieldTable,
) -> Result<Consumer> {
    let (qos, options) = (BasicQosOptions::default(), BasicConsumeOptions::default());
    channel.basic_qos(prefetch, qos).await?;
    let consume = channel.basic_consume(name(queue)?, "".into(), options, arguments);
    Ok(consume.await?)
}

pub async fn next(consumer: &mut Consumer) -> Result<Delivery> {
    let delivery = consumer.next().await.ok_or_else(|| {
        let queue = consumer.queue();
        BrokerError::unavailable(format!(
            "RabbitMQ cancelled the consumer of `{queue}`: the queue was deleted, or the consumer timed out"
        ))
    })?;
    Ok(delivery?)
}

pub fn ack(channel: &Channel, tag: u64) {
    send_ack(channel, tag, BasicAckOptions::default());
}

/// Ignores a failure: it closes the channel, which the channel's consumer then reports.
pub fn send_ack(channel: &Channel, tag: u64, options: BasicAckOptions) {
    // The first poll hands the frame to lapin.
    channel.basic_ack(tag, options).now_or_never();
}

/// Returns once a quorum queue has applied the channel's acks so far.
///
/// AMQP confirms no ack, and a busy channel holds some back, to lose them if it closes. Adding and
/// removing a consumer are two writes to the queue's log that are answered: the first lets the
/// held acks go, and the second follows them. Also returns whether that consumer was given a
/// message, which then stays unacknowledged; behind a single active consumer it never is.
pub async fn flush_acks(channel: &Channel, queue: &str) -> Result<bool> {
    let mut low_priority = FieldTable::default();
    low_priority.insert("x-priority".into(), AMQPValue::LongInt(-1));
    let mut consumer = consume(channel, queue, 1, low_priority).await?;
    channel.basic_cancel(consumer.tag(), BasicCancelOptions::default()).await?;
    Ok(matches!(consumer.next().now_or_never(), Some(Some(Ok(_)))))
}
