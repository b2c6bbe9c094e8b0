//! Reads a range of offsets from each partition of a topic, and then stops.

use futures_util::FutureExt;
use rdkafka::message::BorrowedMessage;

use super::connection_state::{FAILOVER_TIMEOUT, KafkaContext};
use super::consumer::{AssignedConsumer, Fetched, ReadMode};
use super::offset_lists::{OffsetRanges, ends, starts};
use super::topic::{Topic, TopicKind};
use super::wire::position;
use crate::broker::{Offsets, Result};

pub struct RangeScan {
    context: KafkaContext,
    /// `None` if there was nothing to read.
    consumer: Option<AssignedConsumer>,
    /// Where to stop, for each partition that is not finished.
    until: Offsets,
    kind: TopicKind,
}

impl RangeScan {
    /// `ranges` must lie within the offsets that the topic holds.
    pub async fn open(
        context: &KafkaContext,
        topic: &Topic,
        mut ranges: OffsetRanges,
    ) -> Result<Self> {
        ranges.retain(|_, range| !range.is_empty());
        let mut consumer = None;
        if !ranges.is_empty() {
            let opened = AssignedConsumer::open(context, topic, ReadMode::Scan).await?;
            opened.assign(starts(&ranges)).await?;
            consumer = Some(opened);
        }
        Ok(Self { context: context.clone(), consumer, until: ends(&ranges), kind: topic.kind })
    }

    pub async fn next(&mut self) -> Result<Option<BorrowedMessage<'_>>> {
        self.context.latch.check()?;
        while let Some(consumer) = self.consumer.as_ref().filter(|_| !self.until.0.is_empty()) {
            // A record that has already been fetched needs no timer.
            let fetched = match consumer.next().now_or_never() {
                Some(fetched) => fetched?,
                None => self.context.with_timeout(FAILOVER_TIMEOUT, consumer.next()).await?,
            };
            match fetched {
                Fetched::Record(record) => {
                    let at = position(&record);
                    let until = self.until.offset(at.partition);
                    if at.offset + 1 >= until {
                        self.until.0.remove(&at.partition);
                    }
                    if at.offset < until {
                        return Ok(Some(record));
                    }
                    consumer.pause(at.partition).await?;
                }
                // A partition's new leader can report its end too early, so the position decides.
                // That fails where compaction may have removed the last record, a tombstone.
                Fetched::EndOfPartition(partition) => {
                    if matches!(self.kind, TopicKind::DeadLetters | TopicKind::Backlog)
                        || consumer.position(partition) >= self.until.offset(partition)
                    {
                        self.until.0.remove(&partition);
                    }
                }
            }
        }
        Ok(None)
    }
}
