//! A queue per key: one item of each key runs at a time, and any number of keys at once.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;

use super::seeded_map::{SeededMap, seeded_map};

pub struct KeyedQueue<K, T> {
    /// A key is present while one of its items runs.
    waiting: SeededMap<K, VecDeque<T>>,
}

impl<K: Hash + Eq, T> KeyedQueue<K, T> {
    /// Hands the item back if it may start now, and queues it otherwise.
    pub fn enter(&mut self, key: K, item: T) -> Option<T> {
        match self.waiting.entry(key) {
            Entry::Occupied(queue) => {
                queue.into_mut().push_back(item);
                None
            }
            Entry::Vacant(queue) => {
                queue.insert(VecDeque::new());
                Some(item)
            }
        }
    }

    /// Ends the running item, and returns the one to start in its place.
    pub fn leave(&mut self, key: &K) -> Option<T> {
        let next = self.waiting.get_mut(key)?.pop_front();
        if next.is_none() {
            self.waiting.remove(key);
        }
        next
    }
}

impl<K, T> Default for KeyedQueue<K, T> {
    fn default() -> Self {
        Self { waiting: seeded_map() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_item_runs_once_alone_and_in_its_keys_order(steps: Vec<(bool, u8)>) {
            let mut queues = KeyedQueue::default();
            let (mut entered, mut running, mut finished) = (vec![], vec![], vec![]);
            let drain = steps.iter().map(|_| (false, 0));
            for (number, (enters, choice)) in steps.iter().copied().chain(drain).enumerate() {
                let starts = if enters {
                    entered.push((choice % 4, number));
                    queues.enter(choice % 4, (choice % 4, number))
                } else if running.is_empty() {
                    None
                } else {
                    let (key, done) = running.remove(usize::from(choice) % running.len());
                    finished.push((key, done));
                    queues.leave(&key)
                };
                if let Some((key, number)) = starts {
                    prop_assert!(running.iter().all(|(other, _)| *other != key));
                    running.push((key, number));
                }
            }
            entered.sort_by_key(|(key, _)| *key);
            finished.sort_by_key(|(key, _)| *key);
            prop_assert_eq!(finished, entered);
            prop_assert!(queues.waiting.is_empty());
        }
    }
}
