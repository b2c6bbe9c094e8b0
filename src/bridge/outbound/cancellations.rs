//! Stores the results of cancelled commands, a few pages at a time.

use futures_util::future::try_join_all;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::sync::Mutex;

use super::command_record::CommandNumber;
use super::executor::Executor;
use super::job::Job;
use crate::broker::Result;

const PAGES_AT_ONCE: usize = 4;

#[derive(Default)]
pub struct CancelledResults {
    /// However many cancels there are, they share one bound on memory.
    storing: Mutex<()>,
}

impl CancelledResults {
    /// For all that have been cancelled so far. If the term is stopped, the next leader goes on.
    pub async fn store(&self, executor: &Executor) -> Result<()> {
        let (_storing, backlog) = (self.storing.lock().await, &executor.backlog);
        let numbers = backlog.take_cancelled();
        if numbers.is_empty() {
            return Ok(());
        }
        // A result must not say `cancelled` while a crash could still bring its command back.
        backlog.save_cancellations().await;
        let pages = Vec::from_iter(numbers.chunk_by(|&a, &b| backlog.share_a_page(a, b)));
        let pages = stream::iter(pages).take_until(executor.term.stop.cancelled()).map(Ok);
        pages
            .try_for_each_concurrent(PAGES_AT_ONCE, |page| store_page(executor, page))
            .boxed()
            .await
    }
}

async fn store_page(executor: &Executor, numbers: &[CommandNumber]) -> Result<()> {
    let store = |&number| async move {
        let Some(record) = executor.backlog.record(number).await? else {
            return Ok(());
        };
        let job = Job::new(number, record);
        executor.finish(&job, executor.cancelled(&job)).await
    };
    try_join_all(numbers.iter().map(store)).await.map(drop)
}
