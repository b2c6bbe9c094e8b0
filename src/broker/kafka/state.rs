//! The state topic's first partition, followed into memory: saved values, and the lease's register.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::try_join_all;
use rdkafka::Timestamp;
use rdkafka::message::{BorrowedMessage, Header, Message as _, OwnedHeaders};
use tokio::sync::watch;
use tokio::time::Instant;

use super::chain::{Chain, Link};
use super::fence::Renewal;
use super::producer::Producer;
use super::reader::{Next, Purpose, Reader};
use super::record::{Record, decode, position, size_limit};
use super::scan::{ends, starts};
use super::session::FAILOVER;
use super::topics::Role;
use super::values::Values;
use crate::broker::{BrokerError, Detail, Mark, Register, Result, Revision};

/// Starts the adapter's own keys. No key of the bridge's has a colon.
pub const OWN: &str = "kafka:";
const LEASE: &str = "kafka:lease";
/// The offset of the lease record that the writer saw last; empty if it saw none.
const AFTER: &str = "after";
const TERM: &str = "term";

#[derive(Default)]
struct View {
    values: Values,
    chain: Chain,
    /// The timestamps of the last two lease records that count or may count, the newest last.
    lease_times: [i64; 2],
    has_kafkas_time: bool,
}

impl View {
    fn apply(&mut self, record: &BorrowedMessage<'_>) {
        let offset = position(record).offset;
        let key = String::from_utf8_lossy(record.key().unwrap_or_default());
        if key == LEASE {
            self.chain.read_link(offset, link(record));
            if self.chain.revision == offset + 1 {
                let time = record.timestamp();
                self.lease_times = [self.lease_times[1], time.to_millis().unwrap_or_default()];
                self.has_kafkas_time = matches!(time, Timestamp::LogAppendTime(_));
            }
            return;
        }
        self.chain.read_other(offset);
        let message = decode(record, Role::State, Detail::Whole).message;
        let term = message.header(TERM).and_then(|term| term.parse().ok());
        let value = record.payload().map(|_| message.body);
        self.values.read(key.into(), term, value);
    }
}

fn link(record: &BorrowedMessage<'_>) -> Option<Link> {
    let message = decode(record, Role::State, Detail::Whole).message;
    let after = match message.header(AFTER)? {
        "" => None,
        offset => Some(offset.parse().ok()?),
    };
    Some(Link {
        after,
        value: message.body,
    })
}

#[derive(Clone)]
pub struct State {
    producer: Arc<Producer>,
    view: watch::Receiver<View>,
}

impl State {
    /// Follows the topic until the session ends.
    pub async fn follow(producer: &Arc<Producer>) -> Result<Self> {
        let session = producer.session.clone();
        let reader = Reader::open(&session, &producer.topics[Role::State], Purpose::Follow).await?;
        let start = starts(&producer.extent(Role::State).await?).offset(0);
        reader.start_at(&Mark::single(start)).await?;
        let mut first = View::default();
        // What has expired held no lease that still runs.
        first.chain.next = start;
        let (updates, view) = watch::channel(first);
        tokio::spawn(async move {
            loop {
                match reader.next().await {
                    Ok(Next::Record(record)) => updates.send_modify(|view| view.apply(&record)),
                    Ok(Next::End(_)) => updates.send_modify(|view| view.chain.reached_end()),
                    Err(cause) => return drop(session.ending.end(cause)),
                }
            }
        });
        Ok(Self {
            producer: producer.clone(),
            view,
        })
    }

    /// Waits until everything that is confirmed now has been read.
    pub async fn catch_up(&self) -> Result<()> {
        let extent = self.producer.extent(Role::State).await?;
        self.read_until(ends(&extent).offset(0)).await
    }

    async fn read_until(&self, end: u64) -> Result<()> {
        let (session, mut view) = (&self.producer.session, self.view.clone());
        while view.borrow_and_update().chain.next < end {
            let progress = async { view.changed().await.map_err(BrokerError::unavailable) };
            session.within(FAILOVER, progress).await?;
        }
        Ok(())
    }

    pub async fn values(&self) -> Result<HashMap<String, Bytes>> {
        self.catch_up().await?;
        Ok(self.view.borrow().values.current.clone())
    }

