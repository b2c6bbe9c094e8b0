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

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CancelTally {
    /// Commands with a `cancelled` result.
    pub cancelled: usize,
    /// Of those, the ones that a lost leader had sent. The guarantees allow that.
    pub in_flight: usize,
    /// The ones that were sent with no such excuse.
    pub sent_anyway: usize,
    /// The ones that no cancel was meant for.
    pub unselected: usize,
    /// Commands that were started after a cancel that was meant for them.
    pub missed: usize,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub events: Tally,
    pub sends: Tally,
    pub results: Tally,
    pub cancels: CancelTally,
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
                && self.cancels.sent_anyway + self.cancels.unselected + self.cancels.missed == 0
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

impl AddAssign for CancelTally {
    fn add_assign(&mut self, other: Self) {
        self.cancelled += other.cancelled;
        self.in_flight += other.in_flight;
        self.sent_anyway += other.sent_anyway;
        self.unselected += other.unselected;
        self.missed += other.missed;
    }
}

impl AddAssign for Verdict {
    fn add_assign(&mut self, other: Self) {
        self.events += other.events;
        self.sends += other.sends;
        self.results += other.results;
        self.cancels += other.cancels;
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
        let CancelTally { cancelled, in_flight, sent_anyway, unselected, missed } = self.cancels;
        write!(
            f,
            "\n  {cancelled} cancelled, {in_flight} of them in flight at a lost leader: \
             {sent_anyway} sent anyway, {unselected} not selected, {missed} missed"
        )?;
        write!(
            f,
            "\n  {} backfilled after {} gap events: {} false, {} missing",
            self.backfilled, self.gaps, self.false_gaps, self.missing_gaps
        )
    }
}
