//! Reads and writes the state topic, whose first partition holds the saved values and the lease.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use rdkafka::Timestamp;
use rdkafka::message::{BorrowedMessage, Header, Message as _, OwnedHeaders};
use tokio::sync::{RwLock, watch};
use tokio::time::Instant;

use super::connection_state::FAILOVER_TIMEOUT;
use super::consumer::{AssignedConsumer, Fetched, ReadMode};
use super::fence::LeaseRenewal;
use super::lease_register::{LeaseRecord, LeaseRegister};
use super::metadata::MetadataClient;
use super::offset_lists::{ends, starts};
use super::producer::KafkaProducer;
use super::state_values::{StateValues, TermNumber};
use super::topic::{Topic, TopicKind};
use super::wire::{KafkaRecord, decode, position, size_limit};
use crate::broker::register_lease::{Register, Revision};
use crate::broker::{BrokerError, Detail, Offsets, Result};
use crate::model::message::Message;

/// Starts the adapter's own keys. The bridge's keys have no colon.
pub const ADAPTER_KEY_PREFIX: &str = "kafka:";
const LEASE_KEY: &str = "kafka:lease";
/// Holds [`LeaseRecord::after`], or is empty.
const AFTER_HEADER: &str = "after";
const TERM_HEADER: &str = "term";

/// What has been read of the topic so far.
#[derive(Default)]
struct StateView {
    values: StateValues,
    register: LeaseRegister,
    /// The timestamps of the last two lease records that are or may be valid, the newest last.
    lease_times: [i64; 2],
    has_log_append_time: bool,
}

impl StateView {
    fn apply(&mut self, record: &BorrowedMessage<'_>) {
        let offset = position(record).offset;
        let key = String::from_utf8_lossy(record.key().unwrap_or_default());
        let message = decode(record, TopicKind::State, Detail::Whole).message;
        if key == LEASE_KEY {
            self.register.read_lease_record(offset, parse_lease_record(message));
            if self.register.revision == offset + 1 {
                let time = record.timestamp();
                self.lease_times = [self.lease_times[1], time.to_millis().unwrap_or_default()];
                self.has_log_append_time = matches!(time, Timestamp::LogAppendTime(_));
            }
            return;
        }
        self.register.read_other_record(offset);
        let term = message.header(TERM_HEADER).and_then(|term| term.parse().ok());
        let value = record.payload().map(|_| message.body);
        self.values.read(key.into(), term, value);
    }
}

fn parse_lease_record(message: Message) -> Option<LeaseRecord> {
    let after = match message.header(AFTER_HEADER)? {
        "" => None,
        offset => Some(offset.parse().ok()?),
    };
    Some(LeaseRecord { after, value: message.body })
}

pub struct StateTopic {
    topic: Topic,
    metadata: MetadataClient,
    producer: Arc<KafkaProducer>,
    view: watch::Receiver<StateView>,
    /// Set once this connection has acquired the lease.
    term: Mutex<Option<TermNumber>>,
    /// Each save in flight holds it shared, so that `restore_overwritten` can wait for them all.
    saving: RwLock<()>,
}

impl StateTopic {
    /// Reads the topic into memory, and goes on reading until the connection fails.
    pub async fn follow(
        metadata: &MetadataClient,
        producer: &Arc<KafkaProducer>,
        topic: &Topic,
    ) -> Result<Arc<Self>> {
        let consumer = AssignedConsumer::open(metadata.context(), topic, ReadMode::Follow).await?;
        let start = starts(&metadata.offset_ranges(topic).await?).offset(0);
        consumer.assign(Offsets::single(start)).await?;
        let mut view = StateView::default();
        // Expired records are no gap: they are too old to hold a lease that still runs.
        view.register.next_offset = start;
        let (updates, view) = watch::channel(view);
        tokio::spawn(async move {
            loop {
                match consumer.next().await {
                    Ok(Fetched::Record(record)) => updates.send_modify(|view| view.apply(&record)),
                    Ok(Fetched::EndOfPartition(_)) => {
                        updates.send_modify(|view| view.register.reached_end())
                    }
                    Err(cause) => return drop(consumer.context.latch.fail(cause)),
                }
            }
        });
        Ok(Arc::new(Self {
            topic: topic.clone(),
            metadata: metadata.clone(),
            producer: producer.clone(),
            view,
            term: Mutex::default(),
            saving: RwLock::default(),
        }))
    }

    /// Waits until every record that is confirmed now has been read.
    pub async fn catch_up(&self) -> Result<()> {
        let ranges = self.metadata.offset_ranges(&self.topic).await?;
        self.read_until(ends(&ranges).offset(0)).await
    }

