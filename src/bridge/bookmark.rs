//! Offsets that a leader saves, so that the next one can read a log on from there.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::state::State;
use crate::broker::{Offsets, Result, SeekPosition, Session};
use crate::model::destination::Destination;
use crate::util::clock;

/// The offsets saved under `key`, fitted to a log that now ends at `end`.
pub fn saved_offsets(state: &State, key: &str, end: &Offsets) -> Result<Option<Offsets>> {
    Ok(state.get::<Offsets>(key)?.map(|saved| saved.within(end)))
}

/// The end of a log, and the time at which it was the end.
///
/// A restore or a power cut can shorten a log, and new messages can then fill it up again. Offsets
/// alone would skip those; the time finds them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    #[serde(rename = "mark")]
    pub offsets: Offsets,
    pub time: Timestamp,
}

impl Bookmark {
    pub async fn at_end(session: &Session, destination: &Destination) -> Result<Self> {
        let offsets = session.offsets(destination, SeekPosition::End).await?;
        let time = clock::now();
        Ok(Self { offsets, time })
    }

    /// Where to start reading all that has been stored since, in a log that now ends at `end`.
    pub async fn locate(
        &self,
        session: &Session,
        destination: &Destination,
        end: &Offsets,
    ) -> Result<Offsets> {
        let by_time = session.offsets(destination, SeekPosition::At(self.time));
        Ok(self.offsets.within(end).earliest(&by_time.await?))
    }
}
