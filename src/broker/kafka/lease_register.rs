//! A compare-and-set register for the lease, built on a log that can only be appended to.
//!
//! Each lease record names the last lease record that its writer saw. It is valid only if that is
//! the lease record just before it. So of several writers who saw the same record only the first
//! wins, and all readers agree on which. A void record changes nothing, but the next writer must
//! name it.
//!
//! Compaction can remove the records that decide validity. A lease record that follows a gap in the
//! offsets is therefore read as a change to an unknown value. The lease treats that as another
//! holder's claim: it waits for it to expire, and never mistakes it for a release.

use bytes::Bytes;

use crate::broker::register_lease::Revision;

/// The register, as far as one reader has read the state topic.
#[derive(Clone, Debug, Default)]
pub struct LeaseRegister {
    /// The offset after the last record read, of any key.
    pub next_offset: u64,
    /// The offset of the last lease record, void or not.
    pub last_lease_offset: Option<u64>,
    /// One more than the offset of the last lease record that is or may be valid.
    pub revision: Revision,
    /// `None` if unknown.
    pub value: Option<Bytes>,
    gap_since_last_lease: bool,
}

#[derive(Clone, Debug)]
pub struct LeaseRecord {
    /// The offset of the last lease record that the writer saw.
    pub after: Option<u64>,
    pub value: Bytes,
}

impl LeaseRegister {
    pub fn read_other_record(&mut self, offset: u64) {
        self.gap_since_last_lease |= offset != self.next_offset;
        self.next_offset = offset + 1;
    }

    /// `record` is `None` if it could not be parsed.
    pub fn read_lease_record(&mut self, offset: u64, record: Option<LeaseRecord>) {
        self.read_other_record(offset);
        match record.filter(|_| !self.gap_since_last_lease) {
            Some(void) if void.after != self.last_lease_offset => {}
            record => (self.revision, self.value) = (offset + 1, record.map(|valid| valid.value)),
        }
        (self.last_lease_offset, self.gap_since_last_lease) = (Some(offset), false);
    }

    /// At the end of the log, the gaps since the last lease record are known to hide no other:
    /// compaction removes a record only if a later one has the same key.
    pub fn reached_end(&mut self) {
        self.gap_since_last_lease = false;
    }

    /// Whether the record at `offset` is certainly valid, and has not been replaced.
    pub fn is_current(&self, offset: u64) -> bool {
        self.revision == offset + 1 && self.value.is_some()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Clone, Debug)]
    enum ModelStep {
        /// A reader writes a lease record on top of what it has read.
        Claim(usize),
        Read(usize, usize),
        Restart(usize),
        Save,
        /// Compacts all but this many of the newest records.
        Compact(usize),
    }

    fn step() -> impl Strategy<Value = ModelStep> {
        prop_oneof![
            4 => (0..3usize).prop_map(ModelStep::Claim),
            6 => (0..3usize, 1..8usize).prop_map(|(who, count)| ModelStep::Read(who, count)),
            1 => (0..3usize).prop_map(ModelStep::Restart),
            2 => Just(ModelStep::Save),
            1 => (0..4usize).prop_map(ModelStep::Compact),
        ]
    }

    struct LoggedRecord {
        lease: Option<LeaseRecord>,
        kept: bool,
        /// The true register after this record: the offset of the record that holds it.
        holder: Option<u64>,
    }

    #[derive(Default)]
    struct FakePartition(Vec<LoggedRecord>);

    impl FakePartition {
        fn last_lease_offset(&self) -> Option<u64> {
            let index = self.0.iter().rposition(|record| record.lease.is_some());
            index.map(|index| index as u64)
        }

        fn append(&mut self, after: Option<Option<u64>>) {
            let offset = self.0.len() as u64;
            let before = self.0.last().and_then(|record| record.holder);
            let holder =
                if after == Some(self.last_lease_offset()) { Some(offset) } else { before };
            let lease = after.map(|after| LeaseRecord { after, value: offset.to_string().into() });
            self.0.push(LoggedRecord { lease, kept: true, holder });
        }

        fn compact(&mut self, spared: usize) {
            let mut seen = [false; 2];
            for record in self.0.iter_mut().rev().skip(spared) {
                let superseded =
                    std::mem::replace(&mut seen[usize::from(record.lease.is_some())], true);
                record.kept &= !superseded;
            }
        }

        fn feed(&self, register: &mut LeaseRegister, count: usize) {
            let unread = (0..).zip(&self.0).skip(register.next_offset as usize);
            for (offset, record) in unread.filter(|(_, record)| record.kept).take(count) {
                match &record.lease {
                    Some(lease) => register.read_lease_record(offset, Some(lease.clone())),
                    None => register.read_other_record(offset),
                }
            }
            if register.next_offset == self.0.len() as u64 {
                register.reached_end();
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..crate::seeded() })]

        #[test]
        fn no_reader_misses_a_change_or_believes_a_void_record(steps in prop::collection::vec(step(), 0..60)) {
            let mut partition = FakePartition::default();
            let mut readers: [LeaseRegister; 3] = Default::default();
            let mut compacted = false;
            for step in steps {
                match step {
                    ModelStep::Claim(who) => partition.append(Some(readers[who].last_lease_offset)),
                    ModelStep::Read(who, count) => partition.feed(&mut readers[who], count),
                    ModelStep::Restart(who) => readers[who] = LeaseRegister::default(),
                    ModelStep::Save => partition.append(None),
                    ModelStep::Compact(spared) => {
                        partition.compact(spared);
                        compacted = true;
                    }
                }
                for register in &readers {
                    let holder = register.last_lease_offset.and_then(|last| partition.0[last as usize].holder);
                    let truth = holder.map_or(0, |offset| offset + 1);
                    prop_assert!(register.revision >= truth);
                    if register.value.is_some() || !compacted {
                        prop_assert_eq!(register.revision, truth);
                        prop_assert_eq!(&register.value, &holder.map(|offset| offset.to_string().into()));
                    }
                }
            }
            // Whatever went before, a writer who has read everything wins.
            for register in &mut readers {
                partition.feed(register, usize::MAX);
                partition.append(Some(register.last_lease_offset));
                partition.feed(register, usize::MAX);
                prop_assert!(register.is_current(partition.0.len() as u64 - 1));
            }
        }
    }

    #[test]
    fn a_claim_made_for_an_earlier_topic_of_the_same_name_is_void() {
        let mut register = LeaseRegister::default();
        register.read_lease_record(0, Some(LeaseRecord { after: Some(41), value: "old".into() }));
        assert_eq!((register.revision, register.last_lease_offset), (0, Some(0)));
    }
}
