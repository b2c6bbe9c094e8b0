//! Keeps a new leader from redoing commands that its predecessor finished.
//!
//! A command is finished when its result is stored, and each result names its command's position.
//! So a leader reads the results back, from a checkpoint before which every command was acknowledged,
//! or marked as finished in its page.
//! If the commands' log has gone back, acknowledged ones come again, and it reads all the results.

use std::collections::HashSet;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::warn;

use super::backlog::Backlog;
use super::command_identity::{CommandIdentity, LogPosition};
use crate::bridge::bookmark::{Bookmark, saved_offsets};
use crate::bridge::term::Term;
use crate::broker::{Detail, Offsets, Position, Receipt, Result, SeekPosition};

pub const POSITION_HEADER: &str = "bridge-command";
const CHECKPOINT: &str = "finished";
/// Release 0.1.0 saved only the results' offsets, under this key.
const RESULT_OFFSETS: &str = "results";
const CHECKPOINT_EVERY: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Checkpoint {
    results: Bookmark,
    /// The committed offsets. Every result before the bookmark is that of a command before this.
    commands: Offsets,
}

pub struct FinishedCommands {
    known: Mutex<Known>,
    /// Covers the results that were read back.
    receipt: Receipt,
}

#[derive(Default)]
struct Known {
    /// The commands that have a result, and may be delivered again. A position would not do:
    /// producers choose Kafka's timestamps, so a new command can get a lost one's.
    inherited: HashSet<CommandIdentity>,
    /// Commands before these offsets and this time may be finished ones whose results have expired.
    expired: Option<(Offsets, Timestamp)>,
    /// Past every command that may have a result.
    results_until: Offsets,
    /// The results that began to be stored since the last candidate, until their commands are marked.
    storing: TaskTracker,
}

/// The end of the results, and what must have happened before it is saved.
struct Candidate {
    results: Bookmark,
    /// The commands must be committed up to these offsets.
    committed: Offsets,
    storing: TaskTracker,
}

/// Moves the saved checkpoint forward.
pub struct ResultsCheckpointer {
    candidate: Option<Candidate>,
    /// The results' offsets in the saved checkpoint. `None` forces the next save.
    saved: Option<Offsets>,
    tried_at: Instant,
}

impl FinishedCommands {
    /// `committed` is where the subscription starts.
    pub async fn read_back(
        term: &Term,
        committed: &Offsets,
        has_parked: bool,
    ) -> Result<(Self, ResultsCheckpointer)> {
        let session = &term.session;
        let (commands, results) = (&term.destinations().commands, &term.destinations().results);
        let end = Bookmark::at_end(session, results).await?;
        let commands_end = session.offsets(commands, SeekPosition::End).await?;
        let checkpoint = Checkpoint::load(term, &end, committed).await?;
        let went_back = !committed.reaches(&checkpoint.commands);
        let since_checkpoint = checkpoint.results.locate(session, results, &end.offsets).await?;
        let from = if went_back {
            warn!("the commands' log has gone back; reading all results to see what is finished");
            session.offsets(results, SeekPosition::Start).await?
        } else {
            since_checkpoint.clone()
        };

        let (mut known, mut oldest) = (Known::default(), checkpoint.results.time);
        let read = session.read(results, (&from, &end.offsets), Detail::Headers, |result| {
            let Some(log_position) =
                result.message.header(POSITION_HEADER).and_then(LogPosition::from_header)
            else {
                return;
            };
            oldest = oldest.min(result.time.unwrap_or(oldest));
            let partition = log_position.position.partition;
            let will_come_again = (committed.offset(partition)..commands_end.offset(partition))
                .contains(&log_position.position.offset);
            if will_come_again {
                known.results_until.advance_past(log_position.position);
            }
            let is_new = |at: Position| at.offset >= since_checkpoint.offset(at.partition);
            if will_come_again || has_parked && result.position.is_some_and(is_new) {
                let identity = result.message.id.and_then(|id| CommandIdentity::try_from(id).ok());
                known.inherited.extend(identity);
            }
        });
        read.await?;

        let is_current = !went_back && from == checkpoint.results.offsets;
        if went_back {
            // The old checkpoint stays until all of these are past, for a successor's sake.
            for (&partition, &end) in &commands_end.0 {
                let results_until = known.results_until.0.entry(partition).or_default();
                *results_until = checkpoint.commands.offset(partition).min(end).max(*results_until);
            }
            let some_expired = from.0.values().any(|&start| start > 1);
            known.expired = some_expired.then_some((checkpoint.commands, oldest));
        }
        let checkpointer = ResultsCheckpointer {
            candidate: None,
            saved: is_current.then_some(from),
            tried_at: Instant::now(),
        };
        let (known, receipt) = (Mutex::new(known), term.state.receipt());
        Ok((Self { known, receipt }, checkpointer))
    }

