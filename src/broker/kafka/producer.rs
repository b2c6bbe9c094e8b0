//! The session's writers, and the scout that asks about topics and offsets beside them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{DeliveryResult, Message as _};
use rdkafka::producer::{
    BaseRecord, Producer as _, ProducerContext, PurgeConfig, ThreadedProducer,
};
use tokio::sync::{RwLock, oneshot};
use tokio::time::sleep;

use super::client::{self, Context};
use super::failure::{classify, code_of};
use super::fence::Renewal;
use super::provision::find;
use super::record::Record;
use super::session::{ATTEMPT, FAILOVER, Handle, Session, off_runtime};
use super::topics::{Role, Topic, Topics};
use super::values::Term;
use crate::broker::{BrokerError, Result};

const LARGEST_BATCH: usize = 256 << 10;
/// A node serves one request of a connection at a time, and only five may be open on it. Each
/// partition keeps to one writer, and with that its order.
const WRITERS: usize = 2;
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// No node has answered for this long: the cluster is gone.
const SILENCE: Duration = Duration::from_secs(6);

pub type Client = Arc<Handle<ThreadedProducer<Context>>>;

/// For each partition, the offsets that it holds.
pub type Extent = BTreeMap<u32, Range<u64>>;

pub struct Producer {
    pub session: Arc<Session>,
    pub topics: Topics,
    limits: [usize; 6],
    pub scout: Client,
    pub tenure: Mutex<Tenure>,
    /// Shared by the saves of state that are on their way.
    pub saving: RwLock<()>,
    /// Sending holds the lock, so that nothing is queued after the purge.
    writers: Mutex<Vec<Client>>,
}

/// What the records of the lease's holder are marked with.
#[derive(Default)]
pub struct Tenure {
    pub term: Option<Term>,
    pub renewal: Option<Renewal>,
}

/// A client for questions. On the producer's connections they would queue behind writes, which
/// wait for as long as a dead replica counts as in sync.
pub async fn scout(session: &Arc<Session>) -> Result<Client> {
    // Nobody's open transaction may hide confirmed records from `extent`.
    client::open(session, &[], &[("isolation.level", "read_uncommitted")]).await
}

impl Producer {
    pub async fn open(session: &Arc<Session>, scout: Client, topics: Topics) -> Result<Arc<Self>> {
        let limits = topics
            .0
            .each_ref()
            .map(|topic| topic.limit(&session.config));
        let batch = limits.into_iter().fold(LARGEST_BATCH, usize::min);
        let request = limits.into_iter().fold(LARGEST_BATCH, usize::max);

        let tuning = [("linger.ms", "0"), ("queue.buffering.max.messages", "0")];
        let fixed = [
            ("acks", "all"),
            ("enable.idempotence", "true"),
            ("enable.gapless.guarantee", "true"),
            ("message.timeout.ms", "0"),
            ("batch.size", &batch.to_string()),
            ("message.max.bytes", &request.to_string()),
        ];
        let open = |_| async {
            let writer: Client = client::open(session, &tuning, &fixed).await?;
            // Also makes librdkafka ask for its producer id now, rather than after half a second.
            for role in Role::ALL {
                find(session, &writer, role, FAILOVER).await?;
            }
            Ok::<_, BrokerError>(writer)
        };
        let writers = try_join_all((0..WRITERS).map(open)).await?;
        Ok(Arc::new(Self {
            session: session.clone(),
            topics,
            limits,
            scout,
            tenure: Mutex::default(),
            saving: RwLock::default(),
            writers: Mutex::new(writers),
        }))
    }

    /// The largest batch that the topic of `role` takes.
    pub fn limit(&self, role: Role) -> usize {
        self.limits[role as usize]
    }

    pub fn renewal(&self) -> Option<Renewal> {
        self.tenure.lock().renewal
    }

    /// Queues the record now. The future gives its offset once it is confirmed.
    pub fn send(&self, role: Role, record: Record) -> impl Future<Output = Result<u64>> + use<> {
        self.send_at(role, record, None)
    }

    /// Like `send`, with a timestamp in place of this machine's time.
    pub fn send_at(
        &self,
        role: Role,
        record: Record,
        timestamp: Option<i64>,
    ) -> impl Future<Output = Result<u64>> + use<> {
        let writers = self.writers.lock();
        let open = (writers.get(record.partition as usize % WRITERS))
            .filter(|_| self.session.ending.check().is_ok());
        let report = open.map(|writer| enqueue(writer, &self.topics[role].name, record, timestamp));
        let session = self.session.clone();
        async move {
            if let Some(report) = report
                && let Ok(offset) = report.await
            {
                return Ok(offset);
            }
            Err(session.ending.ended().await)
        }
    }

