//! Blobs in the in-memory broker: a topic's records, which count as removed once acknowledged.

use std::sync::Arc;

use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::link::WriteKind;
use super::session::LinkSession;
use super::topic::MemoryTopic;
use crate::broker::blobs::{BlobAddress, BlobStore};
use crate::broker::error::Result;
use crate::broker::receipt::Receipt;
use crate::broker::session::with_deadline;
use crate::model::destination::DestinationKind;
use crate::model::message::Message;

/// As on the real brokers, nothing stops a deposed leader's late writes.
pub struct MemoryBlobs {
    pub session: Arc<LinkSession>,
    pub topic: Arc<MemoryTopic>,
}

#[async_trait]
impl BlobStore for MemoryBlobs {
    async fn put(&self, id: &str, body: Bytes) -> Result<(u64, Receipt)> {
        let message = Message { id: Some(id.into()), body, ..Message::default() };
        MemoryTopic::check_size(&message)?;
        let topic = self.topic.clone();
        let append = move || Ok((topic.append(message), Receipt::confirmed()));
        let kind = WriteKind::Publish(DestinationKind::Backlog);
        with_deadline(self.session.write(kind, None, append)).await
    }

    async fn get(&self, address: &BlobAddress) -> Result<Option<Bytes>> {
        let find = || Ok(self.topic.find_blob(address).map(|(_, body)| body));
        with_deadline(self.session.read(find)).await
    }

    async fn remove(&self, address: &BlobAddress) -> Result<()> {
        let (topic, address) = (self.topic.clone(), address.clone());
        let remove = move || {
            if let Some((tag, _)) = topic.find_blob(&address) {
                topic.acknowledge(tag);
            }
            Ok(())
        };
        with_deadline(self.session.write(WriteKind::RemoveBlob, None, remove)).await
    }

    fn list(&self) -> BoxStream<'static, Result<BlobAddress>> {
        let (session, topic) = (self.session.clone(), self.topic.clone());
        self.session.latch.guard_stream(try_stream! {
            for (_, stored) in with_deadline(session.read(|| Ok(topic.unacknowledged()))).await? {
                let offset = stored.position.map_or(0, |at| at.offset);
                yield BlobAddress { id: stored.message.id.unwrap_or_default(), offset };
            }
        })
    }
}
