//! Counts the messages that should have been delivered and were not.
//!
//! A stream numbers its messages without gaps, so a number that never comes was removed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LossCounter {
    /// No message from this sequence on has been delivered.
    pub next: u64,
    /// How many earlier ones are still to come, because they were not acknowledged.
    #[serde(rename = "owed")]
    pub unacked: u64,
}

impl LossCounter {
    /// Notes a delivery, and returns how many messages it shows to be gone. In a stream that
    /// `is_shared` with other subjects, a gap shows nothing.
    pub fn deliver(&mut self, sequence: u64, is_shared: bool) -> u64 {
        let gone = self.skip_to(sequence, is_shared);
        match sequence < self.next {
            true => self.unacked = self.unacked.saturating_sub(1),
            false => self.next = sequence.saturating_add(1),
        }
        gone
    }

    /// Notes that nothing before `sequence` will come, and returns how many messages are lost.
    pub fn skip_to(&mut self, sequence: u64, is_shared: bool) -> u64 {
        let Some(gap) = sequence.checked_sub(self.next) else {
            return 0;
        };
        self.next = sequence;
        std::mem::take(&mut self.unacked).saturating_add(if is_shared { 0 } else { gap })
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
            let (mut stream, mut counter) = (Vec::from_iter(1..=30), LossCounter { next: 1, unacked: 0 });
            let (mut removed, mut counted) = (0, 0);
            let picks = |mask: u32, sequence: u64| mask >> sequence & 1 == 1;
            for (taken, finishes, vanishes) in terms {
                let mut unfinished = 0;
                for sequence in Vec::from_iter(stream.iter().copied().take(taken)) {
                    counted += counter.deliver(sequence, false);
                    match picks(finishes, sequence) {
                        true => stream.retain(|other| *other != sequence),
                        false => unfinished += 1,
                    }
                }
                counter.unacked += unfinished;
                removed += stream.extract_if(.., |one| picks(vanishes & !finishes, *one)).count();
            }
            for sequence in stream {
                counted += counter.deliver(sequence, false);
            }
            prop_assert_eq!(counted + counter.skip_to(31, false), removed as u64);
        }
    }
}
