//! What the checker found, and whether the guarantees allow it.

use std::fmt;
use std::ops::AddAssign;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub expected: usize,
    pub lost: usize,
    pub doubled: usize,
    pub out_of_order: usize,
    /// Not as it was said, or never said at all.
    pub altered: usize,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub events: Tally,
    pub sends: Tally,
    pub results: Tally,
    pub backfilled: usize,
    pub gaps: usize,
    /// Gap events of agents for which Relay dropped nothing.
    pub false_gaps: usize,
    /// Agents with a backfill but no gap event.
    pub missing_gaps: usize,
}

impl Verdict {
    /// Up to `may_repeat` events, and as many results, may be doubled. No send may.
    pub fn assert_guarantees_hold(&self, may_repeat: usize) {
        let holds = |tally: Tally, may_repeat| {
            tally.lost + tally.out_of_order + tally.altered == 0 && tally.doubled <= may_repeat
        };
        assert!(
            holds(self.events, may_repeat)
                && holds(self.sends, 0)
                && holds(self.results, may_repeat)
                && self.false_gaps + self.missing_gaps == 0,
            "a guarantee is broken: {self}"
        );
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.expected += other.expected;
        self.lost += other.lost;
        self.doubled += other.doubled;
        self.out_of_order += other.out_of_order;
        self.altered += other.altered;
    }
}

impl AddAssign for Verdict {
    fn add_assign(&mut self, other: Self) {
        self.events += other.events;
        self.sends += other.sends;
        self.results += other.results;
        self.backfilled += other.backfilled;
        self.gaps += other.gaps;
        self.false_gaps += other.false_gaps;
        self.missing_gaps += other.missing_gaps;
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, tally) in
            [("events", self.events), ("sends", self.sends), ("results", self.results)]
        {
            write!(
                f,
                "\n  {} {what}: {} lost, {} doubled, {} out of order, {} altered",
                tally.expected, tally.lost, tally.doubled, tally.out_of_order, tally.altered
            )?;
        }
        write!(
            f,
            "\n  {} backfilled after {} gap events: {} false, {} missing",
            self.backfilled, self.gaps, self.false_gaps, self.missing_gaps
        )
    }
}
