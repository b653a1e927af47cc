//! A timer wheel: setting, cancelling and expiring take constant time however many timers there are.

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;

use crate::time::Instant;

/// A tick is 8.192 µs: fine enough for pacing, which makes up for lateness with a short burst.
const TICK_BITS: u32 = 13;
/// The wheel spans 33 ms. A later timer fires early, at that horizon, and its owner sets it again.
const SLOTS: u64 = 64 * 64;
const UNSET: u64 = u64::MAX;
const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Timer {
    tick: u64,
    previous: u32,
    next: u32,
}

/// One timer for each small number. A timer may fire early, so its owner must check its own deadline.
pub struct Wheel {
    timers: Vec<Timer>,
    heads: Box<[u32]>,
    occupied: [u64; 64],
    /// Every timer lies within `SLOTS` ticks from here.
    base: u64,
    /// No timer is due before this tick.
    earliest: u64,
}

impl Wheel {
    /// A wheel for the numbers below `capacity`.
    pub fn new(capacity: u32) -> Self {
        Self {
            timers: vec![Timer { tick: UNSET, previous: NONE, next: NONE }; capacity as usize],
            heads: vec![NONE; SLOTS as usize].into(),
            occupied: [0; 64],
            base: 0,
            earliest: UNSET,
        }
    }

    /// Makes room for the numbers below `capacity`.
    pub fn grow(&mut self, capacity: u32) {
        let length = self.timers.len().max((capacity as usize).next_multiple_of(64));
        self.timers.reserve_exact(length - self.timers.len());
        self.timers.resize(length, Timer { tick: UNSET, previous: NONE, next: NONE });
    }

    /// Makes sure that `index` fires by `deadline`. An earlier setting stands, so moving a deadline back is free.
    #[inline]
    pub fn fire_by(&mut self, index: u32, deadline: Instant, now: Instant) {
        let tick = (deadline.as_nanos() >> TICK_BITS) + 1;
        if deadline != Instant::NEVER && tick < self.timers[index as usize].tick {
            self.insert(index, tick, now);
        }
    }

    fn insert(&mut self, index: u32, tick: u64, now: Instant) {
        self.cancel(index);
        self.base = self.base.max(self.earliest.min(now.as_nanos() >> TICK_BITS));
        let tick = tick.clamp(self.base, self.base + SLOTS - 1);
        let slot = (tick % SLOTS) as usize;
        let next = core::mem::replace(&mut self.heads[slot], index);
        if next != NONE {
            self.timers[next as usize].previous = index;
        }
        self.timers[index as usize] = Timer { tick, previous: NONE, next };
        self.occupied[slot / 64] |= 1 << (slot % 64);
        self.earliest = self.earliest.min(tick);
    }

    /// Stops `index` from firing.
    pub fn cancel(&mut self, index: u32) {
        let Timer { tick, previous, next } = self.timers[index as usize];
        if tick == UNSET {
            return;
        }
        self.timers[index as usize].tick = UNSET;
        if next != NONE {
            self.timers[next as usize].previous = previous;
        }
        let slot = (tick % SLOTS) as usize;
        if previous != NONE {
            self.timers[previous as usize].next = next;
        } else {
            self.heads[slot] = next;
            self.occupied[slot / 64] &= !(u64::from(next == NONE) << (slot % 64));
        }
    }

    /// No timer fires before this time.
    #[inline]
    pub fn next_deadline(&self) -> Instant {
        Instant::from_nanos(self.earliest.saturating_mul(1 << TICK_BITS))
    }

    #[inline(always)]
    pub fn is_due(&self, now: Instant) -> bool {
        self.earliest <= now.as_nanos() >> TICK_BITS
    }

    /// Removes and returns a timer that is due.
    #[inline]
    pub fn pop_due(&mut self, now: Instant) -> Option<u32> {
        while self.is_due(now) {
            match self.heads[(self.earliest % SLOTS) as usize] {
                NONE => self.earliest = self.next_occupied(),
                index => {
                    self.cancel(index);
                    return Some(index);
                }
            }
        }
        None
    }

    fn next_occupied(&self) -> u64 {
        let mut tick = self.earliest;
        while tick < self.base + SLOTS {
            match self.occupied[(tick % SLOTS / 64) as usize] >> (tick % 64) {
                0 => tick = (tick | 63) + 1,
                bits => return tick + u64::from(bits.trailing_zeros()),
            }
        }
        UNSET
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_timer_is_late_lost_or_fired_after_cancelling() {
        let (mut wheel, mut deadlines) = (Wheel::new(50), [UNSET; 50]);
        let at = Instant::from_nanos;
        let (mut now, mut random, mut fired) = (1 << 40, 1u64, 0);
        for _ in 0..100_000 {
            random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let index = (random >> 33) as usize % 50;
            if random >> 60 == 0 {
                wheel.cancel(index as u32);
                deadlines[index] = UNSET;
            } else {
                deadlines[index] = deadlines[index].min(now + (1 << ((random >> 40) % 28)));
                wheel.fire_by(index as u32, at(deadlines[index]), at(now));
            }
            now += 1 << ((random >> 50) % 27) >> ((random >> 20) % 12);
            while let Some(index) = wheel.pop_due(at(now)) {
                let deadline = &mut deadlines[index as usize];
                assert_ne!(*deadline, UNSET);
                if *deadline <= now {
                    (*deadline, fired) = (UNSET, fired + 1);
                }
                wheel.fire_by(index, at(*deadline), at(now));
            }
            let first = deadlines.into_iter().min().unwrap();
            assert!(
                first > now - (1 << TICK_BITS)
                    && wheel.next_deadline().as_nanos() <= first.saturating_add(1 << TICK_BITS)
            );
        }
        assert!(fired > 10_000);
    }
}
