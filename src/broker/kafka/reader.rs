//! A consumer that is told its partitions and offsets, and joins no group.

use std::sync::Arc;

use futures_util::FutureExt;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Offset, TopicPartitionList};
use tokio::task::coop::consume_budget;

use super::client::{self, Context, group_id};
use super::failure::{classify, code_of, is_unanswered};
use super::session::{ATTEMPT, FAILOVER, Handle, Session};
use super::topics::{Role, Topic};
use crate::broker::{Mark, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Reads a range as fast as it can.
    Scan,
    /// Waits for new records.
    Follow,
    /// Waits for new records, and commits.
    Consume,
}

pub enum Next<'a> {
    Record(BorrowedMessage<'a>),
    /// This partition has nothing more for now.
    End(u32),
}

#[derive(Clone)]
pub struct Reader {
    session: Arc<Session>,
    consumer: Arc<Handle<StreamConsumer<Context>>>,
    topic: String,
    purpose: Purpose,
}

impl Reader {
    pub async fn open(session: &Arc<Session>, topic: &Topic, purpose: Purpose) -> Result<Self> {
        let scan = purpose == Purpose::Scan;
        let tuning = [
            (
                "queued.max.messages.kbytes",
                if scan { "2048" } else { "512" },
            ),
            ("queued.min.messages", if scan { "4000" } else { "2000" }),
            ("fetch.max.bytes", if scan { "1048576" } else { "262144" }),
            // How often a full queue is looked at; the default of a second would starve the reader.
            ("fetch.queue.backoff.ms", if scan { "1" } else { "10" }),
            ("fetch.wait.max.ms", if scan { "50" } else { "500" }),
            ("fetch.error.backoff.ms", "50"),
            // How long a commit waits for a coordinator.
            ("session.timeout.ms", "6000"),
        ];
        // librdkafka would carry its offset into a topic that is recreated within this time.
        let no_grace = [("topic.metadata.propagation.max.ms", "0")];
        let no_grace = &no_grace[..usize::from(purpose == Purpose::Consume)];
        let users_write = topic.role == Role::Commands && !scan;
        let fixed = [
            // librdkafka assigns partitions only to a consumer that has a group id.
            ("group.id", &*group_id(&session.config)),
            ("group.protocol", "classic"),
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            ("enable.partition.eof", "true"),
            // An offset that vanishes under a follower means a recreated or truncated topic.
            ("auto.offset.reset", if scan { "earliest" } else { "error" }),
            (
                "isolation.level",
                if users_write {
                    "read_committed"
                } else {
                    "read_uncommitted"
                },
            ),
            // Limits requests only, but may not exceed `fetch.max.bytes`.
            ("message.max.bytes", "65536"),
        ];
        let reader = Self {
            session: session.clone(),
            consumer: client::open(session, &tuning, &[&fixed, no_grace].concat()).await?,
            topic: topic.name.clone(),
            purpose,
        };
        // The first event is the request for an OAuth token, without which nothing connects.
        reader.consumer.recv().now_or_never();
        // Learning the leaders now spares the first fetch a wait for librdkafka's timers.
        let locate = |consumer: &StreamConsumer<Context>, topic: &str| {
            consumer.fetch_metadata(Some(topic), ATTEMPT).map(drop)
        };
        reader.ask(locate).await?;
        Ok(reader)
    }

    pub async fn start_at(&self, from: &Mark) -> Result<()> {
        let from = from.clone();
        self.ask(move |consumer, topic| consumer.assign(&list(topic, &from)?))
            .await
    }

    pub async fn pause(&self, partition: u32) -> Result<()> {
        let one = Mark([(partition, 0)].into());
        self.ask(move |consumer, topic| consumer.pause(&list(topic, &one)?))
            .await
    }

    /// The offset after the last record or transaction marker that was read.
    pub fn position(&self, partition: u32) -> u64 {
        let positions = self.consumer.position().map(|all| offsets(&all));
        positions.map_or(0, |mark| mark.offset(partition))
    }

    /// Cancel-safe.
    pub async fn next(&self) -> Result<Next<'_>> {
        loop {
            // A backlog is always ready, and would otherwise keep the runtime to itself.
            consume_budget().await;
            let receive = async { Ok(self.consumer.recv().await) };
            match self.session.ending.guard(receive).await? {
                Ok(record) => return Ok(Next::Record(record)),
                Err(KafkaError::PartitionEOF(partition)) => {
                    return Ok(Next::End(partition.unsigned_abs()));
                }
                Err(error) if self.passes(&error) => {}
                Err(error) => return Err(classify(&error, &self.action(&error))),
            }
        }
    }

    /// Whether librdkafka gets over `error` by itself, as long as some node is left.
    fn passes(&self, error: &KafkaError) -> bool {
        match code_of(error) {
            Some(Code::GroupAuthorizationFailed) => self.purpose != Purpose::Consume,
            Some(
                Code::SSL
                | Code::Authentication
                | Code::NotCoordinator
                | Code::CoordinatorNotAvailable
                | Code::CoordinatorLoadInProgress,
            ) => true,
            _ => is_unanswered(error),
        }
    }

    fn action(&self, error: &KafkaError) -> String {
        match code_of(error) {
            Some(Code::GroupAuthorizationFailed) => self.group_action(),
            _ => format!("read topic {}", self.topic),
        }
    }

    fn group_action(&self) -> String {
        let group = group_id(&self.session.config);
        format!("read topic {} as group {group}", self.topic)
    }

    pub async fn ask<T: Send + 'static>(
        &self,
        request: impl Fn(&StreamConsumer<Context>, &str) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let (consumer, topic) = (self.consumer.clone(), self.topic.clone());
        let action = match self.purpose {
            Purpose::Consume => self.group_action(),
            Purpose::Scan | Purpose::Follow => format!("read topic {topic}"),
        };
        self.session
            .ask(&action, FAILOVER, move || request(&consumer, &topic))
            .await
    }

    /// The group's offsets for the partitions of `wanted`. Only before `start_at`.
    pub async fn committed(&self, wanted: &Mark) -> Result<TopicPartitionList> {
        let wanted = wanted.clone();
        let request = self.ask(move |consumer, topic| {
            let committed = consumer.committed_offsets(list(topic, &wanted)?, ATTEMPT)?;
            checked(&committed).and(Ok(committed))
        });
        // A refusal to name the group's coordinator arrives among the records.
        let refusal = async {
            loop {
                self.next().await?;
            }
        };
        tokio::select! {
            committed = request => committed,
            refusal = refusal => refusal,
        }
    }
}

pub fn list(topic: &str, mark: &Mark) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in &mark.0 {
        let offset = Offset::Offset(offset.cast_signed());
        list.add_partition_offset(topic, partition.cast_signed(), offset)?;
    }
    Ok(list)
}

/// The offsets of an answer, unless it has an error for any partition.
pub fn checked(list: &TopicPartitionList) -> KafkaResult<Mark> {
    list.elements().iter().try_for_each(|each| each.error())?;
    Ok(offsets(list))
}

/// Leaves out the partitions that have no offset.
fn offsets(list: &TopicPartitionList) -> Mark {
    let known = list
        .elements()
        .into_iter()
        .filter_map(|each| match each.offset() {
            Offset::Offset(offset) => {
                Some((each.partition().unsigned_abs(), offset.unsigned_abs()))
            }
            _ => None,
        });
    Mark(known.collect())
}
