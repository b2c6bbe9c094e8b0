//! Event fingerprints, and a set of the newest ones in bounded memory.

use std::collections::VecDeque;

use foldhash::{HashSet, HashSetExt};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// 64 bits of an agent and an id. Against a million others, the chance of a clash is 1 in 10^13.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint(pub u64);

impl Fingerprint {
    pub fn of(source: &str, id: &str) -> Self {
        Self(xxh3_64_with_seed(id.as_bytes(), xxh3_64(source.as_bytes())))
    }

    /// For use within one agent's record.
    pub fn of_message(id: &str) -> Self {
        Self::of("", id)
    }
}

/// Fills a table of 2^17 slots, 1.1 MiB, without making it grow.
const GENERATION: usize = 114_688;

/// The size of a widened set, and the most events that a takeover reads back.
pub const MAX_REMEMBERED: usize = 1_000_000;

/// Forgets a whole generation at a time, which needs no queue beside the tables.
pub struct FingerprintSet {
    /// Newest first.
    generations: VecDeque<HashSet<Fingerprint>>,
    most_generations: usize,
}

impl Default for FingerprintSet {
    fn default() -> Self {
        Self { generations: VecDeque::from([HashSet::default()]), most_generations: 2 }
    }
}

impl FingerprintSet {
    /// Remembers [`MAX_REMEMBERED`] events from now on, rather than a tenth of that.
    pub fn widen(&mut self) {
        self.most_generations = MAX_REMEMBERED.div_ceil(GENERATION) + 1;
    }

    pub fn contains(&self, fingerprint: Fingerprint) -> bool {
        self.generations.iter().any(|generation| generation.contains(&fingerprint))
    }

    pub fn insert(&mut self, fingerprint: Fingerprint) {
        match self.generations.front_mut() {
            Some(newest) if newest.len() < GENERATION => {
                newest.insert(fingerprint);
            }
            _ => {
                self.generations.truncate(self.most_generations - 1);
                let mut newest = HashSet::with_capacity(GENERATION);
                newest.insert(fingerprint);
                self.generations.push_front(newest);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fingerprint_is_the_one_that_stored_state_was_made_with() {
        assert_eq!(Fingerprint::of("/relay/agents/a", "e"), Fingerprint(1_976_596_098_409_251_777));
    }

    #[test]
    fn the_newest_generation_is_always_whole_and_the_oldest_goes() {
        let numbered = |number: usize| Fingerprint(xxh3_64(&number.to_le_bytes()));
        let mut fingerprints = FingerprintSet::default();
        let count = 2 * GENERATION + 1;
        (0..count).for_each(|number| fingerprints.insert(numbered(number)));
        assert!((count - GENERATION..count).all(|number| fingerprints.contains(numbered(number))));
        assert!(!fingerprints.contains(numbered(0)));
    }
}
