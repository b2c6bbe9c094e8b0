//! Reads a topic without consuming it: by offset, or from its end on.

use async_stream::try_stream;
use async_trait::async_trait;
use rdkafka::consumer::Consumer;

use super::adapter::KafkaBroker;
use super::connection_state::ATTEMPT_TIMEOUT;
use super::consumer::{AssignedConsumer, Fetched, ReadMode};
use super::offset_lists::{check_partitions, ends, from_list, starts, to_list};
use super::range_scan::RangeScan;
use super::wire::decode;
use crate::broker::{Detail, Log, Messages, Observer, Offsets, Result, SeekPosition};
use crate::model::destination::Destination;

#[async_trait]
impl Observer for KafkaBroker {
    async fn watch(&self, destination: &Destination) -> Result<Messages> {
        let topic = self.topic(destination)?;
        let consumer =
            AssignedConsumer::open(self.metadata.context(), topic, ReadMode::Follow).await?;
        let end = ends(&self.metadata.offset_ranges(topic).await?);
        consumer.assign(end).await?;
        let kind = topic.kind;
        Ok(Box::pin(try_stream! {
            loop {
                let stored = match consumer.next().await? {
                    Fetched::Record(record) => decode(&record, kind, Detail::Whole),
                    Fetched::EndOfPartition(_) => continue,
                };
                yield stored;
            }
        }))
    }

    fn log(&self) -> Option<&dyn Log> {
        Some(self)
    }
}

#[async_trait]
impl Log for KafkaBroker {
    async fn offsets(&self, destination: &Destination, position: SeekPosition) -> Result<Offsets> {
        let topic = self.topic(destination)?;
        let ranges = self.metadata.offset_ranges(topic).await?;
        let time = match position {
            SeekPosition::Start => return Ok(starts(&ranges)),
            SeekPosition::End => return Ok(ends(&ranges)),
            SeekPosition::At(time) => time.as_millisecond().try_into().unwrap_or(0),
        };
        // librdkafka takes the times in the place of offsets.
        let times = Offsets(ranges.keys().map(|partition| (*partition, time)).collect());
        let consumer =
            AssignedConsumer::open(self.metadata.context(), topic, ReadMode::Scan).await?;
        let found = consumer.request(move |client, topic| {
            check_partitions(client.offsets_for_times(to_list(topic, &times)?, ATTEMPT_TIMEOUT)?)
        });
        let mut offsets = ends(&ranges);
        offsets.0.extend(from_list(&found.await?).0);
        Ok(offsets)
    }

    async fn read(
        &self,
        destination: &Destination,
        from: &Offsets,
        until: &Offsets,
        detail: Detail,
    ) -> Result<Messages> {
        let topic = self.topic(destination)?;
        let mut ranges = self.metadata.offset_ranges(topic).await?;
        for (partition, range) in &mut ranges {
            *range =
                range.start.max(from.offset(*partition))..range.end.min(until.offset(*partition));
        }
        let mut scan = RangeScan::open(self.metadata.context(), topic, ranges).await?;
        let kind = topic.kind;
        Ok(Box::pin(try_stream! {
            while let Some(stored) = scan.next().await?.map(|record| decode(&record, kind, detail)) {
                yield stored;
            }
        }))
    }
}
