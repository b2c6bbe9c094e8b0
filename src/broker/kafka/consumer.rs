//! A consumer of one topic that is assigned its partitions and offsets, and joins no group.

use std::sync::Arc;

use futures_util::FutureExt;
use rdkafka::TopicPartitionList;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use tokio::task::coop::consume_budget;

use super::client::{self, ClientHandle, group_id};
use super::connection_state::{ATTEMPT_TIMEOUT, FAILOVER_TIMEOUT, KafkaContext};
use super::error::{classify, code_of, is_unreachable};
use super::offset_lists::{check_partitions, from_list, to_list};
use super::topic::{Topic, TopicKind};
use crate::broker::{Offsets, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadMode {
    /// Reads a range as fast as it can.
    Scan,
    /// Reads single records, mostly in order.
    Lookup,
    /// Waits for new records.
    Follow,
    /// Waits for new records, and commits offsets.
    Consume,
}

pub enum Fetched<'a> {
    Record(BorrowedMessage<'a>),
    /// This partition has nothing more for now.
    EndOfPartition(u32),
}

pub struct AssignedConsumer {
    pub context: KafkaContext,
    client: Arc<ClientHandle<StreamConsumer<KafkaContext>>>,
    topic: String,
    mode: ReadMode,
}

impl AssignedConsumer {
    pub async fn open(context: &KafkaContext, topic: &Topic, mode: ReadMode) -> Result<Self> {
        let is_scan = mode == ReadMode::Scan;
        let by_mode = |scan, lookup, otherwise| match mode {
            ReadMode::Scan => scan,
            ReadMode::Lookup => lookup,
            ReadMode::Follow | ReadMode::Consume => otherwise,
        };
        let defaults = [
            ("queued.max.messages.kbytes", by_mode("2048", "1024", "512")),
            ("queued.min.messages", by_mode("4000", "2000", "2000")),
            ("fetch.max.bytes", by_mode("1048576", "524288", "262144")),
            // The pause after the queue was full. The default of a second would starve the reader.
            ("fetch.queue.backoff.ms", by_mode("1", "5", "10")),
            // A seek has to wait for the fetch that is open.
            ("fetch.wait.max.ms", by_mode("50", "10", "500")),
            ("fetch.error.backoff.ms", "50"),
            // How long a commit waits for a coordinator.
            ("session.timeout.ms", "6000"),
        ];
        let isolation = match topic.kind {
            // Users write commands, and may do so in transactions.
            TopicKind::Commands if !is_scan => "read_committed",
            _ => "read_uncommitted",
        };
        let group = group_id(&context.config);
        let mut fixed = vec![
            // librdkafka assigns partitions only to a consumer that has a group id.
            ("group.id", group.as_str()),
            ("group.protocol", "classic"),
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            ("enable.partition.eof", "true"),
            // If a follower's offset vanishes, the topic was recreated or truncated.
            ("auto.offset.reset", by_mode("earliest", "earliest", "error")),
            ("isolation.level", isolation),
            // Limits only requests, but may not exceed `fetch.max.bytes`.
            ("message.max.bytes", "65536"),
        ];
        if mode == ReadMode::Consume {
            // librdkafka would carry its offset into a topic that is recreated within this time.
            fixed.push(("topic.metadata.propagation.max.ms", "0"));
        }
        let consumer = Self {
            context: context.clone(),
            client: client::open(context, &defaults, &fixed).await?,
            topic: topic.name.clone(),
            mode,
        };
        // The first event is the request for an OAuth token, without which nothing connects.
        consumer.client.recv().now_or_never();
        // Finding the partitions' leaders now spares the first fetch a wait for librdkafka's timers.
        let find_leaders = consumer
            .request(|client, topic| client.fetch_metadata(Some(topic), ATTEMPT_TIMEOUT).map(drop));
        find_leaders.await?;
        Ok(consumer)
    }

    pub async fn assign(&self, from: Offsets) -> Result<()> {
        self.request(move |client, topic| client.assign(&to_list(topic, &from)?)).await
    }

    pub async fn pause(&self, partition: u32) -> Result<()> {
        let one = Offsets([(partition, 0)].into());
        self.request(move |client, topic| client.pause(&to_list(topic, &one)?)).await
    }

    /// The offset after the last record or transaction marker that was read.
    pub fn position(&self, partition: u32) -> u64 {
        let positions = self.client.position();
        positions.map_or(0, |list| from_list(&list).offset(partition))
    }

    /// Cancel-safe.
    pub async fn next(&self) -> Result<Fetched<'_>> {
        loop {
            // A backlog is always ready, and would otherwise starve the other tasks.
            consume_budget().await;
            let receive = async { Ok(self.client.recv().await) };
            match self.context.latch.guard(receive).await? {
                Ok(record) => return Ok(Fetched::Record(record)),
                Err(KafkaError::PartitionEOF(partition)) => {
                    return Ok(Fetched::EndOfPartition(partition.unsigned_abs()));
                }
                Err(error) if self.can_ignore(&error) => {}
                Err(error) => {
                    let as_group = code_of(&error) == Some(Code::GroupAuthorizationFailed);
                    return Err(classify(&error, &self.action(as_group)));
                }
            }
        }
    }

    /// Whether reading goes on after `error`, as long as some node is left.
    fn can_ignore(&self, error: &KafkaError) -> bool {
        match code_of(error) {
            Some(Code::GroupAuthorizationFailed) => self.mode != ReadMode::Consume,
            Some(
                Code::SSL
                | Code::Authentication
                | Code::NotCoordinator
                | Code::CoordinatorNotAvailable
                | Code::CoordinatorLoadInProgress,
            ) => true,
            _ => is_unreachable(error),
        }
    }

    /// What the consumer is doing, for an error message.
    fn action(&self, as_group: bool) -> String {
        let (topic, group) = (&self.topic, group_id(&self.context.config));
        match as_group {
            true => format!("read topic {topic} as group {group}"),
            false => format!("read topic {topic}"),
        }
    }

    /// Like [`KafkaContext::request`]. `call` gets the client and the topic's name.
    pub async fn request<T: Send + 'static>(
        &self,
        call: impl Fn(&StreamConsumer<KafkaContext>, &str) -> KafkaResult<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let action = self.action(self.mode == ReadMode::Consume);
        let (client, topic) = (self.client.clone(), self.topic.clone());
        let call = move || call(&client, &topic);
        self.context.request(&action, FAILOVER_TIMEOUT, call).await
    }

    /// The group's offsets in the partitions that `partitions` lists. Call it only before `assign`.
    pub async fn group_offsets(&self, partitions: Offsets) -> Result<TopicPartitionList> {
        let request = self.request(move |client, topic| {
            let partitions = to_list(topic, &partitions)?;
            check_partitions(client.committed_offsets(partitions, ATTEMPT_TIMEOUT)?)
        });
        // If Kafka refuses to name the group's coordinator, that error arrives among the records.
        let refusal = async {
            loop {
                self.next().await?;
            }
        };
        tokio::select! {
            offsets = request => offsets,
            refusal = refusal => refusal,
        }
    }
}
