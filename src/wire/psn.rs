//! Packet sequence numbers.

use core::ops::{Add, AddAssign, Sub};

/// A 24-bit packet sequence number. It wraps, so it has distances and no total order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Psn(u32);

impl Psn {
    /// The largest PSN, which is followed by 0.
    pub const MAX: u32 = 0xff_ffff;

    /// Keeps the low 24 bits of `value`.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & Self::MAX)
    }

    /// The number on the wire.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    /// Steps forward from `earlier` to here.
    #[inline]
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & Self::MAX
    }

    /// Whether this lies in the half of the number space behind `other`.
    #[inline]
    pub const fn is_before(self, other: Self) -> bool {
        self.since(other) > Self::MAX / 2
    }
}

impl Add<u32> for Psn {
    type Output = Self;
    #[inline]
    fn add(self, steps: u32) -> Self {
        Self::new(self.0.wrapping_add(steps))
    }
}

impl AddAssign<u32> for Psn {
    #[inline]
    fn add_assign(&mut self, steps: u32) {
        *self = *self + steps;
    }
}

impl Sub<u32> for Psn {
    type Output = Self;
    #[inline]
    fn sub(self, steps: u32) -> Self {
        Self::new(self.0.wrapping_sub(steps))
    }
}

#[cfg(test)]
mod tests {
    use super::Psn;

    #[test]
    fn order_and_distance_hold_across_the_wrap() {
        let last = Psn::new(Psn::MAX);
        assert_eq!(last + 3, Psn::new(2));
        assert_eq!((last + 3).since(last), 3);
        assert_eq!(Psn::new(0) - 1, last);
        assert!(last.is_before(last + 3));
        assert!(!(last + 3).is_before(last));
        assert!(!last.is_before(last));
    }
}
