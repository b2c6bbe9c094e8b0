//! Works out whether the last leader's final batch of acknowledgements reached the broker, when
//! the broker has no marker to say so.
//!
//! A new leader is given the journal's commands again, in order, less that whole batch if it
//! arrived. After them come any that were delivered too late to be saved. Only the body tells one
//! from another, and equal bodies are different commands, so the whole sequence is compared.

use std::collections::HashMap;

/// A journal entry, as far as it can be recognised.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    pub body: u64,
    /// Its acknowledgement may have been sent.
    pub in_doubt: bool,
}

/// The indexes of the entries that will not come again. Where that cannot be told, an entry counts
/// as delivered again. `is_whole` is false if the window has no room for all of them.
pub fn acknowledged(expected: &[Expected], redelivered: &[u64], is_whole: bool) -> Vec<usize> {
    let in_doubt: Vec<usize> = (0..expected.len()).filter(|&at| expected[at].in_doubt).collect();
    // For each body: how many are expected, and how many came.
    let mut counts: HashMap<u64, (usize, usize)> = HashMap::new();
    for entry in expected {
        counts.entry(entry.body).or_default().0 += 1;
    }
    for body in redelivered {
        counts.entry(*body).or_default().1 += 1;
    }
    if counts.values().all(|(expected, came)| came >= expected) {
        return Vec::new();
    }
    let others = expected.iter().filter(|entry| !entry.in_doubt).map(|entry| entry.body);
    if is_whole && redelivered.starts_with(&Vec::from_iter(others)) {
        return in_doubt;
    }
    // The order has changed, or commands were purged. Of equal ones those in doubt are taken for
    // gone, or one that is unsent could be given a sent one's identity.
    let is_missing = |at: &usize| match counts.get_mut(&expected[*at].body) {
        Some((expected, came)) if (1..*expected).contains(came) => {
            *expected -= 1;
            true
        }
        _ => false,
    };
    in_doubt.into_iter().filter(is_missing).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A letter is a body, and a capital one is in doubt.
    fn gone(journal: &str, redelivered: &str, is_whole: bool) -> Vec<usize> {
        let entry = |letter: u8| Expected {
            body: letter.to_ascii_lowercase().into(),
            in_doubt: letter.is_ascii_uppercase(),
        };
        let expected: Vec<_> = journal.bytes().map(entry).collect();
        let redelivered: Vec<_> = redelivered.bytes().map(u64::from).collect();
        acknowledged(&expected, &redelivered, is_whole)
    }

    #[test]
    fn equal_commands_are_told_apart_by_their_number_and_order() {
        for (journal, redelivered, acknowledged) in [
            ("Aa", "aa", &[][..]),
            ("Aa", "a", &[0]),
            ("Aba", "ba", &[0]),
            // The last is new, and was delivered too late to be saved.
            ("ABc", "ca", &[0, 1]),
            ("AB", "a", &[0, 1]),
            ("AB", "b", &[0, 1]),
            ("AAAa", "aa", &[0, 1, 2]),
            // The broker has changed the order.
            ("ABC", "cab", &[]),
            ("Aabc", "cab", &[0]),
        ] {
            let found = gone(journal, redelivered, true);
            assert_eq!(found, acknowledged, "{journal} {redelivered}");
        }
    }

    #[test]
    fn what_a_smaller_window_leaves_out_is_still_expected() {
        assert_eq!(gone("ABC", "a", false), [0; 0]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn different_commands_are_recognised_before_unsaved_ones(
            in_doubt: Vec<bool>,
            has_arrived: bool,
            unsaved in 0..5u64,
        ) {
            let entry = |(body, &in_doubt)| Expected { body, in_doubt };
            let expected: Vec<_> = (10..).zip(&in_doubt).map(entry).collect();
            let gone: Vec<_> = (0..in_doubt.len()).filter(|&at| has_arrived && in_doubt[at]).collect();
            let left = (0..expected.len()).filter(|at| !gone.contains(at));
            let redelivered: Vec<_> = left.map(|at| expected[at].body).chain(0..unsaved).collect();
            prop_assert_eq!(acknowledged(&expected, &redelivered, true), gone);
        }

        #[test]
        fn equal_commands_are_recognised_whether_or_not_a_batch_arrived(
            journal in prop::collection::vec((0..3u64, any::<bool>()), 0..30),
            has_arrived: bool,
        ) {
            let entry = |&(body, in_doubt)| Expected { body, in_doubt };
            let expected: Vec<_> = journal.iter().map(entry).collect();
            let (gone, left): (Vec<_>, Vec<_>) =
                (0..expected.len()).partition(|&at| has_arrived && expected[at].in_doubt);
            let redelivered: Vec<_> = left.iter().map(|&at| expected[at].body).collect();
            prop_assert_eq!(acknowledged(&expected, &redelivered, true), gone);
        }
    }
}
