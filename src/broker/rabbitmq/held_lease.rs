//! The lease while it is held, which is while this process is the state queue's active consumer.
//!
//! The holder keeps the newest record of each key unacknowledged, so the queue hands them all to
//! the next consumer when the holder goes. A write counts once the queue has delivered it back,
//! which proves both that it is stored and that the writer was still the holder.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::client::AmqpClient;
use super::consumer::{ChannelConsumer, ack};
use super::publisher::ExchangePublisher;
use super::state_table::{StateRecord, StateTable, probe};
use super::wire;
use crate::broker::{BrokerError, LEASE_DURATION, Result};

/// The key of the record that names the holder. No key of the state has an underscore.
const CLAIM_KEY: &str = "_lease";
/// How much is rewritten with one renewal, which has to stay quick.
const MAX_REWRITE_BYTES: usize = 1024 * 1024;
/// What a record counts for against that, besides its value.
const RECORD_OVERHEAD: usize = 2048;

pub struct HeldLease {
    client: Arc<AmqpClient>,
    publisher: Arc<ExchangePublisher>,
    term: u64,
    records: Mutex<HeldRecords>,
    released: CancellationToken,
}

#[derive(Default)]
struct HeldRecords {
    table: StateTable,
    /// Writes that have not come back yet, by message id, with their keys.
    writing: HashMap<String, (String, oneshot::Sender<()>)>,
    /// Tags of obsolete deliveries. They are acknowledged only once this holder's claim is in the
    /// queue, because an empty queue would not show the next consumer that it is active.
    obsolete: Vec<u64>,
}

impl HeldLease {
    /// Waits to become the active consumer, reads the queue, and writes `claim`.
    /// Also returns a guard that gives the queue up when dropped, and the predecessor's claim.
    pub async fn acquire(
        client: &Arc<AmqpClient>,
        publisher: &Arc<ExchangePublisher>,
        claim: Bytes,
    ) -> Result<(Arc<Self>, DropGuard, Option<Bytes>)> {
        // On the publishing connection, so that the lease cannot pass on while that still writes.
        let channel = client.publishing.channel().await?;
        let mut consumer =
            ChannelConsumer::start(channel, &client.config.state_name, u16::MAX).await?;
        let records = read_when_active(&mut consumer, publisher).await?;
        let previous = records.table.get(CLAIM_KEY).map(|old| old.value.clone());
        let last_term = records.table.records().map(|record| record.term).max();

        let held = Arc::new(Self {
            client: Arc::clone(client),
            publisher: Arc::clone(publisher),
            term: last_term.unwrap_or(0).saturating_add(1),
            records: Mutex::new(records),
            released: CancellationToken::new(),
        });
        let guard = held.released.clone().drop_guard();
        client.latch.spawn(Arc::clone(&held).receive_records(consumer));
        held.claim(claim).await?;
        Ok((held, guard, previous))
    }

    async fn receive_records(self: Arc<Self>, mut consumer: ChannelConsumer) -> Result<()> {
        while let Some(delivery) = self.released.run_until_cancelled(consumer.next()).await {
            let delivery = delivery?;
            if delivery.redelivered {
                // The queue took this node for dead, and may have had another consumer since.
                return Err(BrokerError::not_holder());
            }
            let tag = delivery.delivery_tag;
            let message = wire::decode(delivery).message;
            let record = StateRecord::read(&message)?.filter(|record| record.term >= self.term);
            let mut records = self.records.lock();
            let written = message.id.and_then(|id| records.writing.remove(&id));
            if record.is_some() && written.is_none() {
                return Err(BrokerError::not_holder());
            }
            records.insert(record, tag);
            let claim = records.table.get(CLAIM_KEY);
            if claim.is_some_and(|claim| claim.term == self.term) {
                records.obsolete.drain(..).for_each(|tag| ack(&consumer.channel, tag));
            }
            if let Some((_, done)) = written {
                done.send(()).ok();
            }
        }
        Ok(())
    }

    pub fn values(&self) -> HashMap<String, Bytes> {
        let records = self.records.lock();
        records
            .table
            .records()
            .filter(|record| record.key != CLAIM_KEY)
            .map(|record| (record.key.clone(), record.value.clone()))
            .collect()
    }

    pub async fn save(&self, key: &str, value: Bytes) -> Result<()> {
        let write = self.start_write(&mut self.records.lock(), key.to_owned(), value);
        write.await
    }

    /// Writes the claim, and with it some of the records that have been unacknowledged for long.
    pub async fn claim(&self, claim: Bytes) -> Result<()> {
        let writes: Vec<_> = {
            let mut records = self.records.lock();
            let mut due = records.due_for_rewrite();
            due.push((CLAIM_KEY.to_owned(), claim));
            let start = |(key, value)| self.start_write(&mut records, key, value);
            due.into_iter().map(start).collect()
        };
        within_lease_duration(try_join_all(writes)).await.map(drop)
    }

    /// Publishing under the lock keeps a rewrite from overtaking a newer value.
    fn start_write<'a>(
        &'a self,
        records: &mut HeldRecords,
        key: String,
        value: Bytes,
    ) -> impl Future<Output = Result<()>> + use<'a> {
        let (term, (done, came_back)) = (self.term, oneshot::channel());
        let record = StateRecord { key: key.clone(), term, value };
        let message = record.into_message();
        let id = message.id.clone().unwrap_or_default();
        let stored = (!self.is_released()).then(|| self.publisher.publish(message));
        records.writing.insert(id, (key, done));
        self.client.run(async move {
            stored.ok_or_else(BrokerError::not_holder)?.await?;
            let came_back = self.released.run_until_cancelled(came_back).await;
            came_back.and_then(|done| done.ok()).ok_or_else(BrokerError::not_holder)
        })
    }

    pub fn is_released(&self) -> bool {
        self.released.is_cancelled()
    }
}

impl HeldRecords {
    fn insert(&mut self, record: Option<StateRecord>, tag: u64) {
        self.obsolete.extend(self.table.insert(record, tag));
    }

    fn due_for_rewrite(&self) -> Vec<(String, Bytes)> {
        let busy: HashSet<_> = self.writing.values().map(|(key, _)| key).collect();
        let mut bytes = 0;
        self.table
            .due_for_rewrite()
            .filter(|record| record.key != CLAIM_KEY && !busy.contains(&record.key))
            .take_while(|record| {
                bytes += record.value.len() + RECORD_OVERHEAD;
                bytes <= MAX_REWRITE_BYTES
            })
            .map(|record| (record.key.clone(), record.value.clone()))
            .collect()
    }
}

async fn read_when_active(
    consumer: &mut ChannelConsumer,
    publisher: &ExchangePublisher,
) -> Result<HeldRecords> {
    // A queue that nobody has written to would never show who is active.
    publisher.publish(probe()).await?;
    let mut delivery = consumer.next().await?;
    // All that the predecessor held or wrote is delivered before this second probe.
    let end = probe();
    publisher.publish(end.clone()).await?;

    let mut records = HeldRecords::default();
    loop {
        let tag = delivery.delivery_tag;
        let message = wire::decode(delivery).message;
        records.insert(StateRecord::read(&message)?, tag);
        if message.id == end.id {
            return Ok(records);
        }
        delivery = within_lease_duration(consumer.next()).await?;
    }
}

/// If the queue has activated another consumer, this one's writes go there, and never come back.
async fn within_lease_duration<T>(echo: impl Future<Output = Result<T>>) -> Result<T> {
    let silent =
        |_| BrokerError::unavailable("the state queue did not answer within the lease's term");
    timeout(LEASE_DURATION, echo).await.map_err(silent)?
}
