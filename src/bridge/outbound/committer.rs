//! Makes the broker confirm what is finished or parked, and then forgets what that makes needless.

use tokio_util::sync::CancellationToken;

use super::backlog::{Parker, Recovery};
use super::executor::Executor;
use super::finished_commands::ResultsCheckpointer;
use crate::broker::Result;

pub struct Committer<'a> {
    executor: &'a Executor,
    recovery: &'a Recovery<'a>,
    parker: Parker<'a>,
    checkpointer: ResultsCheckpointer,
}

impl<'a> Committer<'a> {
    pub fn new(
        executor: &'a Executor,
        recovery: &'a Recovery<'a>,
        checkpointer: ResultsCheckpointer,
    ) -> Self {
        Self { executor, recovery, parker: Parker::new(&executor.backlog), checkpointer }
    }

    /// Runs until `drained`, and then commits what is left.
    pub async fn run(mut self, drained: &CancellationToken) -> Result<()> {
        let Executor { journal, commits, .. } = self.executor;
        loop {
            let ends_batch = tokio::select! {
                biased;
                () = drained.cancelled() => return self.commit(true, true).await,
                () = self.parker.due() => {
                    self.park().await?;
                    true
                }
                () = journal.due() => true,
                _ = commits.due(drained) => false,
                () = self.checkpointer.due(self.executor.backlog.has_pages()) => false,
            };
            self.commit(ends_batch, false).await?;
        }
    }

    async fn park(&mut self) -> Result<()> {
        let Executor { term, journal, commits, .. } = self.executor;
        // With no results to read back, a successor would repeat a finished command that is not
        // acknowledged, and do so after the later ones that are parked.
        let settle_finished = async {
            if !term.session.has_log() {
                journal.table.flush().await;
                commits.commit().await?;
            }
            Ok(())
        };
        for (handle, receipt) in self.parker.park(settle_finished).await? {
            journal.finish(commits, handle, receipt);
        }
        Ok(())
    }

    /// `ends_batch` acknowledges the journal's batch too, whether or not it is due.
    async fn commit(&mut self, ends_batch: bool, is_last: bool) -> Result<()> {
        let Executor { term, journal, commits, in_flight, backlog, finished, .. } = self.executor;
        let has_seen_every_copy = self.recovery.has_seen_every_copy();
        let requests = in_flight.take_finished();
        if ends_batch || has_seen_every_copy {
            journal.acknowledge(commits).await?;
        }
        let committed = commits.commit().await?;
        self.parker.note_commit();
        self.recovery.note_commit(&committed, has_seen_every_copy);
        // A successor may be given these commands again, until it can see that they are finished.
        if !requests.is_empty() {
            tokio::join!(biased; journal.table.flush(), backlog.save());
        }
        in_flight.remove(requests, &committed);
        self.checkpointer.advance(term, (finished, backlog), &committed, is_last).await
    }
}
