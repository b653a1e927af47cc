//! Points and spans of time, in nanoseconds. Whoever runs the engine says what time it is.
//!
//! `core::time::Duration` takes two words and a carry, which the data path would pay for at every packet.

use core::ops::{Add, AddAssign, Div, Mul, Shl, Sub};
use core::time::Duration;

/// A point on a monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(u64);

/// The time between two [`Instant`]s. Arithmetic on either stops at zero and at the largest value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interval(u64);

impl Instant {
    /// Before anything happened: a deadline that has passed.
    pub const ZERO: Self = Self(0);
    /// A deadline that never comes.
    pub const NEVER: Self = Self(u64::MAX);

    #[inline]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    #[inline]
    pub const fn as_nanos(self) -> u64 {
        self.0
    }
}

impl Interval {
    pub const ZERO: Self = Self(0);

    #[inline]
    pub const fn nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    #[inline]
    pub const fn micros(micros: u64) -> Self {
        Self(micros * 1_000)
    }

    #[inline]
    pub const fn millis(millis: u64) -> Self {
        Self(millis * 1_000_000)
    }

    #[inline]
    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    #[inline]
    pub const fn as_micros(self) -> u64 {
        self.0 / 1_000
    }
}

impl From<Duration> for Interval {
    fn from(duration: Duration) -> Self {
        Self(duration.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

impl From<Interval> for Duration {
    fn from(interval: Interval) -> Self {
        Self::from_nanos(interval.0)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident: |$a:ident: $left:ty, $b:ident: $right:ty| -> $out:ident $body:block)*) => {$(
        impl $trait<$right> for $left {
            type Output = $out;
            #[inline]
            fn $method(self, $b: $right) -> $out {
                let $a = self;
                $out($body)
            }
        }
    )*};
}

operators! {
    Add add: |a: Instant, b: Interval| -> Instant { a.0.saturating_add(b.0) }
    Sub sub: |a: Instant, b: Interval| -> Instant { a.0.saturating_sub(b.0) }
    Sub sub: |a: Instant, b: Instant| -> Interval { a.0.saturating_sub(b.0) }
    Add add: |a: Interval, b: Interval| -> Interval { a.0.saturating_add(b.0) }
    Sub sub: |a: Interval, b: Interval| -> Interval { a.0.saturating_sub(b.0) }
    Mul mul: |a: Interval, factor: u64| -> Interval { a.0.saturating_mul(factor) }
    Div div: |a: Interval, divisor: u64| -> Interval { a.0 / divisor }
    Shl shl: |a: Interval, doublings: u8| -> Interval { a.0.saturating_mul(1 << doublings.min(63)) }
}

impl AddAssign<Interval> for Instant {
    #[inline]
    fn add_assign(&mut self, interval: Interval) {
        *self = *self + interval;
    }
}
