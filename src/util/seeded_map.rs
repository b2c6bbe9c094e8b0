//! A hash map whose order a seed can replay.

use std::collections::HashMap;

use foldhash::fast::FixedState;

/// For values that wake a task when they are dropped, which happens in the map's order.
pub type SeededMap<K, V> = HashMap<K, V, FixedState>;

/// Its hasher's seed comes from `fastrand`, so it is random except in the simulation.
pub fn seeded_map<K, V>() -> SeededMap<K, V> {
    HashMap::with_hasher(FixedState::with_seed(fastrand::u64(..)))
}
