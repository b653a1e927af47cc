//! Keeps the engine out of those parts of a region that the program has unmapped.
//!
//! It is a lock that costs the engine two plain stores and a load. The monitor, which needs it only when registered
//! memory is unmapped, pays for both sides with a barrier on every core.

use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, compiler_fence};

use super::access::Fault;

/// The rest of a region stays usable, since a registration cache may put several buffers under one key. With more
/// holes than this the nearest grows to take in the new one. Each costs every region 16 bytes.
const MAX_HOLES: usize = 4;

const PAUSED: u8 = 1;
#[cfg(feature = "std")]
const HAS_HOLES: u8 = 2;

/// One region's guard. One thread at a time may enter it.
#[derive(Debug, Default)]
pub struct Guard {
    state: AtomicU8,
    entered: AtomicBool,
    /// Start and end. One that is unused ends at 0.
    holes: [[AtomicUsize; 2]; MAX_HOLES],
}

impl Guard {
    /// Runs `access`, unless some of `range` has been unmapped. No `munmap` of registered memory returns meanwhile.
    #[inline(always)]
    pub fn enter<T>(
        &self,
        range: Range<usize>,
        access: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let outcome = if self.announce() == 0 || self.is_intact(range) { access() } else { Err(Fault) };
        self.entered.store(false, Release);
        outcome
    }

    #[inline(always)]
    fn announce(&self) -> u8 {
        self.entered.store(true, Relaxed);
        // The monitor's barrier makes this a full fence.
        compiler_fence(SeqCst);
        self.state.load(Acquire)
    }

    #[cold]
    #[inline(never)]
    fn is_intact(&self, range: Range<usize>) -> bool {
        while self.announce() & PAUSED != 0 {
            self.entered.store(false, Release);
            while self.state.load(Relaxed) & PAUSED != 0 {
                #[cfg(feature = "std")]
                std::thread::yield_now();
                core::hint::spin_loop();
            }
        }
        self.holes().all(|hole| hole.end <= range.start || range.end <= hole.start)
    }

    fn holes(&self) -> impl Iterator<Item = Range<usize>> {
        self.holes.iter().map(|[start, end]| start.load(Relaxed)..end.load(Relaxed))
    }
}

/// The monitor's side: `pause`, a barrier on every core, wait while `is_entered`, any `add_hole`, and `resume`.
#[cfg(feature = "std")]
impl Guard {
    pub fn pause(&self) {
        self.state.fetch_or(PAUSED, SeqCst);
    }

    pub fn is_entered(&self) -> bool {
        self.entered.load(Acquire)
    }

    pub fn add_hole(&self, new: Range<usize>) {
        // A hole that touches the new one comes first, then an unused one, then the nearest.
        let cost = |hole: &Range<usize>| match hole.end {
            0 => 1,
            _ => hole.start.max(new.start).saturating_sub(hole.end.min(new.end)),
        };
        let Some((index, hole)) = self.holes().enumerate().min_by_key(|(_, hole)| cost(hole)) else { return };
        let start = if hole.end == 0 { new.start } else { hole.start.min(new.start) };
        self.holes[index][0].store(start, Relaxed);
        self.holes[index][1].store(hole.end.max(new.end), Relaxed);
        self.state.fetch_or(HAS_HOLES, Relaxed);
    }

    pub fn has_holes(&self) -> bool {
        self.state.load(Relaxed) & HAS_HOLES != 0
    }

    pub fn resume(&self) {
        self.state.fetch_and(!PAUSED, Release);
    }
}

#[test]
fn only_holes_are_refused_and_none_is_forgotten() {
    let guard = Guard::default();
    let allows = |range| guard.enter(range, || Ok(())).is_ok();
    let hole = |number: usize| number * 100..number * 100 + 10;
    (1..=MAX_HOLES).for_each(|number| guard.add_hole(hole(number)));
    guard.add_hole(110..120);
    assert!(allows(0..100) && allows(120..200) && !allows(119..121) && !allows(50..101));
    (20..30).for_each(|number| guard.add_hole(hole(number)));
    assert!((1..=MAX_HOLES).chain(20..30).all(|number| !allows(hole(number))) && allows(120..200));
}
