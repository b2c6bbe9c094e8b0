//! Counts, browses and removes the dead letters of a stream.

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::adapter::NatsBroker;
use super::client::NatsClient;
use super::log::{self, PulledMessages};
use super::provision::ResolvedStream;
use crate::broker::{Browser, DeadLetterStore, DeliveryTag, Detail, Result, Stored};
use crate::model::destination::Destination;

const CONCURRENT_DELETES: usize = 64;

#[async_trait]
impl DeadLetterStore for NatsBroker {
    async fn browse_dead_letters(&self, destination: &Destination) -> Result<Box<dyn Browser>> {
        let stream = self.stream(destination)?;
        let messages = log::read_all(&self.client, stream, Detail::Whole).await?;
        Ok(Box::new(NatsBrowser {
            client: self.client.clone(),
            stream: stream.name.clone(),
            messages,
        }))
    }

    async fn count_dead_letters(&self, destination: &Destination) -> Result<u64> {
        let ResolvedStream { name, subject, .. } = self.stream(destination)?;
        let (_, count) = self.client.api.state_and_count(name, subject).await?;
        Ok(count)
    }
}

struct NatsBrowser {
    client: NatsClient,
    stream: String,
    messages: PulledMessages,
}

#[async_trait]
impl Browser for NatsBrowser {
    async fn next(&mut self) -> Result<Option<(DeliveryTag, Stored)>> {
        let pulled = self.messages.try_next().await?;
        Ok(pulled.map(|pulled| (DeliveryTag(pulled.sequence), pulled.stored)))
    }

    async fn remove(&mut self, tags: &[DeliveryTag]) -> Result<()> {
        let delete = |DeliveryTag(sequence)| self.client.api.delete_message(&self.stream, sequence);
        let tags = stream::iter(tags.to_vec()).map(Ok);
        tags.try_for_each_concurrent(CONCURRENT_DELETES, delete).await
    }
}
