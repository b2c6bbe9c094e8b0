//! Makes the broker confirm what is finished or parked, and then forgets what that makes needless.

use tokio_util::sync::CancellationToken;

use super::backlog::{Parker, Recovery};
use super::executor::Executor;
use super::finished_commands::ResultsCheckpointer;
use crate::broker::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    Routine,
    /// The journal's batch is acknowledged too.
    EndOfBatch,
    Handover,
}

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
            let occasion = tokio::select! {
                biased;
                () = drained.cancelled() => return self.commit(Occasion::Handover).await,
                () = self.parker.due() => {
                    self.park().await?;
                    Occasion::EndOfBatch
                }
                () = journal.due() => Occasion::EndOfBatch,
                _ = commits.due(drained) => Occasion::Routine,
                () = self.checkpointer.due(self.executor.backlog.has_pages()) => Occasion::Routine,
            };
            self.commit(occasion).await?;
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

    async fn commit(&mut self, occasion: Occasion) -> Result<()> {
        let Executor { term, journal, commits, in_flight, backlog, finished, .. } = self.executor;
        let has_seen_every_copy = self.recovery.has_seen_every_copy();
        let requests = in_flight.take_finished();
        if occasion != Occasion::Routine || has_seen_every_copy {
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
        let is_last = occasion == Occasion::Handover;
        self.checkpointer.advance(term, (finished, backlog), &committed, is_last).await
    }
}
