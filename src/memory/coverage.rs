//! How many regions cover each address.

use std::collections::BTreeMap;
use std::ops::Range;

/// A step function: each entry is the count from its address up to the next entry's.
#[derive(Default)]
pub struct Coverage(BTreeMap<usize, u32>);

impl Coverage {
    /// The addresses at which the count changes.
    pub fn steps(&self) -> usize {
        self.0.len()
    }

    pub fn add(&mut self, range: &Range<usize>) {
        self.change(range, 1, |_| ());
    }

    /// Takes away a range that was added, and tells `uncovered` of each part that nothing covers any more.
    pub fn remove(&mut self, range: &Range<usize>, uncovered: impl FnMut(Range<usize>)) {
        self.change(range, -1, uncovered);
    }

    fn change(&mut self, range: &Range<usize>, by: i32, mut uncovered: impl FnMut(Range<usize>)) {
        for edge in [range.start, range.end] {
            let count = self.before(edge);
            self.0.entry(edge).or_insert(count);
        }
        let mut end = range.end;
        for (&start, count) in self.0.range_mut(range.clone()).rev() {
            *count = count.saturating_add_signed(by);
            if *count == 0 {
                uncovered(start..end);
            }
            end = start;
        }
        for edge in [range.start, range.end] {
            if self.0.get(&edge) == Some(&self.before(edge)) {
                self.0.remove(&edge);
            }
        }
    }

    fn before(&self, address: usize) -> u32 {
        self.0.range(..address).next_back().map_or(0, |(_, &count)| count)
    }
}

#[test]
fn a_part_is_uncovered_when_its_last_region_goes() {
    let mut coverage = Coverage::default();
    [10..50, 20..30, 20..30, 40..60].iter().for_each(|range| coverage.add(range));
    let mut remove = |range| {
        let mut parts = Vec::new();
        coverage.remove(&range, |part| parts.push((part.start, part.end)));
        parts
    };
    assert_eq!(remove(10..50), [(30, 40), (10, 20)]);
    assert_eq!(remove(20..30), []);
    assert_eq!(remove(20..30), [(20, 30)]);
    assert_eq!(remove(40..60), [(40, 60)]);
    assert_eq!(coverage.steps(), 0);
}
