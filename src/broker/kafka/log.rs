//! Reading by position, and watching from the end.

use async_stream::try_stream;
use async_trait::async_trait;
use rdkafka::consumer::Consumer;

use super::Kafka;
use super::producer::Producer;
use super::reader::{Next, Purpose, Reader, checked, list};
use super::record::decode;
use super::scan::{Scan, ends, starts};
use super::session::ATTEMPT;
use super::topics::Role;
use crate::broker::{Destination, Detail, Log, Mark, Messages, Moment, Removals, Result};

#[async_trait]
impl Log for Kafka {
    async fn mark(&self, destination: Destination, moment: Moment) -> Result<Mark> {
        let (producer, role) = (self.producer()?, destination.into());
        let extent = producer.extent(role).await?;
        let time = match moment {
            Moment::Start => return Ok(starts(&extent)),
            Moment::End => return Ok(ends(&extent)),
            Moment::At(time) => time.as_millisecond().try_into().unwrap_or(0),
        };
        let times = Mark(extent.keys().map(|partition| (*partition, time)).collect());
        let reader = Reader::open(&self.session, &producer.topics[role], Purpose::Scan).await?;
        let found = reader.ask(move |consumer, topic| {
            checked(&consumer.offsets_for_times(list(topic, &times)?, ATTEMPT)?)
        });
        let mut mark = ends(&extent);
        mark.0.extend(found.await?.0);
        Ok(mark)
    }

    async fn read(
        &self,
        destination: Destination,
        from: &Mark,
        until: &Mark,
        detail: Detail,
    ) -> Result<Messages> {
        let (producer, role) = (self.producer()?, destination.into());
        let mut range = producer.extent(role).await?;
        for (partition, kept) in &mut range {
            *kept = kept.start.max(from.offset(*partition))..kept.end.min(until.offset(*partition));
        }
        let mut scan = Scan::open(producer, role, range).await?;
        Ok(Box::pin(try_stream! {
            while let Some(stored) = scan.next().await?.map(|record| decode(&record, role, detail)) {
                yield stored;
            }
        }))
    }

    fn removals(&self) -> Option<&Removals> {
        Some(&self.session.removals)
    }
}

pub async fn watch(producer: &Producer, role: Role) -> Result<Messages> {
    let reader = Reader::open(&producer.session, &producer.topics[role], Purpose::Follow).await?;
    reader
        .start_at(&ends(&producer.extent(role).await?))
        .await?;
    Ok(Box::pin(try_stream! {
        loop {
            let stored = match reader.next().await? {
                Next::Record(record) => decode(&record, role, Detail::Whole),
                Next::End(_) => continue,
            };
            yield stored;
        }
    }))
}
