//! Fails the connection when a topic changes or the cluster stops answering.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::metadata::MetadataClient;
use super::producer::KafkaProducer;
use super::topic::Topics;
use crate::broker::{BrokerError, Result};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// If no node answers for this long, the cluster counts as gone.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(6);

/// Runs until the connection fails for any reason, and then purges the producer.
pub async fn run(metadata: MetadataClient, producer: Arc<KafkaProducer>, topics: Arc<Topics>) {
    let latch = &producer.context.latch;
    let Err(cause) = latch.guard(watch(&metadata, &producer, &topics)).await;
    latch.fail(cause);
    producer.purge().await;
}

async fn watch(
    metadata: &MetadataClient,
    producer: &KafkaProducer,
    topics: &Topics,
) -> Result<Infallible> {
    loop {
        sleep(CHECK_INTERVAL).await;
        producer.check_fatal_error()?;
        for topic in topics.iter() {
            let change = match metadata.find_topic(&topic.name, ANSWER_TIMEOUT).await? {
                Some(now) if now.partitions == topic.layout.partitions => continue,
                Some(_) => "has a new number of partitions",
                None => "was deleted",
            };
            let cause = format!("topic {} {change}", topic.name);
            return Err(BrokerError::Unavailable(cause));
        }
    }
}
