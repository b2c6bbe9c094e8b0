//! Keeps a new leader from redoing commands that its predecessor finished.
//!
//! A command is finished when its result is stored, and each result names its command's place.
//! So a leader reads the results back, from a mark before which every command was acknowledged.
//! If the commands' log has gone back, acknowledged ones come again, and it reads all the results.

use std::collections::HashSet;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tracing::warn;

use super::identity::{Identity, Place};
use crate::broker::Destination::{Commands, Results};
use crate::broker::{Bookmark, Detail, Mark, Moment, Result};
use crate::term::Term;

pub const PLACE_HEADER: &str = "bridge-command";
const CHECKPOINT: &str = "finished";
/// What state without a checkpoint has in its place: a mark in the results.
const MARK: &str = "results";
const MOVE_MARK_EVERY: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Checkpoint {
    results: Bookmark,
    /// The floor. Every result before the bookmark is that of a command before this.
    commands: Mark,
}

pub struct Finished(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// Have a result, and may be delivered again. A place would not do: producers choose Kafka's
    /// timestamps, so a new command can get a lost one's.
    inherited: HashSet<Identity>,
    /// Commands before this mark and this time may be finished ones whose results have expired.
    expired: Option<(Mark, Timestamp)>,
    /// Past every command that may have a result.
    reach: Mark,
}

/// Moves the saved checkpoint forward.
pub struct Marker {
    /// The end of the results, to be saved once the commands' floor reaches the mark.
    candidate: Option<(Bookmark, Mark)>,
    /// In the results; `None` if the checkpoint is out of date even where they have not grown.
    saved: Option<Mark>,
    tried_at: Instant,
}

impl Finished {
    /// `floor` is where the subscription starts.
    pub async fn read_back(term: &Term, floor: &Mark) -> Result<(Self, Marker)> {
        let session = &term.session;
        let end = Bookmark::at_end(session, Results).await?;
        let commands_end = session.mark(Commands, Moment::End).await?;
        let checkpoint = Checkpoint::load(term, &end, floor).await?;
        let went_back = !floor.reaches(&checkpoint.commands);
        let from = if went_back {
            warn!("the commands' log has gone back; reading all results to see what is finished");
            session.mark(Results, Moment::Start).await?
        } else {
            (checkpoint.results.locate(session, Results, &end.mark)).await?
        };

        let (mut known, mut oldest) = (Known::default(), checkpoint.results.time);
        let read = session.read(Results, (&from, &end.mark), Detail::Headers, |result| {
            let Some(place) = result.message.header(PLACE_HEADER).and_then(Place::read) else {
                return;
            };
            oldest = oldest.min(result.time.unwrap_or(oldest));
            let partition = place.position.partition;
            if (floor.offset(partition)..commands_end.offset(partition))
                .contains(&place.position.offset)
            {
                known.reach.pass(place.position);
                let identity = result.message.id.and_then(|id| Identity::try_from(id).ok());
                known.inherited.extend(identity);
            }
        });
        read.await?;

        let is_current = !went_back && from == checkpoint.results.mark;
        if went_back {
            // The old checkpoint stays until all of these are past, for a successor's sake.
            for (&partition, &end) in &commands_end.0 {
                let reach = known.reach.0.entry(partition).or_default();
                *reach = checkpoint.commands.offset(partition).min(end).max(*reach);
            }
            let some_expired = from.0.values().any(|&start| start > 1);
            known.expired = some_expired.then_some((checkpoint.commands, oldest));
        }
        let marker = Marker {
            candidate: None,
            saved: is_current.then_some(from),
            tried_at: Instant::now(),
        };
        Ok((Self(Mutex::new(known)), marker))
    }

    /// Notes a delivery, and says whether it has a result already.
    pub fn has_result(&self, place: Place, identity: Identity) -> bool {
        let mut known = self.0.lock();
        known.reach.pass(place.position);
        known.inherited.remove(&identity)
    }

    /// A new command can look the same, so this is no reason to pass one over.
    pub fn may_have_had_result(&self, place: Place) -> bool {
        self.0.lock().expired.as_ref().is_some_and(|(floor, time)| {
            place.position.offset < floor.offset(place.position.partition)
                && (1..time.as_millisecond()).contains(&place.unix_ms)
        })
    }
}

impl Checkpoint {
    async fn load(term: &Term, end: &Bookmark, floor: &Mark) -> Result<Self> {
        if let Some(saved) = term.state.get(CHECKPOINT)? {
            return Ok(saved);
        }
        let mark: Option<Mark> = term.state.get(MARK)?;
        let first = Self {
            results: Bookmark {
                mark: mark.as_ref().unwrap_or(&end.mark).within(&end.mark),
                time: end.time,
            },
            commands: floor.clone(),
        };
        if term.session.broker().log().is_some() {
            term.state.put(CHECKPOINT, &first).await?;
        }
        Ok(first)
    }
}

impl Marker {
    /// Called with each new floor. `last` skips the wait, for a leader that is about to hand over.
    pub async fn advance(
        &mut self,
        term: &Term,
        finished: &Finished,
        floor: &Mark,
        last: bool,
    ) -> Result<()> {
        self.save_if_passed(term, finished, floor).await?;
        if self.candidate.is_none() && (last || self.tried_at.elapsed() >= MOVE_MARK_EVERY) {
            let results = Bookmark::at_end(&term.session, Results).await?;
            self.candidate = Some((results, finished.0.lock().reach.clone()));
            self.tried_at = Instant::now();
            self.save_if_passed(term, finished, floor).await?;
        }
        Ok(())
    }

    async fn save_if_passed(
        &mut self,
        term: &Term,
        finished: &Finished,
        floor: &Mark,
    ) -> Result<()> {
        let Some((results, _)) = self.candidate.take_if(|(_, reach)| floor.reaches(reach)) else {
            return Ok(());
        };
        // A broker that removes what is acknowledged has delivered only some of these again.
        finished.0.lock().inherited = HashSet::new();
        if self.saved.as_ref() != Some(&results.mark) {
            let commands = floor.clone();
            let checkpoint = Checkpoint { results, commands };
            term.state.put(CHECKPOINT, &checkpoint).await?;
            self.saved = Some(checkpoint.results.mark);
        }
        Ok(())
    }
}
