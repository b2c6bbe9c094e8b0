//! Consumes a topic: takes acknowledgements in any order, and commits the oldest unfinished offset.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_stream::try_stream;
use async_trait::async_trait;
use parking_lot::Mutex;
use rdkafka::TopicPartitionList;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::message::BorrowedMessage;

use super::committed_offsets::{CommittedOffsets, GroupOffset};
use super::consumer::{AssignedConsumer, Fetched, ReadMode};
use super::fingerprint::RecordFingerprint;
use super::metadata::MetadataClient;
use super::offset_lists::{starts, to_list};
use super::provision::KafkaAdmin;
use super::state_topic::StateTopic;
use super::topic::{Topic, TopicKind};
use super::wire::{decode, delivery_tag, position, tagged_position};
use crate::broker::{Acknowledger, Delivery, DeliveryTag, Detail, Offsets, Result, Subscription};

/// The inbox never expires, so its finished records are deleted whenever there are this many.
const TRIM_AFTER: u64 = 10_000;

/// `report_removed` is told how many records were deleted before they were finished.
pub async fn consume(
    metadata: &MetadataClient,
    state: &Arc<StateTopic>,
    topic: &Arc<Topic>,
    report_removed: impl FnOnce(u64),
) -> Result<Subscription> {
    let context = metadata.context();
    let consumer = AssignedConsumer::open(context, topic, ReadMode::Consume).await?;
    let partitions = starts(&metadata.offset_ranges(topic).await?);
    let group = parse_group_offsets(&consumer.group_offsets(partitions).await?);
    // Asked again, so that no group offset can lie past the end.
    let ranges = metadata.offset_ranges(topic).await?;
    let mut committed = CommittedOffsets::load(state, topic).await?;
    report_removed(committed.reconcile(context, topic, &ranges, &group).await?);
    // A group offset left from lost records must be reset before new records get fingerprints.
    // Otherwise the next leader would take it for an operator's skip.
    let start = committed.offsets();
    if group.iter().any(|(partition, group)| group.offset > start.offset(*partition)) {
        commit_to_group(&consumer, committed.clone()).await?;
    }
    // Saved now, so that the next leader can tell what is removed later, and reports nothing twice.
    committed.save(state, topic).await?;

    let (mut partitions, mut from) = (BTreeMap::new(), Offsets::default());
    for (&partition, committed) in &committed.0 {
        let progress = PartitionProgress {
            next_delivery: committed.resume_at(),
            read_until: committed.offset,
            last_read: committed.last_finished(),
            unfinished: BTreeMap::new(),
        };
        // One record early: librdkafka notices a truncation only by the epoch of one that it read.
        let early = progress.next_delivery.saturating_sub(1);
        from.0.insert(partition, early.max(ranges[&partition].start));
        partitions.insert(partition, progress);
    }
    consumer.assign(from).await?;

    let subscription = Arc::new(KafkaSubscription {
        consumer,
        state: state.clone(),
        topic: topic.clone(),
        tracker: Mutex::new(OffsetTracker {
            partitions,
            saved: committed,
            trimmed: starts(&ranges).0.values().sum(),
        }),
    });
    let acks = subscription.clone();
    let deliveries = Box::pin(try_stream! {
        loop {
            let delivery = match subscription.consumer.next().await? {
                Fetched::Record(record) => subscription.deliver(&record),
                Fetched::EndOfPartition(partition) => {
                    subscription.skip_transaction_markers(partition);
                    continue;
                }
            };
            if let Some(delivery) = delivery {
                yield delivery;
            }
        }
    });
    Ok(Subscription { deliveries, acks })
}

/// Each offset's metadata is the fingerprint of the last finished record.
async fn commit_to_group(consumer: &AssignedConsumer, committed: CommittedOffsets) -> Result<()> {
    let request = consumer.request(move |client, topic| {
        let list = to_list(topic, &committed.offsets())?;
        for (mut element, each) in list.elements().into_iter().zip(committed.0.values()) {
            if let Some(Ok(json)) = each.last_finished().as_ref().map(serde_json::to_string) {
                element.set_metadata(json);
            }
        }
        client.commit(&list, CommitMode::Sync)
    });
    request.await
}