    async fn read_until(&self, end: u64) -> Result<()> {
        let (context, mut view) = (&self.producer.context, self.view.clone());
        while view.borrow_and_update().register.next_offset < end {
            let progress = async { view.changed().await.map_err(BrokerError::unavailable) };
            context.with_timeout(FAILOVER_TIMEOUT, progress).await?;
        }
        Ok(())
    }

    pub async fn values(&self) -> Result<HashMap<String, Bytes>> {
        self.catch_up().await?;
        Ok(self.view.borrow().values.current.clone())
    }

    pub async fn save(&self, key: &str, value: Bytes) -> Result<()> {
        let limit = size_limit(self.topic.batch_limit(&self.producer.context.config));
        if value.len() > limit {
            let reason = format!("topic {} takes values of {limit} bytes", self.topic.name);
            return Err(BrokerError::Refused(reason));
        }
        let _saving = self.saving.read().await;
        let term = *self.term.lock();
        self.write(key, Some(value), (TERM_HEADER, term)).await.map(drop)
    }

    /// Whether the lease records carry Kafka's time, rather than their writer's.
    pub fn has_log_append_time(&self) -> bool {
        self.view.borrow().has_log_append_time
    }

    /// Picks the term of a new lease holder, and returns the record with which it won.
    pub fn begin_term(&self) -> Result<LeaseRenewal> {
        let claim = self.producer.renewal.lock().ok_or_else(BrokerError::not_holder)?;
        // The offset is higher than the term of a predecessor whose values have yet to arrive.
        // The other number is higher than the terms of values that were copied from another topic.
        let latest = self.view.borrow().values.latest_term;
        *self.term.lock() = Some(claim.offset.max(latest.saturating_add(1)));
        Ok(claim)
    }

    /// Saves again each value that a deposed leader has written over.
    pub async fn restore_overwritten(&self) -> Result<()> {
        let term = *self.term.lock();
        if term < Some(self.view.borrow().values.latest_term) {
            return Err(BrokerError::not_holder());
        }
        if self.view.borrow().values.overwritten.is_empty() {
            return Ok(());
        }
        // The view must hold all of this leader's saves, or an older value would follow a newer.
        let _no_saves = self.saving.write().await;
        self.catch_up().await?;
        let writes: Vec<_> = {
            let values = &self.view.borrow().values;
            values
                .overwritten
                .iter()
                .map(|key| self.write(key, values.current.get(key).cloned(), (TERM_HEADER, term)))
                .collect()
        };
        try_join_all(writes).await.map(drop)
    }

    /// Queues a record with one header, which is empty without a `number`.
    fn write(
        &self,
        key: &str,
        value: Option<Bytes>,
        (header, number): (&str, Option<u64>),
    ) -> impl Future<Output = Result<u64>> + use<> {
        let number = number.map(|number| number.to_string()).unwrap_or_default();
        let record = KafkaRecord {
            partition: 0,
            key: Some(key.to_owned().into()),
            value,
            headers: Some(OwnedHeaders::new().insert(Header { key: header, value: Some(&number) })),
        };
        self.producer.send(&self.topic, record, None)
    }

    /// Whether the lease record at `offset` has won. If so, the fence's timestamps now come from it.
    fn confirm_claim(&self, offset: u64) -> Result<bool> {
        self.producer.context.latch.check()?;
        let ([previous_time, time], has_won) = {
            let view = self.view.borrow();
            (view.lease_times, view.register.is_current(offset))
        };
        if has_won {
            *self.producer.renewal.lock() =
                Some(LeaseRenewal { offset, time, previous_time, confirmed_at: Instant::now() });
        }
        Ok(has_won)
    }

    fn register(&self) -> Result<LeaseRegister> {
        self.producer.context.latch.check()?;
        Ok(self.view.borrow().register.clone())
    }
}

#[async_trait]
impl Register for Arc<StateTopic> {
    async fn read(&mut self) -> Result<Option<(Revision, Vec<u8>)>> {
        let register = self.register()?;
        let value = register.value.unwrap_or_default();
        Ok((register.revision > 0).then(|| (register.revision, value.into())))
    }

    async fn replace(&mut self, expected: Revision, value: Vec<u8>) -> Result<Option<Revision>> {
        // Tries again if the claim lost only to a void record.
        loop {
            let seen = self.register()?;
            if seen.revision != expected {
                return Ok(None);
            }
            let after = (AFTER_HEADER, seen.last_lease_offset);
            let offset = self.write(LEASE_KEY, Some(value.clone().into()), after).await?;
            if offset < seen.next_offset {
                let cause = BrokerError::unavailable("the state topic was recreated or truncated");
                return Err(self.producer.context.latch.fail(cause));
            }
            self.read_until(offset + 1).await?;
            if self.confirm_claim(offset)? {
                return Ok(Some(offset + 1));
            }
        }
    }
}
