//! The clock behind timers and completion timestamps.

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds on `CLOCK_MONOTONIC`.
#[inline]
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The same, for the engine.
#[inline]
pub(crate) fn instant() -> crate::time::Instant {
    crate::time::Instant::from_nanos(now())
}
