//! Reading a range of offsets to its end.

use std::sync::Arc;

use futures_util::FutureExt;
use rdkafka::message::BorrowedMessage;

use super::producer::{Extent, Producer};
use super::reader::{Next, Purpose, Reader};
use super::record::position;
use super::session::{FAILOVER, Session};
use super::topics::Role;
use crate::broker::{Mark, Result};

pub fn starts(extent: &Extent) -> Mark {
    Mark(
        extent
            .iter()
            .map(|(partition, offsets)| (*partition, offsets.start))
            .collect(),
    )
}

pub fn ends(extent: &Extent) -> Mark {
    Mark(
        extent
            .iter()
            .map(|(partition, offsets)| (*partition, offsets.end))
            .collect(),
    )
}

pub struct Scan {
    session: Arc<Session>,
    /// `None` if there was nothing to read.
    reader: Option<Reader>,
    unfinished: Extent,
    role: Role,
}

impl Scan {
    /// `range` must lie within the topic's extent.
    pub async fn open(producer: &Producer, role: Role, mut range: Extent) -> Result<Self> {
        range.retain(|_, offsets| !offsets.is_empty());
        let session = producer.session.clone();
        let mut reader = None;
        if !range.is_empty() {
            let opened = Reader::open(&session, &producer.topics[role], Purpose::Scan).await?;
            opened.start_at(&starts(&range)).await?;
            reader = Some(opened);
        }
        Ok(Self {
            session,
            reader,
            unfinished: range,
            role,
        })
    }

    pub async fn next(&mut self) -> Result<Option<BorrowedMessage<'_>>> {
        self.session.ending.check()?;
        while let Some(reader) = self.reader.as_ref().filter(|_| !self.unfinished.is_empty()) {
            // No timer while records are at hand.
            let next = match reader.next().now_or_never() {
                Some(next) => next?,
                None => self.session.within(FAILOVER, reader.next()).await?,
            };
            match next {
                Next::Record(record) => {
                    let at = position(&record);
                    let until = self
                        .unfinished
                        .get(&at.partition)
                        .map_or(0, |offsets| offsets.end);
                    if at.offset + 1 >= until {
                        self.unfinished.remove(&at.partition);
                    }
                    if at.offset < until {
                        return Ok(Some(record));
                    }
                    reader.pause(at.partition).await?;
                }
                // A new leader can report an end that is too early, so only the position is proof.
                // The exception is a last tombstone, which compaction removes without a trace.
                Next::End(partition) => {
                    let until = self
                        .unfinished
                        .get(&partition)
                        .map_or(0, |offsets| offsets.end);
                    if self.role == Role::DeadLetters || reader.position(partition) >= until {
                        self.unfinished.remove(&partition);
                    }
                }
            }
        }
        Ok(None)
    }
}
