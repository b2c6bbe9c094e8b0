//! Reads and writes one destination in Kafka, through rdkafka.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::{Header, Headers, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use super::{DestinationClient, Record};

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Kafka {
    topic: String,
    consumer: BaseConsumer,
    producer: FutureProducer,
    /// The next offset of each partition.
    next: HashMap<i32, i64>,
}

impl Kafka {
    pub fn connect(url: &str, topic: &str) -> Result<Self> {
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", url.trim_start_matches("kafka://"))
            .set("allow.auto.create.topics", "false");
        let producer = config.clone().set("enable.idempotence", "true").create()?;
        // Java's default. It shows every duplicate, even one in an aborted transaction.
        config
            .set("isolation.level", "read_uncommitted")
            .set("group.id", "unused")
            .set("enable.auto.commit", "false")
            .set("fetch.wait.max.ms", "20")
            .set("fetch.queue.backoff.ms", "10");
        Ok(Self { topic: topic.into(), consumer: config.create()?, next: HashMap::new(), producer })
    }

    fn read_blocking(&mut self, each: &mut dyn FnMut(Record)) -> Result<()> {
        let metadata = self.consumer.fetch_metadata(Some(&self.topic), TIMEOUT)?;
        let (mut ends, mut assignment) = (HashMap::new(), TopicPartitionList::new());
        for partition in metadata.topics()[0].partitions().iter().map(|p| p.id()) {
            let (start, end) = self.consumer.fetch_watermarks(&self.topic, partition, TIMEOUT)?;
            let next = *self.next.entry(partition).or_insert(start);
            if next < end {
                assignment.add_partition_offset(&self.topic, partition, Offset::Offset(next))?;
                ends.insert(partition, end);
            }
        }
        self.consumer.assign(&assignment)?;
        while ends.iter().any(|(partition, end)| self.next[partition] < *end) {
            let message = self.consumer.poll(TIMEOUT).context("no record came")??;
            let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
            let headers = message.headers().into_iter().flat_map(Headers::iter);
            self.next.insert(message.partition(), message.offset() + 1);
            each(Record {
                id: message.key().map(text),
                route: message.partition().to_string(),
                headers: (headers.map(|h| (h.key.into(), text(h.value.unwrap_or_default()))))
                    .collect(),
                body: message.payload().unwrap_or_default().to_vec().into(),
            });
        }
        Ok(self.consumer.unassign()?)
    }
}

#[async_trait]
impl DestinationClient for Kafka {
    async fn read(&mut self, each: &mut (dyn FnMut(Record) + Send)) -> Result<()> {
        tokio::task::block_in_place(|| self.read_blocking(each))
    }

    async fn write(&mut self, records: Vec<Record>) -> Result<()> {
        for batch in records.chunks(10_000) {
            let sends = batch.iter().map(|record| {
                let headers =
                    record.headers.iter().map(|(key, value)| Header { key, value: Some(value) });
                let mut message = FutureRecord::to(&self.topic)
                    .payload(&record.body[..])
                    .headers(headers.fold(OwnedHeaders::new(), OwnedHeaders::insert));
                message.key = record.id.as_ref();
                self.producer.send_result(message).map_err(|(error, _)| error)
            });
            for delivery in try_join_all(sends.collect::<Result<Vec<_>, _>>()?).await? {
                delivery.map_err(|(error, _)| error)?;
            }
        }
        Ok(())
    }
}