    pub fn has_kafkas_time(&self) -> bool {
        self.view.borrow().has_kafkas_time
    }

    /// For the new holder of the lease. Returns its claim.
    pub fn begin_term(&self) -> Result<Renewal> {
        let mut tenure = self.producer.tenure.lock();
        let claim = tenure.renewal.ok_or_else(deposed)?;
        // The offset is past a predecessor none of whose values has arrived yet, and the other
        // number is past the values that were copied from another topic.
        let latest = self.view.borrow().values.latest_term;
        tenure.term = Some(claim.offset.max(latest.saturating_add(1)));
        Ok(claim)
    }

    /// Saves again each value that a deposed leader's record has followed.
    pub async fn restore(&self) -> Result<()> {
        let term = self.producer.tenure.lock().term;
        if term < Some(self.view.borrow().values.latest_term) {
            return Err(deposed());
        }
        if self.view.borrow().values.overwritten.is_empty() {
            return Ok(());
        }
        // The view must hold all of this leader's saves, or an older value would follow a newer.
        let _alone = self.producer.saving.write().await;
        self.catch_up().await?;
        let writes: Vec<_> = {
            let values = &self.view.borrow().values;
            let again = |key: &String| write(&self.producer, key, values.current.get(key).cloned());
            values.overwritten.iter().map(again).collect()
        };
        try_join_all(writes).await.map(drop)
    }

    /// Whether the lease record at `offset` stands. If so, records are stamped by it from now on.
    fn confirm(&self, offset: u64) -> Result<bool> {
        self.producer.session.ending.check()?;
        let ([previous_time, time], stands) = {
            let view = self.view.borrow();
            (view.lease_times, view.chain.stands(offset))
        };
        if stands {
            self.producer.tenure.lock().renewal = Some(Renewal {
                offset,
                time,
                previous_time,
                confirmed: Instant::now(),
            });
        }
        Ok(stands)
    }

    fn chain(&self) -> Result<Chain> {
        self.producer.session.ending.check()?;
        Ok(self.view.borrow().chain.clone())
    }
}

pub async fn save(producer: &Producer, key: &str, value: Bytes) -> Result<()> {
    let limit = size_limit(producer.limit(Role::State));
    if value.len() > limit {
        let topic = &producer.topics[Role::State].name;
        return Err(BrokerError::Refused(format!(
            "topic {topic} takes values of {limit} bytes"
        )));
    }
    let _saving = producer.saving.read().await;
    write(producer, key, Some(value)).await.map(drop)
}

fn write(
    producer: &Producer,
    key: &str,
    value: Option<Bytes>,
) -> impl Future<Output = Result<u64>> + use<> {
    let term = producer.tenure.lock().term;
    producer.send(Role::State, entry(key, value, (TERM, term)))
}

/// A header without a number is empty.
fn entry(key: &str, value: Option<Bytes>, (header, number): (&str, Option<u64>)) -> Record {
    let number = number.map(|number| number.to_string()).unwrap_or_default();
    Record {
        partition: 0,
        key: Some(key.to_owned().into()),
        value,
        headers: Some(OwnedHeaders::new().insert(Header {
            key: header,
            value: Some(&number),
        })),
    }
}

fn deposed() -> BrokerError {
    BrokerError::unavailable("this replica does not hold the lease")
}

#[async_trait]
impl Register for State {
    async fn read(&mut self) -> Result<Option<(Revision, Vec<u8>)>> {
        let Chain {
            revision, value, ..
        } = self.chain()?;
        Ok((revision > 0).then(|| (revision, value.unwrap_or_default().into())))
    }

    async fn replace(&mut self, expected: Revision, value: Vec<u8>) -> Result<Option<Revision>> {
        // Goes round again if only a void record came between.
        loop {
            let seen = self.chain()?;
            if seen.revision != expected {
                return Ok(None);
            }
            let claim = entry(LEASE, Some(value.clone().into()), (AFTER, seen.last));
            let offset = self.producer.send(Role::State, claim).await?;
            if offset < seen.next {
                let cause = BrokerError::unavailable("the state topic was recreated or truncated");
                return Err(self.producer.session.ending.end(cause));
            }
            self.read_until(offset + 1).await?;
            if self.confirm(offset)? {
                return Ok(Some(offset + 1));
            }
        }
    }
}
