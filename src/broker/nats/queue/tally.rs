//! Counts the messages that should have been delivered and were not.
//!
//! A stream numbers its messages without holes, so a number that never comes was removed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// No message from this sequence on has been delivered.
    pub next: u64,
    /// How many earlier ones are still to come, because they were not acknowledged.
    pub owed: u64,
}

impl Tally {
    /// Notes a delivery, and returns how many messages it shows to be gone. In a stream that
    /// `is_shared` with other subjects, a hole shows nothing.
    pub fn deliver(&mut self, sequence: u64, is_shared: bool) -> u64 {
        let gone = self.pass(sequence, is_shared);
        match sequence < self.next {
            true => self.owed = self.owed.saturating_sub(1),
            false => self.next = sequence.saturating_add(1),
        }
        gone
    }

    /// Notes that nothing before `sequence` will come, and returns how many messages that costs.
    pub fn pass(&mut self, sequence: u64, is_shared: bool) -> u64 {
        let Some(hole) = sequence.checked_sub(self.next) else {
            return 0;
        };
        self.next = sequence;
        std::mem::take(&mut self.owed).saturating_add(if is_shared { 0 } else { hole })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Each leader takes some messages and finishes some of those. Others vanish in between.
        #[test]
        fn every_removed_message_is_counted_once_and_no_finished_one(
            terms in prop::collection::vec((0..30_usize, any::<u32>(), any::<u32>()), 0..8),
        ) {
            let (mut stream, mut tally) = (Vec::from_iter(1..=30), Tally { next: 1, owed: 0 });
            let (mut removed, mut counted) = (0, 0);
            let picks = |mask: u32, sequence: u64| mask >> sequence & 1 == 1;
            for (taken, finishes, vanishes) in terms {
                let mut unfinished = 0;
                for sequence in Vec::from_iter(stream.iter().copied().take(taken)) {
                    counted += tally.deliver(sequence, false);
                    match picks(finishes, sequence) {
                        true => stream.retain(|other| *other != sequence),
                        false => unfinished += 1,
                    }
                }
                tally.owed += unfinished;
                removed += stream.extract_if(.., |one| picks(vanishes & !finishes, *one)).count();
            }
            for sequence in stream {
                counted += tally.deliver(sequence, false);
            }
            prop_assert_eq!(counted + tally.pass(31, false), removed as u64);
        }
    }
}
