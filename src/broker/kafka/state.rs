//! The state topic's first partition, followed into memory: saved values, and the lease's register.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use rdkafka::message::{BorrowedMessage, Header, Message as _, OwnedHeaders};
use tokio::sync::watch;

use super::chain::{Chain, Link};
use super::producer::Producer;
use super::reader::{Next, Purpose, Reader};
use super::record::{Record, decode, position, size_limit};
use super::scan::{ends, starts};
use super::session::FAILOVER;
use super::topics::Role;
use crate::broker::{BrokerError, Detail, Mark, Register, Result, Revision};

/// Starts the adapter's own keys. No key of the bridge's has a colon.
pub const OWN: &str = "kafka:";
const LEASE: &str = "kafka:lease";
/// The offset of the lease record that the writer saw last; empty if it saw none.
const AFTER: &str = "after";

#[derive(Default)]
struct View {
    values: HashMap<String, Bytes>,
    chain: Chain,
}

impl View {
    fn apply(&mut self, record: &BorrowedMessage<'_>) {
        let offset = position(record).offset;
        let key = String::from_utf8_lossy(record.key().unwrap_or_default());
        if key == LEASE {
            return self.chain.read_link(offset, link(record));
        }
        self.chain.read_other(offset);
        match record.payload() {
            Some(value) => self
                .values
                .insert(key.into(), Bytes::copy_from_slice(value)),
            None => self.values.remove(&*key),
        };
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
        Ok(self.view.borrow().values.clone())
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
    producer
        .send(Role::State, entry(key, value, None))
        .await
        .map(drop)
}

fn entry(key: &str, value: Bytes, headers: Option<OwnedHeaders>) -> Record {
    Record {
        partition: 0,
        key: Some(key.to_owned().into()),
        value: Some(value),
        headers,
    }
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
            let after = seen
                .last
                .map(|offset| offset.to_string())
                .unwrap_or_default();
            let headers = OwnedHeaders::new().insert(Header {
                key: AFTER,
                value: Some(&after),
            });
            let offset = self
                .producer
                .send(
                    Role::State,
                    entry(LEASE, value.clone().into(), Some(headers)),
                )
                .await?;
            if offset < seen.next {
                let cause = BrokerError::unavailable("the state topic was recreated or truncated");
                return Err(self.producer.session.ending.end(cause));
            }
            self.read_until(offset + 1).await?;
            if self.chain()?.stands(offset) {
                return Ok(Some(offset + 1));
            }
        }
    }
}
