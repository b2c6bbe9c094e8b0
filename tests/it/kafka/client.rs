//! An ordinary Kafka client, which does what users and operators would.

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer, StreamConsumer};
use rdkafka::message::OwnedMessage;
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use relay_bridge::internals::config::BrokerConfig;

use crate::contract::testbed::soon;
use crate::support::{TEST_TIMEOUT, eventually};

pub struct Client(pub ClientConfig);

impl Client {
    pub fn of(config: &BrokerConfig) -> Self {
        let mut properties = ClientConfig::new();
        properties.set("bootstrap.servers", config.servers.join(","));
        Self(properties)
    }

    pub fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.0.create().unwrap()
    }

    pub fn consumer(&self, group: &str) -> BaseConsumer {
        self.0.clone().set("group.id", group).create().unwrap()
    }

    pub async fn create(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) {
        let mut new = NewTopic::new(topic, partitions, TopicReplication::Fixed(1));
        new.config = settings.into();
        let created = self.admin().create_topics([&new], &AdminOptions::new()).await;
        created.unwrap().remove(0).unwrap();
        eventually("the topic to appear", TEST_TIMEOUT, async || self.partitions(topic) > 0).await;
    }

    pub async fn delete(&self, topic: &str) {
        let deleted = self.admin().delete_topics(&[topic], &AdminOptions::new()).await;
        deleted.unwrap().remove(0).unwrap();
        eventually("the topic to go", TEST_TIMEOUT, async || self.partitions(topic) == 0).await;
    }

    pub fn partitions(&self, topic: &str) -> usize {
        let consumer: BaseConsumer = self.0.create().unwrap();
        let metadata = consumer.fetch_metadata(Some(topic), TEST_TIMEOUT).unwrap();
        metadata.topics()[0].partitions().len()
    }

    pub async fn send(&self, record: FutureRecord<'_, str, str>) {
        let producer: FutureProducer = self.0.create().unwrap();
        soon(producer.send(record, TEST_TIMEOUT)).await.unwrap();
    }

    /// The first `count` records, from any partitions.
    pub async fn read(&self, topic: &str, count: usize) -> Vec<OwnedMessage> {
        let consumer: StreamConsumer = self.0.clone().set("group.id", "tests").create().unwrap();
        let mut all = TopicPartitionList::new();
        all.add_partition_range(topic, 0, self.partitions(topic) as i32 - 1);
        all.set_all_offsets(Offset::Beginning).unwrap();
        consumer.assign(&all).unwrap();
        let mut records = Vec::new();
        while records.len() < count {
            records.push(soon(consumer.recv()).await.unwrap().detach());
        }
        records
    }
}
