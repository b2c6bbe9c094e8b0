//! Blobs, as the messages of a quorum queue. A blob's id is its `message_id`.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryFutureExt};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::blob_search::{BlobSearch, Request, Wanted};
use super::client::AmqpClient;
use super::held_blobs::HeldBlobs;
use super::publisher::ExchangePublisher;
use crate::broker::{BlobAddress, BlobStore, BrokerError, Receipt, Result, with_deadline};
use crate::model::message::Message;

/// A renewal of the lease waits behind this much, since it uses the same connection.
const MAX_UNCONFIRMED_BYTES: usize = 2 * 1024 * 1024;

pub struct QueueBlobStore {
    client: Arc<AmqpClient>,
    publisher: Arc<ExchangePublisher>,
    unconfirmed_bytes: Semaphore,
    requests: mpsc::UnboundedSender<Request>,
    closed: CancellationToken,
}

impl QueueBlobStore {
    pub async fn open(
        client: &Arc<AmqpClient>,
        publisher: &Arc<ExchangePublisher>,
        queue: &str,
    ) -> Result<Self> {
        // On the lease's connection, so that a leader that is lost gives up both together.
        let channel = client.publishing.channel().await?;
        let held = HeldBlobs::new(channel, queue)?;
        let (requests, received) = mpsc::unbounded_channel();
        let closed = CancellationToken::new();
        client.latch.spawn(BlobSearch::new(held).serve(received, closed.clone()));
        Ok(Self {
            client: Arc::clone(client),
            publisher: Arc::clone(publisher),
            unconfirmed_bytes: Semaphore::new(MAX_UNCONFIRMED_BYTES),
            requests,
            closed,
        })
    }

    fn search<T, F: FnOnce(oneshot::Sender<T>) -> Wanted>(
        &self,
        wanted: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (answer, answered) = oneshot::channel();
        self.requests.send(Request::Search(wanted(answer))).ok();
        let client = Arc::clone(&self.client);
        // A search that outlives the store ends with the session, and must not be what ends it.
        let answered = answered.or_else(|_| std::future::pending());
        async move { client.run(answered).await }
    }
}

impl Drop for QueueBlobStore {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}

#[async_trait]
impl BlobStore for QueueBlobStore {
    async fn put(&self, id: &str, body: Bytes) -> Result<(u64, Receipt)> {
        let share = body.len().min(MAX_UNCONFIRMED_BYTES) as u32;
        let permit = self.unconfirmed_bytes.acquire_many(share).await;
        let _permit = permit.map_err(BrokerError::unavailable)?;
        let message = Message { id: Some(id.to_owned()), body, ..Message::default() };
        let receipt = match with_deadline(self.publisher.publish(message)).await {
            // Otherwise each of the waiting calls would take its own ten seconds to fail.
            Err(cause @ BrokerError::Unavailable(_)) => return Err(self.client.latch.fail(cause)),
            outcome => outcome?,
        };
        self.requests.send(Request::TakeNew).ok();
        Ok((0, receipt))
    }

    async fn get(&self, address: &BlobAddress) -> Result<Option<Bytes>> {
        self.search(|answer| Wanted::Body(address.id.clone(), answer)).await?
    }

    async fn remove(&self, address: &BlobAddress) -> Result<()> {
        self.search(|answer| Wanted::Removal(address.id.clone(), answer)).await
    }

    fn list(&self) -> BoxStream<'static, Result<BlobAddress>> {
        let address = |id| Ok(BlobAddress { id, offset: 0 });
        let ids = self.search(Wanted::AllIds);
        ids.map_ok(move |ids| stream::iter(ids).map(address)).try_flatten_stream().boxed()
    }

    async fn close(&self) {
        self.closed.cancel();
        self.requests.closed().await;
    }
}
