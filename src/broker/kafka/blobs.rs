//! Blobs as records in partition 0 of a compacted topic. The key is the id, and a tombstone removes.
//!
//! The topic needs no [fence](super::fence). No state lists a deposed leader's late blob, so a later
//! leader removes it, and a late tombstone names a blob that was finished with.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::try_join;
use futures_util::stream::BoxStream;
use rdkafka::message::Message as _;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, timeout};

use super::blob_reader::BlobReader;
use super::inspect::try_read;
use super::metadata::MetadataClient;
use super::producer::KafkaProducer;
use super::range_scan::RangeScan;
use super::topic::Topic;
use super::wire::{KafkaRecord, check_size, position};
use crate::broker::{BlobAddress, BlobStore, BrokerError, Receipt, Result, with_deadline};

/// No blob has this id, so its tombstone removes nothing.
const NO_BLOB: &str = "kafka:none";
/// Kafka reports a missing permission well within this time.
const PERMISSION_TIMEOUT: Duration = Duration::from_secs(3);
/// An idle consumer would go on fetching, and would not refresh its OAuth token.
const CLOSE_READER_AFTER: Duration = Duration::from_secs(30);
/// A little more than the topic's `segment.ms`.
const ROLL_SEGMENT_AFTER: Duration = Duration::from_secs(11 * 60);

/// The reader, and when it was last used.
type ReaderSlot = Mutex<Option<(BlobReader, Instant)>>;

/// Fails if the user may not read or write the topic. A partition that is only slow passes.
pub async fn check_permissions(
    metadata: &MetadataClient,
    producer: &KafkaProducer,
    topic: &Topic,
) -> Result<()> {
    let both = try_join(write(producer, topic, NO_BLOB, None), try_read(metadata, topic));
    timeout(PERMISSION_TIMEOUT, both).await.map_or(Ok(()), |outcome| outcome.map(drop))
}

fn write(
    producer: &KafkaProducer,
    topic: &Topic,
    id: &str,
    value: Option<Bytes>,
) -> impl Future<Output = Result<u64>> + use<> {
    let key = Some(Bytes::copy_from_slice(id.as_bytes()));
    producer.send(topic, KafkaRecord { partition: 0, key, value, headers: None }, None)
}

pub struct KafkaBlobs {
    metadata: MetadataClient,
    producer: Arc<KafkaProducer>,
    topic: Arc<Topic>,
    size_limit: usize,
    reader: Arc<ReaderSlot>,
    removed: Arc<Notify>,
}

impl KafkaBlobs {
    pub fn start(
        metadata: &MetadataClient,
        producer: &Arc<KafkaProducer>,
        topic: &Arc<Topic>,
        size_limit: usize,
    ) -> Self {
        let (reader, removed) = (Arc::default(), Arc::<Notify>::default());
        let latch = &metadata.context().latch;
        latch.spawn(close_when_idle(Arc::downgrade(&reader)));
        latch.spawn(roll_segments(producer.clone(), topic.clone(), removed.clone()));
        Self {
            metadata: metadata.clone(),
            producer: producer.clone(),
            topic: topic.clone(),
            size_limit,
            reader,
            removed,
        }
    }
}

async fn close_when_idle(slot: Weak<ReaderSlot>) -> Result<()> {
    loop {
        sleep(CLOSE_READER_AFTER).await;
        let Some(slot) = slot.upgrade() else { return Ok(()) };
        slot.lock().await.take_if(|(_, used)| used.elapsed() >= CLOSE_READER_AFTER);
    }
}

/// Compaction spares the newest segment, and only a write starts a new one. Without this, the last
/// blobs that were removed would stay on disk until the next backlog.
async fn roll_segments(
    producer: Arc<KafkaProducer>,
    topic: Arc<Topic>,
    removed: Arc<Notify>,
) -> Result<()> {
    loop {
        // The first round is for what the last leader removed.
        sleep(ROLL_SEGMENT_AFTER).await;
        write(&producer, &topic, NO_BLOB, None).await?;
        removed.notified().await;
    }
}

#[async_trait]
impl BlobStore for KafkaBlobs {
    async fn put(&self, id: &str, body: Bytes) -> Result<(u64, Receipt)> {
        check_size(id.len() + body.len(), &self.topic, self.size_limit)?;
        match with_deadline(write(&self.producer, &self.topic, id, Some(body))).await? {
            // The tombstone of `check_permissions` came first, so zero means that it is not known.
            0 => Err(BrokerError::unavailable("Kafka confirmed a record without its offset")),
            offset => Ok((offset, Receipt::confirmed())),
        }
    }

    async fn get(&self, address: &BlobAddress) -> Result<Option<Bytes>> {
        let mut slot = self.reader.lock().await;
        with_deadline(async {
            let mut reader = match slot.take() {
                Some((reader, _)) => reader,
                None => BlobReader::open(&self.metadata, &self.topic).await?,
            };
            let found = reader.get(&self.metadata, &self.topic, address).await?;
            *slot = Some((reader, Instant::now()));
            Ok(found)
        })
        .await
    }

    async fn remove(&self, address: &BlobAddress) -> Result<()> {
        self.removed.notify_one();
        with_deadline(write(&self.producer, &self.topic, &address.id, None)).await.map(drop)
    }

    fn list(&self) -> BoxStream<'static, Result<BlobAddress>> {
        let (metadata, topic) = (self.metadata.clone(), self.topic.clone());
        Box::pin(try_stream! {
            for (id, offset) in offsets_by_id(&metadata, &topic).await? {
                yield BlobAddress { id, offset };
            }
        })
    }
}

/// Reads the whole partition, to learn which blobs have no tombstone.
async fn offsets_by_id(metadata: &MetadataClient, topic: &Topic) -> Result<HashMap<String, u64>> {
    let mut ranges = metadata.offset_ranges(topic).await?;
    ranges.retain(|partition, _| *partition == 0);
    let mut scan = RangeScan::open(metadata.context(), topic, ranges).await?;
    let mut offsets = HashMap::new();
    while let Some(record) = scan.next().await? {
        let Some(Ok(id)) = record.key_view::<str>() else { continue };
        match record.payload() {
            Some(_) => offsets.insert(id.to_owned(), position(&record).offset),
            None => offsets.remove(id),
        };
    }
    Ok(offsets)
}
