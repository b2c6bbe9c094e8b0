//! Blobs as messages of a stream. A blob's offset is its sequence.

use async_nats::jetstream::stream::RawMessage;
use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::Semaphore;

use super::client::NatsClient;
use super::provision::ResolvedStream;
use super::write_queue::stored_sequence;
use super::{api, log, wire};
use crate::broker::{BlobAddress, BlobStore, Detail, Receipt, Result, with_deadline};
use crate::model::message::Message;

/// Each reply holds a whole blob, so this bounds the memory that they take.
const CONCURRENT_FETCHES: usize = 4;

pub struct NatsBlobs {
    client: NatsClient,
    stream: ResolvedStream,
    fetches: Semaphore,
}

impl NatsBlobs {
    pub fn new(client: NatsClient, stream: ResolvedStream) -> Self {
        Self { client, stream, fetches: Semaphore::new(CONCURRENT_FETCHES) }
    }

    /// Compares the id too, because a recreated or restored stream uses sequences again.
    async fn find(&self, address: &BlobAddress) -> Result<Option<RawMessage>> {
        let _turn = self.fetches.acquire().await;
        let ResolvedStream { name, subject, .. } = &self.stream;
        let found = self.client.api.first_message(name, subject, address.offset).await?;
        let Some(found) = found.filter(|found| found.sequence == address.offset) else {
            return Ok(None);
        };
        let headers = api::decode(found.headers.as_deref().unwrap_or_default())?;
        Ok(wire::has_id(&headers, &address.id).then_some(found))
    }
}

#[async_trait]
impl BlobStore for NatsBlobs {
    async fn put(&self, id: &str, body: Bytes) -> Result<(u64, Receipt)> {
        let ResolvedStream { subject, id_scope, size_limit, .. } = &self.stream;
        let message = Message { id: Some(id.into()), body, ..Message::default() };
        let headers = wire::headers(&message, id_scope, *size_limit)?;
        let reply = self.client.writes.write(subject.clone(), Some(headers), message.body);
        Ok((stored_sequence(with_deadline(reply).await?)?, Receipt::confirmed()))
    }

    async fn get(&self, address: &BlobAddress) -> Result<Option<Bytes>> {
        let found = self.find(address).await?;
        found.map(|found| api::decode(&found.payload).map(Bytes::from)).transpose()
    }

    async fn remove(&self, address: &BlobAddress) -> Result<()> {
        if self.find(address).await?.is_none() {
            return Ok(());
        }
        self.client.api.delete_message(&self.stream.name, address.offset).await
    }

    fn list(&self) -> BoxStream<'static, Result<BlobAddress>> {
        let (client, stream) = (self.client.clone(), self.stream.clone());
        Box::pin(try_stream! {
            let mut messages = log::read_all(&client, &stream, Detail::Headers).await?;
            while let Some(pulled) = with_deadline(messages.try_next()).await? {
                if let Some(id) = pulled.stored.message.id {
                    yield BlobAddress { id, offset: pulled.sequence };
                }
            }
        })
    }
}
