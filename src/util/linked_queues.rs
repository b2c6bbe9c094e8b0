//! Many queues in little memory, whether one holds all the items or each holds one.

use std::collections::BTreeMap;
use std::iter::successors;
use std::ops::RangeBounds;

/// One allocation that doubled would briefly take three times the memory.
const NODES_PER_CHUNK: usize = 1024;

/// Each queue is a circular list, so its last node leads to its first.
pub struct LinkedQueues<K, T> {
    last_nodes: BTreeMap<K, u32>,
    nodes: Nodes<T>,
}

struct Nodes<T> {
    chunks: Vec<Vec<Node<T>>>,
    /// The first of a list of unused nodes. Its last leads to itself.
    free: Option<u32>,
    used: usize,
}

struct Node<T> {
    item: T,
    next: u32,
}

impl<K: Ord + Copy, T: Copy> LinkedQueues<K, T> {
    pub fn len(&self) -> usize {
        self.nodes.used
    }

    pub fn contains(&self, key: K) -> bool {
        self.last_nodes.contains_key(&key)
    }

    pub fn push(&mut self, key: K, item: T) {
        let new = self.nodes.allocate(item);
        if let Some(last) = self.last_nodes.insert(key, new) {
            self.nodes.at_mut(new).next = std::mem::replace(&mut self.nodes.at_mut(last).next, new);
        }
    }

    /// In the order of the keys, and each queue from its front.
    pub fn iter(&self, keys: impl RangeBounds<K>) -> impl Iterator<Item = (K, &T)> {
        let queues = self.last_nodes.range(keys);
        queues.flat_map(move |(&key, &last)| {
            self.nodes.list(last).map(move |(_, node)| (key, &self.nodes.at(node).item))
        })
    }

    pub fn find_mut(&mut self, key: K, matches: impl Fn(&T) -> bool) -> Option<&mut T> {
        let (_, found) = self.nodes.find(*self.last_nodes.get(&key)?, matches)?;
        Some(&mut self.nodes.at_mut(found).item)
    }

    /// Removes the first item that matches.
    pub fn remove(&mut self, key: K, matches: impl Fn(&T) -> bool) -> Option<T> {
        let last = self.last_nodes.get_mut(&key)?;
        let (previous, found) = self.nodes.find(*last, matches)?;
        let item = self.nodes.at(found).item;
        if self.nodes.unlink(last, previous, found) {
            self.last_nodes.remove(&key);
        }
        Some(item)
    }

    /// Removes every item that matches. Returns the queues that have lost some and still have others.
    pub fn remove_all(
        &mut self,
        keys: impl RangeBounds<K>,
        mut matches: impl FnMut(&T) -> bool,
    ) -> Vec<K> {
        let (nodes, mut shortened) = (&mut self.nodes, Vec::new());
        let is_emptied = |&key: &K, last: &mut u32| {
            let (end, used, mut previous) = (*last, nodes.used, *last);
            loop {
                let node = nodes.at(previous).next;
                if !matches(&nodes.at(node).item) {
                    previous = node;
                } else if nodes.unlink(last, previous, node) {
                    return true;
                }
                if node == end {
                    shortened.extend((nodes.used < used).then_some(key));
                    return false;
                }
            }
        };
        self.last_nodes.extract_if(keys, is_emptied).for_each(drop);
        shortened
    }
}

impl<T> Nodes<T> {
    fn at(&self, node: u32) -> &Node<T> {
        &self.chunks[node as usize / NODES_PER_CHUNK][node as usize % NODES_PER_CHUNK]
    }

    fn at_mut(&mut self, node: u32) -> &mut Node<T> {
        &mut self.chunks[node as usize / NODES_PER_CHUNK][node as usize % NODES_PER_CHUNK]
    }

    /// The new node is a list by itself.
    fn allocate(&mut self, item: T) -> u32 {
        let new = self.free.unwrap_or(self.used as u32);
        let node = Node { item, next: new };
        if self.free.is_some() {
            let next_free = std::mem::replace(self.at_mut(new), node).next;
            self.free = Some(next_free).filter(|&next| next != new);
        } else {
            self.chunks.resize_with(self.used / NODES_PER_CHUNK + 1, Vec::new);
            self.chunks[self.used / NODES_PER_CHUNK].push(node);
        }
        self.used += 1;
        new
    }

    /// The nodes of the list that ends with `last`, each with the one that leads to it.
    fn list(&self, last: u32) -> impl Iterator<Item = (u32, u32)> {
        let after = |node| (node, self.at(node).next);
        successors(Some(after(last)), move |&(_, node)| (node != last).then(|| after(node)))
    }

    fn find(&self, last: u32, matches: impl Fn(&T) -> bool) -> Option<(u32, u32)> {
        self.list(last).find(|&(_, node)| matches(&self.at(node).item))
    }

    /// Frees `node`, and returns whether its list is now empty.
    fn unlink(&mut self, last: &mut u32, previous: u32, node: u32) -> bool {
        self.at_mut(previous).next = self.at(node).next;
        self.at_mut(node).next = self.free.replace(node).unwrap_or(node);
        self.used -= 1;
        if *last == node {
            *last = previous;
        }
        previous == node
    }
}

impl<K, T> Default for LinkedQueues<K, T> {
    fn default() -> Self {
        Self {
            last_nodes: BTreeMap::new(),
            nodes: Nodes { chunks: Vec::new(), free: None, used: 0 },
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_behaves_like_a_sorted_list(steps: Vec<(u8, u8, u8)>) {
            let (mut queues, mut model) = (LinkedQueues::default(), Vec::new());
            for (step, key, item) in steps {
                let (key, matches) = (key % 4, |other: &u8| other % 3 == item % 3);
                match step % 8 {
                    0 => {
                        let found = model.iter().position(|(at, it)| *at == key && matches(it));
                        prop_assert_eq!(queues.remove(key, matches), found.map(|at| model.remove(at).1));
                    }
                    1 => {
                        let gone = model.extract_if(.., |(at, it)| *at >= key && matches(it));
                        let mut shortened = Vec::from_iter(gone.map(|(key, _)| key));
                        shortened.dedup();
                        shortened.retain(|key| model.iter().any(|(at, _)| at == key));
                        prop_assert_eq!(queues.remove_all(key.., matches), shortened);
                    }
                    _ => {
                        queues.push(key, item);
                        model.insert(model.partition_point(|(at, _)| *at <= key), (key, item));
                    }
                }
                let all = Vec::from_iter(queues.iter(..).map(|(key, item)| (key, *item)));
                prop_assert_eq!((queues.len(), &all), (model.len(), &model));
            }
        }
    }

    #[test]
    fn nodes_are_used_again_across_chunks() {
        let mut queues = LinkedQueues::default();
        for _ in 0..2 {
            (0..3000).for_each(|item| queues.push(item % 2, item));
            assert!(queues.iter(1..).map(|(_, item)| *item).eq((1..3000).step_by(2)));
            assert_eq!(queues.remove_all(.., |_| true), [0; 0]);
        }
        assert_eq!(queues.nodes.chunks.len(), 3);
    }
}
