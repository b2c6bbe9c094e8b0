//! Keeps a new leader from redoing commands that its predecessor finished.
//!
//! A command is finished when its result is stored, and each result names its command's place.
//! So a leader reads the results back, from a mark before which every command was acknowledged.

use std::collections::HashSet;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::identity::Place;
use crate::broker::{Destination, Detail, Mark, Moment, Result};
use crate::term::Term;

pub const PLACE_HEADER: &str = "bridge-command";
const MARK: &str = "results";
const MOVE_MARK_EVERY: Duration = Duration::from_secs(5);

pub struct Finished(Mutex<Known>);

struct Known {
    /// Have a result, and may be delivered again.
    inherited: HashSet<Place>,
    /// Past every command that may have a result.
    reach: Mark,
}

/// Moves the saved mark forward.
pub struct Marker {
    /// A mark in the results, to be saved once the commands' floor reaches the other.
    candidate: Option<(Mark, Mark)>,
    saved: Mark,
    tried_at: Instant,
}

impl Finished {
    /// `floor` is where the subscription starts.
    pub async fn read_back(term: &Term, floor: &Mark) -> Result<(Self, Marker)> {
        let Term { session, state, .. } = term;
        let end = session.mark(Destination::Results, Moment::End).await?;
        let stored: Option<Mark> = state.get(MARK)?;
        let saved = stored
            .as_ref()
            .map_or_else(|| end.clone(), |mark| mark.within(&end));
        if stored.unwrap_or_default() != saved {
            state.put(MARK, &saved).await?;
        }

        let commands_end = session.mark(Destination::Commands, Moment::End).await?;
        let (mut inherited, mut reach) = (HashSet::new(), Mark::default());
        let read = session.read(
            Destination::Results,
            (&saved, &end),
            Detail::Headers,
            |result| {
                let Some(place) = result.message.header(PLACE_HEADER).and_then(Place::read) else {
                    return;
                };
                let partition = place.position.partition;
                if (floor.offset(partition)..commands_end.offset(partition))
                    .contains(&place.position.offset)
                {
                    reach.pass(place.position);
                    inherited.insert(place);
                }
            },
        );
        read.await?;
        let marker = Marker {
            candidate: None,
            saved,
            tried_at: Instant::now(),
        };
        Ok((Self(Mutex::new(Known { inherited, reach })), marker))
    }

    /// Notes a delivery, and says whether it has a result already.
    pub fn has_result(&self, place: Place) -> bool {
        let mut known = self.0.lock();
        known.reach.pass(place.position);
        known.inherited.remove(&place)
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
            let results = term.session.mark(Destination::Results, Moment::End).await?;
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
        if results != self.saved {
            term.state.put(MARK, &results).await?;
            self.saved = results;
        }
        Ok(())
    }
}
