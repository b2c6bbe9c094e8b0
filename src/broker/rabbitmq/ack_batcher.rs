//! Covers many deliveries with one ack, since each ack costs a quorum queue an entry in its log.

use std::collections::BTreeSet;

#[derive(Default)]
pub struct AckBatcher {
    newest: u64,
    unfinished: BTreeSet<u64>,
    /// Finished, but not yet acknowledged.
    finished: Vec<u64>,
}

pub struct BasicAck {
    pub tag: u64,
    /// Also covers every earlier delivery on the channel.
    pub multiple: bool,
}

impl AckBatcher {
    /// A channel counts from one. A tag that was skipped is another consumer's, and stays unfinished.
    pub fn deliver(&mut self, tag: u64) {
        if tag > self.newest + 1 {
            self.unfinished.insert(self.newest + 1);
        }
        self.unfinished.insert(tag);
        self.newest = tag;
    }

    pub fn finish(&mut self, tag: u64) {
        self.finished.extend(self.unfinished.take(&tag));
    }

    /// One ack for all that precede the oldest unfinished delivery, and one for each of the others.
    pub fn take_acks(&mut self) -> Vec<BasicAck> {
        let oldest_unfinished = self.unfinished.first().copied().unwrap_or(u64::MAX);
        let prefix = self.finished.extract_if(.., |tag| *tag < oldest_unfinished).max();
        let ack = |multiple| move |tag| BasicAck { tag, multiple };
        let others = self.finished.drain(..).map(ack(false));
        prefix.map(ack(true)).into_iter().chain(others).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_server_is_left_with_exactly_the_unfinished(steps: Vec<(u8, usize)>) {
            let mut batcher = AckBatcher::default();
            let (mut at_server, mut ours, mut others) = (BTreeSet::new(), vec![], vec![]);
            for (tag, (step, choice)) in (1..).zip(steps) {
                at_server.insert(tag);
                if step == 0 {
                    others.push(tag);
                    continue;
                }
                batcher.deliver(tag);
                ours.push(tag);
                for _ in 0..ours.len().min(usize::from(step % 3)) {
                    batcher.finish(ours.remove(choice % ours.len()));
                }
                if step % 2 == 0 {
                    for ack in batcher.take_acks() {
                        prop_assert!(at_server.remove(&ack.tag));
                        at_server.retain(|&tag| !ack.multiple || tag > ack.tag);
                    }
                    prop_assert_eq!(&at_server, &ours.iter().chain(&others).copied().collect());
                }
            }
        }
    }

    #[test]
    fn deliveries_that_finish_together_take_one_ack() {
        let mut batcher = AckBatcher::default();
        (1..=5).for_each(|tag| batcher.deliver(tag));
        [2, 1, 5, 3].into_iter().for_each(|tag| batcher.finish(tag));
        let acks = batcher.take_acks().into_iter();
        let acks: Vec<_> = acks.map(|ack| (ack.tag, ack.multiple)).collect();
        assert_eq!(acks, [(3, true), (5, false)]);
    }
}
