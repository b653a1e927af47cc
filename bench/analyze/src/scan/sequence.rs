//! Which PSNs a flow has used.

use std::collections::VecDeque;
use std::ops::Range;

use adverb::wire::Psn;

/// Runs of PSNs that are remembered. Beyond that, the oldest hole counts as filled.
const MAX_RUNS: usize = 256;

/// How a packet relates to those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    InOrder,
    /// Beyond the next one expected.
    AfterGap,
    /// New, and behind the newest.
    Late,
    Repeat,
}

/// A set of PSNs, each unwrapped to a position on an endless line.
#[derive(Default)]
pub struct Sequence {
    /// Ascending, and never touching.
    runs: VecDeque<Range<i64>>,
}

impl Sequence {
    /// From the oldest position to the next one expected.
    pub fn span(&self) -> Option<Range<i64>> {
        Some(self.runs.front()?.start..self.runs.back()?.end)
    }

    /// The position nearest to the newest that has this PSN.
    pub fn position(&self, psn: Psn) -> i64 {
        let Some(newest) = self.runs.back() else { return psn.get().into() };
        let next = Psn::new(newest.end as u32);
        if psn.is_before(next) {
            newest.end - i64::from(next.since(psn))
        } else {
            newest.end + i64::from(psn.since(next))
        }
    }

    /// How far `psn` lies ahead of the next one expected.
    pub fn lead(&self, psn: Psn) -> Option<i64> {
        Some(self.position(psn) - self.runs.back()?.end)
    }

    /// Takes the next `count` positions as used, as a READ does for its responses.
    pub fn extend(&mut self, count: i64) {
        if let Some(newest) = self.runs.back_mut() {
            newest.end += count;
        }
    }

    pub fn insert(&mut self, at: i64) -> Arrival {
        let arrival = match self.runs.back_mut() {
            Some(newest) if at == newest.end => {
                newest.end += 1;
                return Arrival::InOrder;
            }
            Some(newest) if at > newest.end => Arrival::AfterGap,
            Some(_) => Arrival::Late,
            None => Arrival::InOrder,
        };
        let index = self.runs.partition_point(|run| run.end <= at);
        if self.runs.get(index).is_some_and(|run| run.contains(&at)) {
            return Arrival::Repeat;
        }
        self.runs.insert(index, at..at + 1);
        for left in [Some(index), index.checked_sub(1)].into_iter().flatten() {
            if self.runs.get(left + 1).is_some_and(|right| right.start == self.runs[left].end) {
                self.join(left);
            }
        }
        if self.runs.len() > MAX_RUNS {
            self.join(0);
        }
        arrival
    }

    fn join(&mut self, left: usize) {
        if let Some(right) = self.runs.remove(left + 1) {
            self.runs[left].end = right.end;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Arrival::*;
    use super::*;

    #[test]
    fn a_packet_that_fills_a_hole_is_no_repeat_even_across_the_wrap() {
        let mut sequence = Sequence::default();
        let arrivals = [0, 1, 4, 2, 3, 4, 5, 1].map(|step| {
            let at = sequence.position(Psn::new(Psn::MAX - 2) + step);
            sequence.insert(at)
        });
        assert_eq!(arrivals, [InOrder, InOrder, AfterGap, Late, Late, Repeat, InOrder, Repeat]);
        assert_eq!(sequence.runs.len(), 1);
    }

    #[test]
    fn holes_hold_bounded_memory() {
        let mut sequence = Sequence::default();
        (0..10_000).for_each(|at| assert_ne!(sequence.insert(2 * at), Repeat));
        assert_eq!((sequence.runs.len(), sequence.span()), (MAX_RUNS, Some(0..19_999)));
    }
}
