//! Offsets by partition: as ranges, and in librdkafka's form.

use std::collections::BTreeMap;
use std::ops::Range;

use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

use crate::broker::Offsets;

/// A range of offsets for each partition.
pub type OffsetRanges = BTreeMap<u32, Range<u64>>;

pub fn starts(ranges: &OffsetRanges) -> Offsets {
    Offsets(ranges.iter().map(|(at, range)| (*at, range.start)).collect())
}

pub fn ends(ranges: &OffsetRanges) -> Offsets {
    Offsets(ranges.iter().map(|(at, range)| (*at, range.end)).collect())
}

pub fn to_list(topic: &str, offsets: &Offsets) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in &offsets.0 {
        let offset = Offset::Offset(offset.cast_signed());
        list.add_partition_offset(topic, partition.cast_signed(), offset)?;
    }
    Ok(list)
}

/// Leaves out the partitions that have no offset.
pub fn from_list(list: &TopicPartitionList) -> Offsets {
    let elements = list.elements();
    let known = elements.iter().filter_map(|each| match each.offset() {
        Offset::Offset(offset) => Some((each.partition().unsigned_abs(), offset.unsigned_abs())),
        _ => None,
    });
    Offsets(known.collect())
}

/// Fails if Kafka's answer has an error for any partition.
pub fn check_partitions(answer: TopicPartitionList) -> KafkaResult<TopicPartitionList> {
    answer.elements().iter().try_for_each(|each| each.error())?;
    Ok(answer)
}
