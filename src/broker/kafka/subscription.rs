//! Consuming with acknowledgements in any order, on a log that only knows a floor.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_stream::try_stream;
use async_trait::async_trait;
use parking_lot::Mutex;
use rdkafka::TopicPartitionList;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::message::BorrowedMessage;

use super::floor::{Committed, Fingerprint, Floors};
use super::producer::Producer;
use super::provision::Admin;
use super::reader::{Next, Purpose, Reader, list};
use super::record::{decode, position};
use super::scan::starts;
use super::state::State;
use super::topics::Role;
use crate::broker::{
    Acknowledger, Delivery, DeliveryTag, Destination, Detail, Mark, Position, Receipt, Result,
    Subscription,
};

/// A tag is a position: the partition above this many bits of offset.
const OFFSET_BITS: u32 = 48;

/// The inbox never expires, so its finished records are deleted whenever there are this many.
const TRIM_AFTER: u64 = 10_000;

pub fn tag(at: Position) -> DeliveryTag {
    DeliveryTag((u64::from(at.partition) << OFFSET_BITS) | at.offset)
}

pub async fn consume(
    producer: &Arc<Producer>,
    state: &State,
    destination: Destination,
) -> Result<Subscription> {
    let role = destination.into();
    let reader = Reader::open(&producer.session, &producer.topics[role], Purpose::Consume).await?;
    let partitions = starts(&producer.extent(role).await?);
    let committed = read_commit(&reader.committed(&partitions).await?);
    // Asked again, so that no offset read above can lie past the end.
    let extent = producer.extent(role).await?;
    let (floors, removed) = Floors::resume(producer, state, role, &extent, &committed).await?;
    producer.session.removals.report(destination, removed);
    // An offset left from lost records must be gone before a fingerprint vouches for new ones.
    let start = floors.mark();
    if (committed.iter()).any(|(partition, group)| group.offset > start.offset(*partition)) {
        commit(&reader, &floors).await?;
    }
    // So that the next leader can tell what is removed from now on, and reports nothing twice.
    floors.save(producer, role).await?;

    let (mut cursors, mut from) = (BTreeMap::new(), Mark::default());
    for (&partition, floor) in &floors.0 {
        let cursor = Cursor {
            next: floor.next(),
            read: floor.offset,
            last: floor.last(),
            open: BTreeMap::new(),
        };
        // One record early: librdkafka notices a truncation only by the epoch of one that it read.
        let early = cursor.next.saturating_sub(1);
        from.0
            .insert(partition, early.max(extent[&partition].start));
        cursors.insert(partition, cursor);
    }
    reader.start_at(&from).await?;

    let acks = Arc::new(Acks {
        producer: producer.clone(),
        reader,
        role,
        ledger: Mutex::new(Ledger {
            cursors,
            saved: floors,
            trimmed: starts(&extent).0.values().sum(),
        }),
    });
    let source = acks.clone();
    let deliveries = Box::pin(try_stream! {
        loop {
            let delivery = match source.reader.next().await? {
                Next::Record(record) => source.deliver(&record),
                Next::End(partition) => {
                    source.pass_markers(partition);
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
async fn commit(reader: &Reader, floors: &Floors) -> Result<()> {
    let floors = floors.clone();
    let request = reader.ask(move |consumer, topic| {
        let offsets = list(topic, &floors.mark())?;
        for (mut offset, floor) in offsets.elements().into_iter().zip(floors.0.values()) {
            if let Some(Ok(json)) = floor.last().as_ref().map(serde_json::to_string) {
                offset.set_metadata(json);
            }
        }
        consumer.commit(&offsets, CommitMode::Sync)
    });
    request.await
}

fn read_commit(offsets: &TopicPartitionList) -> BTreeMap<u32, Committed> {
    let known = offsets.elements().into_iter().filter_map(|each| {
        let committed = Committed {
            offset: each.offset().to_raw()?.try_into().ok()?,
            last: serde_json::from_str(each.metadata()).ok(),
        };
        Some((each.partition().unsigned_abs(), committed))
    });
    known.collect()
}

struct Acks {
    producer: Arc<Producer>,
    reader: Reader,
    role: Role,
    ledger: Mutex<Ledger>,
}

struct Ledger {
    cursors: BTreeMap<u32, Cursor>,
    saved: Floors,
    /// How many records had been deleted at the last trim, over all partitions.
    trimmed: u64,
}

/// The reading of one partition.
struct Cursor {
    /// Earlier records have been delivered.
    next: u64,
    /// The floor, were every delivery finished.
    read: u64,
    /// The last record that was read.
    last: Option<Fingerprint>,
    /// The offsets of the unfinished deliveries, each with the record before it.
    open: BTreeMap<u64, Option<Fingerprint>>,
}

impl Ledger {
    fn floors(&self) -> Floors {
        let mut now = self.saved.clone();
        for (floor, cursor) in now.0.values_mut().zip(self.cursors.values()) {
            let oldest = cursor.open.first_key_value();
            let (offset, last) = oldest.unwrap_or((&cursor.read, &cursor.last));
            floor.advance(*offset, *last, self.cursors.len());
        }
        now
    }
}

impl Acks {
    /// In the background and at best effort: only disk space depends on it.
    fn trim(&self, floor: &Mark) {
        let finished = floor.0.values().sum();
        let mut ledger = self.ledger.lock();
        if finished < ledger.trimmed + TRIM_AFTER {
            return;
        }
        ledger.trimmed = finished;
        let (producer, role, floor) = (self.producer.clone(), self.role, floor.clone());
        tokio::spawn(async move {
            let (session, topic) = (&producer.session, &producer.topics[role].name);
            let trim = async {
                match Admin::open(session).await? {
                    Some(admin) => admin.trim(topic, &floor).await,
                    None => Ok(()),
                }
            };
            if let Err(error) = session.ending.guard(trim).await
                && session.ending.check().is_ok()
            {
                tracing::warn!(%error, "the inbox keeps its finished records");
            }
        });
    }

    /// `None` for a repeat, which librdkafka can also fetch after a change of leader.
    fn deliver(&self, record: &BorrowedMessage<'_>) -> Option<Delivery> {
        let (at, fingerprint) = (position(record), Fingerprint::of(record));
        let mut ledger = self.ledger.lock();
        let cursor = ledger.cursors.get_mut(&at.partition)?;
        if at.offset < cursor.next {
            cursor.last.get_or_insert(fingerprint);
            return None;
        }
        (cursor.next, cursor.read) = (at.offset + 1, at.offset + 1);
        let before = cursor.last.replace(fingerprint);
        cursor.open.insert(at.offset, before);
        Some(Delivery {
            stored: decode(record, self.role, Detail::Whole),
            tag: tag(at),
            redelivered: false,
        })
    }

    /// Moves the floor past transactions' markers, whose deletion would else look like a loss.
    fn pass_markers(&self, partition: u32) {
        let position = self.reader.position(partition);
        if let Some(cursor) = self.ledger.lock().cursors.get_mut(&partition) {
            cursor.read = cursor.read.max(position);
        }
    }
}

#[async_trait]
impl Acknowledger for Acks {
    fn ack(&self, DeliveryTag(tag): DeliveryTag, _: Receipt) {
        let (partition, offset) = ((tag >> OFFSET_BITS) as u32, tag % (1 << OFFSET_BITS));
        if let Some(cursor) = self.ledger.lock().cursors.get_mut(&partition) {
            cursor.open.remove(&offset);
        }
    }

    async fn commit(&self) -> Result<Mark> {
        let now = self.ledger.lock().floors();
        if now != self.ledger.lock().saved {
            now.save(&self.producer, self.role).await?;
            self.ledger.lock().saved = now.clone();
        }
        commit(&self.reader, &now).await?;
        let floor = now.mark();
        if self.role == Role::Inbox {
            self.trim(&floor);
        }
        Ok(floor)
    }
}
