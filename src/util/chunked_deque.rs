//! A queue that grows and shrinks in small steps. One that doubled would briefly take three times
//! the memory.

use std::collections::VecDeque;

const ITEMS_PER_CHUNK: usize = 1024;

pub struct ChunkedDeque<T> {
    /// None is empty.
    chunks: VecDeque<VecDeque<T>>,
    len: usize,
}

impl<T> ChunkedDeque<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn push_back(&mut self, item: T) {
        self.len += 1;
        match self.chunks.back_mut() {
            Some(last) if last.len() < ITEMS_PER_CHUNK => last.push_back(item),
            _ => self.chunks.push_back([item].into()),
        }
    }

    pub fn pop_front(&mut self) -> Option<T> {
        let item = self.chunks.front_mut()?.pop_front()?;
        self.chunks.pop_front_if(|first| first.is_empty());
        self.len -= 1;
        Some(item)
    }
}

impl<T> Default for ChunkedDeque<T> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), len: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_keep_their_order_across_chunks() {
        let (mut queue, mut taken) = (ChunkedDeque::default(), Vec::new());
        for item in 0..5000 {
            queue.push_back(item);
            if item % 3 == 0 {
                taken.extend(queue.pop_front());
            }
        }
        assert_eq!(queue.len(), 5000 - taken.len());
        taken.extend(std::iter::from_fn(|| queue.pop_front()));
        assert!(queue.is_empty() && taken.into_iter().eq(0..5000));
    }
}
