//! Consuming with acknowledgements in any order, on a log that only knows a floor.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_stream::try_stream;
use async_trait::async_trait;
use parking_lot::Mutex;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::message::BorrowedMessage;

use super::floor::{Landmark, SavedFloor};
use super::producer::Producer;
use super::provision::Admin;
use super::reader::{Next, Purpose, Reader, list};
use super::record::{decode, position};
use super::scan::starts;
use super::state::State;
use super::topics::Role;
use crate::broker::{
    Acknowledger, Delivery, DeliveryTag, Detail, Mark, Position, Receipt, Result, Subscription,
};

/// A tag is a position: the partition above this many bits of offset.
const OFFSET_BITS: u32 = 48;

/// The inbox never expires, so its finished records are deleted whenever there are this many.
const TRIM_AFTER: u64 = 10_000;

pub fn tag(at: Position) -> DeliveryTag {
    DeliveryTag((u64::from(at.partition) << OFFSET_BITS) | at.offset)
}

pub async fn consume(producer: &Arc<Producer>, state: &State, role: Role) -> Result<Subscription> {
    let reader = Reader::open(&producer.session, &producer.topics[role], Purpose::Consume).await?;
    let committed = reader
        .committed(&starts(&producer.extent(role).await?))
        .await?;
    // Asked again, so that no offset read above can lie past the end.
    let extent = producer.extent(role).await?;
    let start = SavedFloor::resume(producer, state, role, &extent, &committed).await?;
    // An offset left from an earlier topic must be gone before a landmark vouches for this one.
    if committed
        .0
        .iter()
        .any(|(partition, offset)| *offset > start.floor.offset(*partition))
    {
        commit(&reader, &start.floor).await?;
    }
    reader.start_at(&start.floor).await?;

    let acks = Arc::new(Acks {
        producer: producer.clone(),
        reader,
        role,
        ledger: Mutex::new(Ledger {
            delivered: start,
            open: BTreeSet::new(),
            saved: None,
            trimmed: starts(&extent).0.values().sum(),
        }),
    });
    let source = acks.clone();
    let deliveries = Box::pin(try_stream! {
        loop {
            let delivery = match source.reader.next().await? {
                Next::Record(record) => source.deliver(&record),
                Next::End(_) => continue,
            };
            if let Some(delivery) = delivery {
                yield delivery;
            }
        }
    });
    Ok(Subscription { deliveries, acks })
}

async fn commit(reader: &Reader, floor: &Mark) -> Result<()> {
    let floor = floor.clone();
    reader
        .ask(move |consumer, topic| consumer.commit(&list(topic, &floor)?, CommitMode::Sync))
        .await
}

struct Acks {
    producer: Arc<Producer>,
    reader: Reader,
    role: Role,
    ledger: Mutex<Ledger>,
}

struct Ledger {
    /// The floor, were every delivery finished.
    delivered: SavedFloor,
    /// The tags of the unfinished ones.
    open: BTreeSet<u64>,
    saved: Option<SavedFloor>,
    /// How many records had been deleted at the last trim, over all partitions.
    trimmed: u64,
}

impl Ledger {
    fn floor(&self) -> SavedFloor {
        let mut now = self.delivered.clone();
        for (&partition, offset) in &mut now.floor.0 {
            let first = tag(Position {
                partition,
                offset: 0,
            })
            .0;
            if let Some(oldest) = self.open.range(first..first + *offset).next() {
                *offset = oldest - first;
            }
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

    /// `None` for a repeat, which librdkafka can fetch after a change of leader.
    fn deliver(&self, record: &BorrowedMessage<'_>) -> Option<Delivery> {
        let at = position(record);
        let mut ledger = self.ledger.lock();
        let SavedFloor {
            floor, landmarks, ..
        } = &mut ledger.delivered;
        if at.offset < floor.offset(at.partition) {
            return None;
        }
        floor.0.insert(at.partition, at.offset + 1);
        landmarks
            .entry(at.partition)
            .or_insert_with(|| Landmark::of(record));
        ledger.open.insert(tag(at).0);
        Some(Delivery {
            stored: decode(record, self.role, Detail::Whole),
            tag: tag(at),
            redelivered: false,
        })
    }
}

#[async_trait]
impl Acknowledger for Acks {
    fn ack(&self, tag: DeliveryTag, _: Receipt) {
        self.ledger.lock().open.remove(&tag.0);
    }

    async fn commit(&self) -> Result<Mark> {
        let (now, changed) = {
            let ledger = self.ledger.lock();
            let now = ledger.floor();
            let changed = ledger.saved.as_ref() != Some(&now);
            (now, changed)
        };
        if changed {
            now.save(&self.producer, self.role).await?;
            self.ledger.lock().saved = Some(now.clone());
        }
        commit(&self.reader, &now.floor).await?;
        if self.role == Role::Inbox {
            self.trim(&now.floor);
        }
        Ok(now.floor)
    }
}
