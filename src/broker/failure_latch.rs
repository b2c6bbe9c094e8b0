//! Keeps a session's first failure, and wakes everything that waits on the session.

use std::sync::Arc;

use futures_util::stream::{BoxStream, Stream, StreamExt};
use tokio::sync::SetOnce;

use super::error::{BrokerError, Result};

#[derive(Clone, Default)]
pub struct FailureLatch(Arc<SetOnce<BrokerError>>);

impl FailureLatch {
    /// Ends the session, and returns the cause that came first.
    pub fn fail(&self, cause: BrokerError) -> BrokerError {
        self.0.set(cause.clone()).ok();
        self.0.get().cloned().unwrap_or(cause)
    }

    pub fn close(&self) -> BrokerError {
        self.fail(BrokerError::unavailable("the session was closed"))
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }

    pub async fn failed(&self) -> BrokerError {
        self.0.wait().await.clone()
    }

    /// Runs `call` for as long as the session lasts.
    pub async fn guard<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.check()?;
        tokio::select! {
            biased;
            outcome = call => outcome,
            cause = self.failed() => Err(cause),
        }
    }

    /// Runs `work` in the background for as long as the session lasts. Its failure ends the session.
    #[cfg(any(feature = "kafka", feature = "nats", feature = "rabbitmq"))]
    pub fn spawn(&self, work: impl Future<Output = Result<()>> + Send + 'static) {
        let latch = self.clone();
        tokio::spawn(async move { latch.guard(work).await.map_err(|cause| latch.fail(cause)) });
    }

    /// Yields `items` for as long as the session lasts, and stops after the first error.
    pub fn guard_stream<T: Send + 'static>(
        &self,
        items: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let latch = self.clone();
        Box::pin(async_stream::try_stream! {
            let mut items = std::pin::pin!(items);
            while let Some(item) = latch.guard(async { items.next().await.transpose() }).await? {
                yield item;
            }
        })
    }
}
