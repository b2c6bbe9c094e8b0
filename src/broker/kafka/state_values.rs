//! The values in the state topic, without the late writes of deposed leaders.
//!
//! Each record names its writer's term. A record that follows one of a later term was written by a
//! deposed leader, and is ignored. Compaction would still keep it as the newest of its key, so the
//! leader saves the true value again.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;

/// Higher for each holder of the lease than for those before it.
pub type TermNumber = u64;

#[derive(Default)]
pub struct StateValues {
    pub current: HashMap<String, Bytes>,
    /// The keys whose newest record was ignored.
    pub overwritten: HashSet<String>,
    pub latest_term: TermNumber,
}

impl StateValues {
    /// A record without a term is never ignored. One without a value is a tombstone.
    pub fn read(&mut self, key: String, term: Option<TermNumber>, value: Option<Bytes>) {
        let term = term.unwrap_or(self.latest_term);
        if term < self.latest_term {
            self.overwritten.insert(key);
            return;
        }
        self.latest_term = term;
        self.overwritten.remove(&key);
        match value {
            Some(value) => self.current.insert(key, value),
            None => self.current.remove(&key),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_behind_a_later_term_is_ignored_until_its_key_is_saved_again() {
        let mut values = StateValues::default();
        let mut read = |key: &str, term, value: &'static str| {
            values.read(key.into(), term, Some(value.into()));
            let current = values.current.get(key).cloned().unwrap_or_default();
            (current == value, values.overwritten.len())
        };
        assert_eq!(read("a", Some(1), "first"), (true, 0));
        assert_eq!(read("a", Some(5), "successor's"), (true, 0));
        assert_eq!(read("a", Some(1), "late"), (false, 1));
        assert_eq!(read("b", Some(1), "late"), (false, 2));
        assert_eq!(read("a", Some(5), "again"), (true, 1));
        assert_eq!(read("b", None, "of an earlier release"), (true, 0));
        assert_eq!(read("b", Some(1), "still late"), (false, 1));
    }
}
