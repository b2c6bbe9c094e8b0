//! Writes records in order, through idempotent librdkafka producers.

use std::sync::Arc;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use rdkafka::error::KafkaError;
use rdkafka::producer::{BaseRecord, Producer as _, PurgeConfig};
use tokio::sync::oneshot;

use super::callbacks::{WriteCallback, WriteOutcome};
use super::client::{self, ProducerClient};
use super::connection_state::{FAILOVER_TIMEOUT, KafkaContext, run_blocking};
use super::error::classify;
use super::fence::LeaseRenewal;
use super::metadata::MetadataClient;
use super::topic::{Topic, Topics};
use super::wire::KafkaRecord;
use crate::broker::Result;

const MAX_BATCH_BYTES: usize = 256 << 10;
/// A node serves one request of a connection at a time, and allows only five open on it, so two
/// clients write faster than one. Each partition always uses the same client, which keeps its order.
const CLIENTS: usize = 2;

pub struct KafkaProducer {
    pub context: KafkaContext,
    /// The last renewal, if this connection has held the lease. The fence's timestamps come from it.
    pub renewal: Mutex<Option<LeaseRenewal>>,
    /// `send` holds this lock, so that nothing is queued after `purge`.
    clients: Mutex<Vec<ProducerClient>>,
}

impl KafkaProducer {
    pub async fn open(context: &KafkaContext, topics: &Topics) -> Result<Arc<Self>> {
        let clients = try_join_all((0..CLIENTS).map(|_| open_client(context, topics))).await?;
        Ok(Arc::new(Self {
            context: context.clone(),
            renewal: Mutex::default(),
            clients: Mutex::new(clients),
        }))
    }

    /// Queues the record now. The future gives its offset once Kafka has confirmed it.
    /// Without a `timestamp`, the record gets this machine's time.
    pub fn send(
        &self,
        topic: &Topic,
        record: KafkaRecord,
        timestamp: Option<i64>,
    ) -> impl Future<Output = Result<u64>> + use<> {
        let latch = self.context.latch.clone();
        let clients = self.clients.lock();
        let outcome = clients
            .get(record.partition as usize % CLIENTS)
            .filter(|_| latch.check().is_ok())
            .map(|client| enqueue(client, topic, record, timestamp));
        async move {
            if let Some(outcome) = outcome
                && let Ok(Ok(offset)) = outcome.await
            {
                return Ok(offset);
            }
            Err(latch.failed().await)
        }
    }

    /// Fails if librdkafka has stopped a client because it could no longer keep the order.
    pub fn check_fatal_error(&self) -> Result<()> {
        let fatal = self.clients.lock().iter().find_map(|client| client.client().fatal_error());
        fatal.map_or(Ok(()), |(code, reason)| {
            let action = format!("write ({reason})");
            Err(classify(&KafkaError::Global(code), &action))
        })
    }

    /// Discards every unconfirmed record, and stops all later writes.
    pub async fn purge(&self) {
        let clients = std::mem::take(&mut *self.clients.lock());
        let purge = move || {
            for client in &clients {
                client.purge(PurgeConfig::default().queue().inflight());
            }
        };
        run_blocking(purge).await.ok();
    }
}

async fn open_client(context: &KafkaContext, topics: &Topics) -> Result<ProducerClient> {
    let limits = Vec::from_iter(topics.iter().map(|topic| topic.batch_limit(&context.config)));
    let batch_bytes = limits.iter().copied().fold(MAX_BATCH_BYTES, usize::min);
    let request_bytes = limits.iter().copied().fold(MAX_BATCH_BYTES, usize::max);
    let defaults = [("linger.ms", "0"), ("queue.buffering.max.messages", "0")];
    let fixed = [
        ("acks", "all"),
        ("enable.idempotence", "true"),
        ("enable.gapless.guarantee", "true"),
        ("message.timeout.ms", "0"),
        ("batch.size", &batch_bytes.to_string()),
        ("message.max.bytes", &request_bytes.to_string()),
    ];
    let client = MetadataClient(client::open(context, &defaults, &fixed).await?);
    // Finding the topics also makes librdkafka ask for its producer id now, not in half a second.
    for topic in topics.iter() {
        client.find_topic(&topic.name, FAILOVER_TIMEOUT).await?;
    }
    Ok(client.0)
}

/// Hands a record to librdkafka. If the write fails, so does the client's connection.
pub fn enqueue(
    client: &ProducerClient,
    topic: &Topic,
    record: KafkaRecord,
    timestamp: Option<i64>,
) -> oneshot::Receiver<WriteOutcome> {
    let (outcome, receiver) = oneshot::channel();
    let record = BaseRecord {
        topic: &topic.name,
        partition: Some(record.partition.cast_signed()),
        payload: record.value.as_deref(),
        key: record.key.as_deref(),
        timestamp,
        headers: record.headers,
        delivery_opaque: Box::new(WriteCallback {
            outcome,
            topic_is_fenced: topic.kind.is_fenced(),
        }),
    };
    if let Err((error, record)) = client.send(record) {
        record.delivery_opaque.fail(client.context(), &error, &topic.name);
    }
    receiver
}
