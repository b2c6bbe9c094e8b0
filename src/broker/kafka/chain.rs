//! Compare-and-set on a log that only appends.
//!
//! Each lease record names the lease record that its writer saw last, and counts only if that is
//! the one just before it. Of several writers who saw the same record, only the first counts, and
//! every reader agrees on which. A void record changes nothing, but the next writer must name it.
//!
//! Compaction can hide the records that such a verdict rests on. A lease record that follows a
//! hole in the offsets therefore counts as a change to an unknown value. To the lease that is a
//! stranger's claim: it is waited out, never taken for a release.

use bytes::Bytes;

use crate::broker::Revision;

#[derive(Clone, Debug, Default)]
pub struct Chain {
    /// The offset after the last record read, of any key.
    pub next: u64,
    /// The offset of the last lease record, void or not.
    pub last: Option<u64>,
    /// One more than the offset of the last lease record that counts or may count.
    pub revision: Revision,
    /// `None` if unknown.
    pub value: Option<Bytes>,
    hole_since_last: bool,
}

/// A lease record.
#[derive(Clone, Debug)]
pub struct Link {
    pub after: Option<u64>,
    pub value: Bytes,
}

impl Chain {
    pub fn read_other(&mut self, offset: u64) {
        self.hole_since_last |= offset != self.next;
        self.next = offset + 1;
    }

    /// `None` is a lease record that cannot be understood.
    pub fn read_link(&mut self, offset: u64, link: Option<Link>) {
        self.read_other(offset);
        match link.filter(|_| !self.hole_since_last) {
            Some(link) if link.after != self.last => {}
            link => (self.revision, self.value) = (offset + 1, link.map(|link| link.value)),
        }
        (self.last, self.hole_since_last) = (Some(offset), false);
    }

    /// Compaction removes a record only for a later one with its key. None came, so the holes so
    /// far hid no lease record.
    pub fn reached_end(&mut self) {
        self.hole_since_last = false;
    }

    /// Whether the record at `offset` surely counts, and is still the newest that does.
    pub fn stands(&self, offset: u64) -> bool {
        self.revision == offset + 1 && self.value.is_some()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Clone, Debug)]
    enum Step {
        /// A reader writes a lease record on top of what it has read.
        Claim(usize),
        Read(usize, usize),
        Restart(usize),
        Save,
        /// Compacts all but this many of the newest records.
        Compact(usize),
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            4 => (0..3usize).prop_map(Step::Claim),
            6 => (0..3usize, 1..8usize).prop_map(|(who, count)| Step::Read(who, count)),
            1 => (0..3usize).prop_map(Step::Restart),
            2 => Just(Step::Save),
            1 => (0..4usize).prop_map(Step::Compact),
        ]
    }

    struct Written {
        link: Option<Link>,
        kept: bool,
        /// The true register after this record: the offset of the record that holds it.
        holder: Option<u64>,
    }

    #[derive(Default)]
    struct Partition(Vec<Written>);

    impl Partition {
        fn last_link(&self) -> Option<u64> {
            let index = self.0.iter().rposition(|record| record.link.is_some());
            index.map(|index| index as u64)
        }

        fn append(&mut self, after: Option<Option<u64>>) {
            let offset = self.0.len() as u64;
            let before = self.0.last().and_then(|record| record.holder);
            let holder = if after == Some(self.last_link()) {
                Some(offset)
            } else {
                before
            };
            let link = after.map(|after| Link {
                after,
                value: offset.to_string().into(),
            });
            self.0.push(Written {
                link,
                kept: true,
                holder,
            });
        }

        fn compact(&mut self, spared: usize) {
            let mut seen = [false; 2];
            for record in self.0.iter_mut().rev().skip(spared) {
                let superseded =
                    std::mem::replace(&mut seen[usize::from(record.link.is_some())], true);
                record.kept &= !superseded;
            }
        }

        fn feed(&self, chain: &mut Chain, count: usize) {
            let unread = (0..).zip(&self.0).skip(chain.next as usize);
            for (offset, record) in unread.filter(|(_, record)| record.kept).take(count) {
                match &record.link {
                    Some(link) => chain.read_link(offset, Some(link.clone())),
                    None => chain.read_other(offset),
                }
            }
            if chain.next == self.0.len() as u64 {
                chain.reached_end();
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..crate::seeded() })]

        #[test]
        fn no_reader_misses_a_change_or_believes_a_void_record(steps in prop::collection::vec(step(), 0..60)) {
            let mut partition = Partition::default();
            let mut readers: [Chain; 3] = Default::default();
            let mut compacted = false;
            for step in steps {
                match step {
                    Step::Claim(who) => partition.append(Some(readers[who].last)),
                    Step::Read(who, count) => partition.feed(&mut readers[who], count),
                    Step::Restart(who) => readers[who] = Chain::default(),
                    Step::Save => partition.append(None),
                    Step::Compact(spared) => {
                        partition.compact(spared);
                        compacted = true;
                    }
                }
                for chain in &readers {
                    let holder = chain.last.and_then(|last| partition.0[last as usize].holder);
                    let truth = holder.map_or(0, |offset| offset + 1);
                    prop_assert!(chain.revision >= truth);
                    if chain.value.is_some() || !compacted {
                        prop_assert_eq!(chain.revision, truth);
                        prop_assert_eq!(&chain.value, &holder.map(|offset| offset.to_string().into()));
                    }
                }
            }
            // Whatever went before, a writer who has read everything wins.
            for chain in &mut readers {
                partition.feed(chain, usize::MAX);
                partition.append(Some(chain.last));
                partition.feed(chain, usize::MAX);
                prop_assert!(chain.stands(partition.0.len() as u64 - 1));
            }
        }
    }

    #[test]
    fn a_claim_made_for_an_earlier_topic_of_the_same_name_is_void() {
        let mut chain = Chain::default();
        chain.read_link(
            0,
            Some(Link {
                after: Some(41),
                value: "old".into(),
            }),
        );
        assert_eq!((chain.revision, chain.last), (0, Some(0)));
    }
}