    pub async fn extent(&self, role: Role) -> Result<Extent> {
        extent(&self.session, &self.scout, &self.topics[role]).await
    }

    /// Ends the session when the topics change or the cluster falls silent, and purges at its end.
    pub async fn supervise(self: Arc<Self>) {
        let watch = async {
            loop {
                sleep(LOOK_EVERY).await;
                if let Err(cause) = self.look().await {
                    return self.session.ending.end(cause);
                }
            }
        };
        tokio::select! {
            _ = watch => {}
            _ = self.session.ending.ended() => {}
        }
        let writers = std::mem::take(&mut *self.writers.lock());
        let purge = move || {
            for writer in &writers {
                writer.purge(PurgeConfig::default().queue().inflight());
            }
            Ok(())
        };
        off_runtime(purge).await.ok();
    }

    async fn look(&self) -> Result<()> {
        let fatal = (self.writers.lock().iter()).find_map(|writer| writer.client().fatal_error());
        if let Some((code, reason)) = fatal {
            return Err(classify(
                &KafkaError::Global(code),
                &format!("write ({reason})"),
            ));
        }
        for topic in &self.topics.0 {
            let change = match find(&self.session, &self.scout, topic.role, SILENCE).await? {
                None => "was deleted",
                Some(now) if now.partitions != topic.partitions => "has a new number of partitions",
                Some(_) => continue,
            };
            return Err(BrokerError::unavailable(format!(
                "topic {} {change}",
                topic.name
            )));
        }
        Ok(())
    }
}

pub async fn extent(session: &Arc<Session>, client: &Client, topic: &Topic) -> Result<Extent> {
    let (client, name, partitions) = (client.clone(), topic.name.clone(), topic.partitions);
    let request = move || {
        let of_partition = |partition: u32| {
            let (low, high) =
                (client.client()).fetch_watermarks(&name, partition.cast_signed(), ATTEMPT)?;
            let offsets = u64::try_from(low).ok().zip(u64::try_from(high).ok());
            let (low, high) = offsets.ok_or(KafkaError::MetadataFetch(Code::OffsetNotAvailable))?;
            Ok((partition, low.min(high)..high))
        };
        (0..partitions).map(of_partition).collect()
    };
    let action = format!("read the offsets of topic {}", topic.name);
    session.ask(&action, FAILOVER, request).await
}

/// The receiver gets the offset. If the write fails, it gets nothing and the session ends.
pub fn enqueue(
    client: &Client,
    topic: &str,
    record: Record,
    timestamp: Option<i64>,
) -> oneshot::Receiver<u64> {
    let (report, receiver) = oneshot::channel();
    let record = BaseRecord {
        topic,
        partition: Some(record.partition.cast_signed()),
        payload: record.value.as_deref(),
        key: record.key.as_deref(),
        timestamp,
        headers: record.headers,
        delivery_opaque: Box::new(report),
    };
    if let Err((error, _)) = client.send(record) {
        client.context().write_failed(&error, topic);
    }
    receiver
}

impl Context {
    fn write_failed(&self, error: &KafkaError, topic: &str) {
        let is_fenced = |role: Role| role.is_fenced() && role.topic(&self.0.config) == topic;
        let cause = match code_of(error) {
            // These follow from another failure, whose own report names the cause.
            Some(Code::PurgeQueue | Code::PurgeInflight | Code::Fatal) => return,
            // Nothing is wrong with the record, and an earlier attempt may have stored it.
            Some(Code::InvalidTimestamp) if Role::ALL.into_iter().any(is_fenced) => {
                BrokerError::unavailable(format!(
                    "a record came too late for the timestamp limit of topic {topic}; if this \
                     lasts, run `relay-bridge check` and compare the clocks of Kafka's nodes"
                ))
            }
            _ => classify(error, &format!("write to topic {topic}")),
        };
        self.0.ending.end(cause);
    }
}

impl ProducerContext for Context {
    type DeliveryOpaque = Box<oneshot::Sender<u64>>;

    fn delivery(&self, outcome: &DeliveryResult<'_>, report: Self::DeliveryOpaque) {
        match outcome {
            // A retry that Kafka recognises as a duplicate may be confirmed without an offset.
            Ok(record) => drop(report.send(record.offset().try_into().unwrap_or(0))),
            Err((error, record)) => self.write_failed(error, record.topic()),
        }
    }
}