fn parse_group_offsets(list: &TopicPartitionList) -> BTreeMap<u32, GroupOffset> {
    let known = list.elements().into_iter().filter_map(|each| {
        let offset = GroupOffset {
            offset: each.offset().to_raw()?.try_into().ok()?,
            last_finished: serde_json::from_str(each.metadata()).ok(),
        };
        Some((each.partition().unsigned_abs(), offset))
    });
    known.collect()
}

struct KafkaSubscription {
    consumer: AssignedConsumer,
    state: Arc<StateTopic>,
    topic: Arc<Topic>,
    tracker: Mutex<OffsetTracker>,
}

struct OffsetTracker {
    partitions: BTreeMap<u32, PartitionProgress>,
    saved: CommittedOffsets,
    /// How many records had been deleted at the last trim, over all partitions.
    trimmed: u64,
}

struct PartitionProgress {
    /// The records before this offset have been delivered.
    next_delivery: u64,
    /// The offset to commit when every delivery is finished.
    read_until: u64,
    last_read: Option<RecordFingerprint>,
    /// The offsets of the unfinished deliveries, each with the record before it.
    unfinished: BTreeMap<u64, Option<RecordFingerprint>>,
}

impl OffsetTracker {
    fn offsets_to_commit(&self) -> CommittedOffsets {
        let mut offsets = self.saved.clone();
        for (committed, progress) in offsets.0.values_mut().zip(self.partitions.values()) {
            let oldest = progress.unfinished.first_key_value();
            let (offset, last) = oldest.unwrap_or((&progress.read_until, &progress.last_read));
            committed.advance(*offset, *last, self.partitions.len());
        }
        offsets
    }
}

impl KafkaSubscription {
    /// `None` for a record that was delivered before. librdkafka can fetch one again after a
    /// partition changes its leader.
    fn deliver(&self, record: &BorrowedMessage<'_>) -> Option<Delivery> {
        let (at, fingerprint) = (position(record), RecordFingerprint::of(record));
        let mut tracker = self.tracker.lock();
        let progress = tracker.partitions.get_mut(&at.partition)?;
        if at.offset < progress.next_delivery {
            progress.last_read.get_or_insert(fingerprint);
            return None;
        }
        (progress.next_delivery, progress.read_until) = (at.offset + 1, at.offset + 1);
        let previous = progress.last_read.replace(fingerprint);
        progress.unfinished.insert(at.offset, previous);
        Some(Delivery {
            stored: decode(record, self.topic.kind, Detail::Whole),
            tag: delivery_tag(at),
            redelivered: false,
        })
    }

    /// Lets the next commit pass the markers. Otherwise their deletion would look like a loss.
    fn skip_transaction_markers(&self, partition: u32) {
        let position = self.consumer.position(partition);
        if let Some(progress) = self.tracker.lock().partitions.get_mut(&partition) {
            progress.read_until = progress.read_until.max(position);
        }
    }

    /// Deletes finished records in the background, at best effort: only disk space depends on it.
    fn trim(&self, committed: &Offsets) {
        let finished = committed.0.values().sum();
        let mut tracker = self.tracker.lock();
        if finished < tracker.trimmed + TRIM_AFTER {
            return;
        }
        tracker.trimmed = finished;
        let (context, topic) = (self.consumer.context.clone(), self.topic.clone());
        let committed = committed.clone();
        tokio::spawn(async move {
            let trim = async {
                match KafkaAdmin::open(&context).await? {
                    Some(admin) => admin.delete_records(&topic.name, &committed).await,
                    None => Ok(()),
                }
            };
            if let Err(error) = context.latch.guard(trim).await
                && context.latch.check().is_ok()
            {
                tracing::warn!(%error, "the inbox keeps its finished records");
            }
        });
    }
}

#[async_trait]
impl Acknowledger for KafkaSubscription {
    fn ack(&self, tag: DeliveryTag) {
        let at = tagged_position(tag);
        if let Some(progress) = self.tracker.lock().partitions.get_mut(&at.partition) {
            progress.unfinished.remove(&at.offset);
        }
    }

    async fn commit(&self) -> Result<Offsets> {
        let committed = self.tracker.lock().offsets_to_commit();
        if committed != self.tracker.lock().saved {
            committed.save(&self.state, &self.topic).await?;
            self.tracker.lock().saved = committed.clone();
        }
        let offsets = committed.offsets();
        commit_to_group(&self.consumer, committed).await?;
        if self.topic.kind == TopicKind::Inbox {
            self.trim(&offsets);
        }
        Ok(offsets)
    }
}
