//! Connects to Kafka, and prepares its topics.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::{try_join, try_join_all};

use super::admin::{KafkaAdmin, find_or_create};
use super::context::{CloseOnDrop, FAILOVER_TIMEOUT, KafkaContext};
use super::metadata::MetadataClient;
use super::prepared::KafkaBroker;
use super::topic::{TopicSpec, Topics};
use super::{fence_upgrade, inspect, topic_warnings};
use crate::broker::{Check, Connection, Prepared, Result};
use crate::config::BrokerConfig;
use crate::model::destination::Destination;

const CONNECT_TIMEOUT: Duration = Duration::from_millis(4500);

struct KafkaConnection {
    metadata: MetadataClient,
    close_on_drop: CloseOnDrop,
}

pub async fn connect(config: &BrokerConfig) -> Result<Box<dyn Connection>> {
    let context = KafkaContext::new(config);
    let connection = KafkaConnection {
        close_on_drop: CloseOnDrop(context.latch.clone()),
        metadata: MetadataClient::open(&context).await?,
    };
    connection.metadata.ping(CONNECT_TIMEOUT).await?;
    Ok(Box::new(connection))
}

#[async_trait]
impl Connection for KafkaConnection {
    async fn inspect(&self, destinations: &[Destination]) -> Result<Vec<Check>> {
        inspect::inspect(&self.metadata, destinations).await
    }

    async fn prepare(self: Box<Self>, destinations: &[Destination]) -> Result<Prepared> {
        let mut topics = provision(&self.metadata, destinations).await?;
        fence_upgrade::begin(&self.metadata, &mut topics).await;
        let config = &self.metadata.context().config;
        let warnings =
            topics.iter().flat_map(|topic| topic_warnings::warnings(topic, config)).collect();
        let broker = KafkaBroker::start(self.metadata, destinations, topics, self.close_on_drop);
        Ok(Prepared { broker: broker.await?, warnings })
    }
}

async fn provision(metadata: &MetadataClient, destinations: &[Destination]) -> Result<Topics> {
    let context = metadata.context();
    let admin = KafkaAdmin::open(context).await?;
    let provide = |spec| find_or_create(metadata, admin.as_ref(), spec);
    let all = try_join(
        try_join_all(destinations.iter().map(TopicSpec::of).map(provide)),
        provide(TopicSpec::state(&context.config)),
    );
    let (destinations, state) = context.with_timeout(FAILOVER_TIMEOUT, all).await?;
    Ok(Topics { destinations, state })
}