    /// Notes a delivery. `Some` if it has a result already.
    pub fn result_of(
        &self,
        log_position: LogPosition,
        identity: CommandIdentity,
    ) -> Option<Receipt> {
        let mut known = self.known.lock();
        known.results_until.advance_past(log_position.position);
        known.inherited.remove(&identity).then_some(self.receipt)
    }

    /// Whether a parked command has a result.
    pub fn take_result(&self, identity: CommandIdentity) -> bool {
        self.known.lock().inherited.remove(&identity)
    }

    /// Hold it from before a result is stored until its command is marked as finished.
    pub fn storing(&self) -> TaskTrackerToken {
        self.known.lock().storing.token()
    }

    /// Whether the command may be one whose result has expired. A new command can look the same, so
    /// this is no reason to skip it.
    pub fn may_have_had_result(&self, log_position: LogPosition) -> bool {
        self.known.lock().expired.as_ref().is_some_and(|(committed, time)| {
            log_position.position.offset < committed.offset(log_position.position.partition)
                && (1..time.as_millisecond()).contains(&log_position.unix_ms)
        })
    }
}

impl Checkpoint {
    async fn load(term: &Term, end: &Bookmark, committed: &Offsets) -> Result<Self> {
        if let Some(saved) = term.state.get(CHECKPOINT)? {
            return Ok(saved);
        }
        let saved = saved_offsets(&term.state, RESULT_OFFSETS, &end.offsets)?;
        let first = Self {
            results: Bookmark {
                offsets: saved.unwrap_or_else(|| end.offsets.clone()),
                time: end.time,
            },
            commands: committed.clone(),
        };
        if term.session.has_log() {
            term.state.put(CHECKPOINT, &first).await?;
        }
        Ok(first)
    }
}

impl ResultsCheckpointer {
    /// Parked commands finish without a commit, so while there are any, time has to call for one.
    pub async fn due(&self, has_parked: bool) {
        match has_parked {
            true => sleep(CHECKPOINT_EVERY).await,
            false => std::future::pending().await,
        }
    }

    /// Called with each commit. `last` skips the wait, for a leader that is about to hand over.
    pub async fn advance(
        &mut self,
        term: &Term,
        (finished, backlog): (&FinishedCommands, &Backlog),
        committed: &Offsets,
        last: bool,
    ) -> Result<()> {
        self.save_if_passed(term, (finished, backlog), committed).await?;
        if self.candidate.is_none() && (last || self.tried_at.elapsed() >= CHECKPOINT_EVERY) {
            let results = Bookmark::at_end(&term.session, &term.destinations().results).await?;
            self.candidate = Some({
                let mut known = finished.known.lock();
                let storing = std::mem::take(&mut known.storing);
                Candidate { results, committed: known.results_until.clone(), storing }
            });
            self.tried_at = Instant::now();
            self.save_if_passed(term, (finished, backlog), committed).await?;
        }
        Ok(())
    }

    async fn save_if_passed(
        &mut self,
        term: &Term,
        (finished, backlog): (&FinishedCommands, &Backlog),
        committed: &Offsets,
    ) -> Result<()> {
        let has_passed =
            |it: &mut Candidate| committed.reaches(&it.committed) && it.storing.is_empty();
        let Some(Candidate { results, .. }) = self.candidate.take_if(has_passed) else {
            return Ok(());
        };
        // A broker that removes what is acknowledged has delivered only some of these again.
        finished.known.lock().inherited = HashSet::new();
        if self.saved.as_ref() != Some(&results.offsets) {
            backlog.save().await;
            let commands = committed.clone();
            let checkpoint = Checkpoint { results, commands };
            term.state.put(CHECKPOINT, &checkpoint).await?;
            self.saved = Some(checkpoint.results.offsets);
        }
        Ok(())
    }
}
