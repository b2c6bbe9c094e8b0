//! Reads a topic without consuming it: by offset, or from its end on.

use async_stream::try_stream;
use rdkafka::consumer::Consumer;

use super::consumer::{AssignedConsumer, Fetched, ReadMode};
use super::context::ATTEMPT_TIMEOUT;
use super::metadata::MetadataClient;
use super::offset_lists::{check_partitions, ends, from_list, starts, to_list};
use super::range_scan::RangeScan;
use super::record::decode;
use super::topic::Topic;
use crate::broker::{Detail, Messages, Offsets, Result, SeekPosition};

pub async fn offsets(
    metadata: &MetadataClient,
    topic: &Topic,
    position: SeekPosition,
) -> Result<Offsets> {
    let ranges = metadata.offset_ranges(topic).await?;
    let time = match position {
        SeekPosition::Start => return Ok(starts(&ranges)),
        SeekPosition::End => return Ok(ends(&ranges)),
        SeekPosition::At(time) => time.as_millisecond().try_into().unwrap_or(0),
    };
    // librdkafka takes the times in the place of offsets.
    let times = Offsets(ranges.keys().map(|partition| (*partition, time)).collect());
    let consumer = AssignedConsumer::open(metadata.context(), topic, ReadMode::Scan).await?;
    let found = consumer.request(move |client, topic| {
        check_partitions(client.offsets_for_times(to_list(topic, &times)?, ATTEMPT_TIMEOUT)?)
    });
    let mut offsets = ends(&ranges);
    offsets.0.extend(from_list(&found.await?).0);
    Ok(offsets)
}

pub async fn read(
    metadata: &MetadataClient,
    topic: &Topic,
    from: &Offsets,
    until: &Offsets,
    detail: Detail,
) -> Result<Messages> {
    let mut ranges = metadata.offset_ranges(topic).await?;
    for (partition, range) in &mut ranges {
        *range = range.start.max(from.offset(*partition))..range.end.min(until.offset(*partition));
    }
    let mut scan = RangeScan::open(metadata.context(), topic, ranges).await?;
    let kind = topic.kind;
    Ok(Box::pin(try_stream! {
        while let Some(stored) = scan.next().await?.map(|record| decode(&record, kind, detail)) {
            yield stored;
        }
    }))
}

pub async fn watch(metadata: &MetadataClient, topic: &Topic) -> Result<Messages> {
    let consumer = AssignedConsumer::open(metadata.context(), topic, ReadMode::Follow).await?;
    let end = ends(&metadata.offset_ranges(topic).await?);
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
