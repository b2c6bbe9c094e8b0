//! Sends a topic's records in rounds: those that arrive while one round is in flight form the next.
//!
//! Without `linger.ms`, librdkafka sends a request for nearly every record. With it, a lone record
//! waits a millisecond or more. A request carries one partition and costs far more than a record,
//! so a round also waits for the records that the process is just about to publish.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};
use tokio::task::yield_now;

use super::connection_state::KafkaContext;
use super::producer::KafkaProducer;
use super::topic::Topic;
use super::wire::{KafkaRecord, encode, size_limit};
use crate::broker::{Pending, Receipt, Result};
use crate::model::message::Message;

type QueuedRecord = (KafkaRecord, oneshot::Sender<Receipt>);

/// A round stops waiting for more at this many records, or after this long.
const ENOUGH_RECORDS: usize = 256;
const MAX_GATHER_TIME: Duration = Duration::from_millis(5);
/// One turn is not enough: a task that has itself just yielded publishes nothing in it.
const QUIET_TURNS: usize = 2;

pub struct Batcher {
    /// The largest message that the topic takes.
    pub size_limit: usize,
    context: KafkaContext,
    topic: Arc<Topic>,
    /// Callers bound its length.
    queue: mpsc::UnboundedSender<QueuedRecord>,
}

impl Batcher {
    pub fn start(producer: &Arc<KafkaProducer>, topic: &Arc<Topic>) -> Self {
        let (queue, queued) = mpsc::unbounded_channel();
        producer.context.latch.spawn(send_rounds(producer.clone(), topic.clone(), queued));
        Self {
            size_limit: size_limit(topic.batch_limit(&producer.context.config)),
            context: producer.context.clone(),
            topic: topic.clone(),
            queue,
        }
    }

    pub fn publish(&self, message: &Message) -> Result<Pending> {
        let event_key = self.context.config.kafka.key;
        let record = encode(message, &self.topic, self.size_limit, event_key)?;
        let (confirm, receipt) = oneshot::channel();
        self.queue.send((record, confirm)).ok();
        let latch = self.context.latch.clone();
        Ok(Box::pin(async move {
            match receipt.await {
                Ok(receipt) => Ok(receipt),
                Err(_) => Err(latch.failed().await),
            }
        }))
    }
}

async fn send_rounds(
    producer: Arc<KafkaProducer>,
    topic: Arc<Topic>,
    mut queued: mpsc::UnboundedReceiver<QueuedRecord>,
) -> Result<()> {
    let mut round = Vec::new();
    while queued.recv_many(&mut round, usize::MAX).await > 0 {
        gather(&mut round, &mut queued).await;
        // The sort is stable, so each partition keeps its order.
        round.sort_by_key(|(record, _)| record.partition);
        // With one timestamp for all, the fence cannot accept a record after one that it refused.
        let timestamp = producer.renewal.lock().map(|renewal| renewal.timestamp());
        let (writes, confirms): (Vec<_>, Vec<_>) = round
            .drain(..)
            .map(|(record, confirm)| (producer.send(&topic, record, timestamp), confirm))
            .unzip();
        // When the last write is confirmed the others usually are too, so this wakes only once.
        for write in writes.into_iter().rev() {
            write.await?;
        }
        for confirm in confirms {
            confirm.send(Receipt::confirmed()).ok();
        }
    }
    Ok(())
}

/// Lets other tasks run for as long as they add records. If they are idle, it returns at once.
async fn gather<T>(round: &mut Vec<T>, queued: &mut mpsc::UnboundedReceiver<T>) {
    let (mut quiet_turns, deadline) = (0, Instant::now() + MAX_GATHER_TIME);
    while quiet_turns < QUIET_TURNS && round.len() < ENOUGH_RECORDS && Instant::now() < deadline {
        yield_now().await;
        quiet_turns += 1;
        while let Ok(record) = queued.try_recv() {
            round.push(record);
            quiet_turns = 0;
        }
    }
}
