//! Asks Kafka about topics and their offsets.

use std::time::Duration;

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::Producer as _;

use super::client::{self, ProducerClient};
use super::connection_state::{ATTEMPT_TIMEOUT, FAILOVER_TIMEOUT, KafkaContext};
use super::offset_lists::OffsetRanges;
use super::topic::{Topic, TopicLayout};
use crate::broker::Result;

#[derive(Clone)]
pub struct MetadataClient(pub ProducerClient);

impl MetadataClient {
    /// Starts a client that does not write. On a producer's connections, requests would queue
    /// behind writes, which wait for as long as a dead replica counts as in sync.
    pub async fn open(context: &KafkaContext) -> Result<Self> {
        // Otherwise anyone's open transaction would hide confirmed records from `offset_ranges`.
        let fixed = [("isolation.level", "read_uncommitted")];
        client::open(context, &[], &fixed).await.map(Self)
    }

    pub fn context(&self) -> &KafkaContext {
        self.0.context()
    }

    /// Waits until a node answers.
    pub async fn ping(&self, timeout: Duration) -> Result<()> {
        // Any answer will do. Asking about one topic keeps it short.
        let (client, topic) = (self.0.clone(), self.context().config.state_name.clone());
        let call = move || client.client().fetch_metadata(Some(&topic), ATTEMPT_TIMEOUT).map(drop);
        self.context().request("connect", timeout, call).await
    }

    /// `None` if the topic does not exist.
    pub async fn find_topic(&self, name: &str, timeout: Duration) -> Result<Option<TopicLayout>> {
        let action = format!("describe topic {name}");
        let (client, name) = (self.0.clone(), name.to_owned());
        let call = move || {
            let metadata = client.client().fetch_metadata(Some(&name), ATTEMPT_TIMEOUT)?;
            let Some(topic) = metadata.topics().first() else {
                return Ok(None);
            };
            let partitions = topic.partitions();
            let replicas = partitions.iter().map(|each| each.replicas().len()).min();
            match (topic.error().map(Code::from), replicas) {
                (Some(Code::UnknownTopicOrPartition), _) => Ok(None),
                (None, Some(replicas)) => Ok(Some(TopicLayout {
                    partitions: partitions.len().try_into().unwrap_or(u32::MAX),
                    replicas,
                    cluster_nodes: metadata.brokers().len(),
                })),
                (code, _) => {
                    Err(KafkaError::MetadataFetch(code.unwrap_or(Code::LeaderNotAvailable)))
                }
            }
        };
        self.context().request(&action, timeout, call).await
    }

    /// The offsets that each partition holds.
    pub async fn offset_ranges(&self, topic: &Topic) -> Result<OffsetRanges> {
        let action = format!("read the offsets of topic {}", topic.name);
        let (client, name) = (self.0.clone(), topic.name.clone());
        let of_partition = move |partition: u32| {
            let (low, high) = client.client().fetch_watermarks(
                &name,
                partition.cast_signed(),
                ATTEMPT_TIMEOUT,
            )?;
            let offsets = u64::try_from(low).ok().zip(u64::try_from(high).ok());
            let (low, high) = offsets.ok_or(KafkaError::MetadataFetch(Code::OffsetNotAvailable))?;
            Ok((partition, low.min(high)..high))
        };
        let partitions = topic.layout.partitions;
        let call = move || (0..partitions).map(&of_partition).collect();
        self.context().request(&action, FAILOVER_TIMEOUT, call).await
    }
}
