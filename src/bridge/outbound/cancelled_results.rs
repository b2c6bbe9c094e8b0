//! Stores the results of cancelled commands, a few pages at a time.

use futures_util::future::try_join_all;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

use super::command_record::CommandNumber;
use super::executor::Executor;
use super::job::Job;
use crate::broker::Result;

const PAGES_AT_ONCE: usize = 4;

/// However many cancels there are, they share one bound on memory, and take turns.
pub struct CancelledResults {
    pages: Semaphore,
}

impl Default for CancelledResults {
    fn default() -> Self {
        Self { pages: Semaphore::new(PAGES_AT_ONCE) }
    }
}

impl CancelledResults {
    /// `numbers` are in order. If the term is stopped, the next leader goes on.
    pub async fn store(&self, executor: &Executor, numbers: &[CommandNumber]) -> Result<()> {
        // A result must not say `cancelled` while a crash could still bring its command back.
        executor.backlog.save_cancellations().await;
        let pages = Vec::from_iter(numbers.chunk_by(|&a, &b| executor.backlog.share_a_page(a, b)));
        let pages = stream::iter(pages).take_until(executor.term.stop.cancelled()).map(Ok);
        pages
            .try_for_each_concurrent(PAGES_AT_ONCE, |page| self.store_page(executor, page))
            .boxed()
            .await
    }

    async fn store_page(&self, executor: &Executor, numbers: &[CommandNumber]) -> Result<()> {
        let _permit = self.pages.acquire().await;
        let store = |&number| async move {
            let Some(record) = executor.backlog.record(number).await? else {
                return Ok(());
            };
            let job = Job::new(number, record);
            executor.finish(&job, executor.cancelled(&job)).await
        };
        try_join_all(numbers.iter().map(store)).await.map(drop)
    }
}
