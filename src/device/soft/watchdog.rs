//! Tells the progress thread that the program has stopped polling, without waking it while the program polls.
//!
//! Waking a thread on the poller's core costs tens of microseconds, which would set the 99th percentile of every
//! latency. So pollers move a timer on once a tick, and it seldom fires. Even that takes as long as a round trip in a
//! virtual machine, so they move it further for as long as traffic is dense.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use crate::error::{Error, Result};

/// Traffic is dense if this many polls have found packets since the timer was last moved on.
const DENSE_POLLS: u32 = 32;

/// A descriptor that becomes readable when the timer fires. Races between pollers only blur the times in it.
pub struct Watchdog {
    timer: OwnedFd,
    pub tick: u64,
    longest_stride: u64,
    /// How far a poller last moved the timer on.
    stride: AtomicU64,
    fruitful_polls: AtomicU32,
    polled_at: AtomicU64,
    fires_at: AtomicU64,
}

impl Watchdog {
    pub fn new(tick: u64, longest_stride: u64) -> Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .map_err(|cause| Error::os("create a timer", cause).cure("raise `ulimit -n`"))?;
        let [stride, polled_at, fires_at] = [tick, 0, 0].map(AtomicU64::new);
        Ok(Self {
            timer,
            tick,
            longest_stride,
            stride,
            fruitful_polls: AtomicU32::new(0),
            polled_at,
            fires_at,
        })
    }

    #[inline]
    pub fn note_poll(&self, now: u64) {
        self.polled_at.store(now, Relaxed);
    }

    #[inline]
    pub fn note_packets(&self) {
        self.fruitful_polls.store(self.fruitful_polls.load(Relaxed).saturating_add(1), Relaxed);
    }

    pub fn polled_at(&self) -> u64 {
        self.polled_at.load(Relaxed)
    }

    /// Whether the timer is set, and fires within half a tick.
    #[inline]
    pub fn is_about_to_fire(&self, now: u64) -> bool {
        self.fires_at.load(Relaxed).wrapping_sub(now) < self.tick / 2
    }

    /// Moves the timer on for a poller: by a tick, or by twice as much as last time if traffic is dense.
    #[cold]
    pub fn postpone(&self, now: u64) {
        let stride = match self.fruitful_polls.swap(0, Relaxed) {
            DENSE_POLLS.. => (2 * self.stride.load(Relaxed)).min(self.longest_stride),
            _ => self.tick,
        };
        self.wind(now, stride);
    }

    /// Sets the timer for `stride` and half a tick after `now`.
    pub fn wind(&self, now: u64, stride: u64) {
        let at = now + stride + self.tick / 2;
        self.stride.store(stride, Relaxed);
        self.fires_at.store(at, Relaxed);
        let it_value = Timespec { tv_sec: (at / 1_000_000_000) as _, tv_nsec: (at % 1_000_000_000) as _ };
        // It fails only for a time that is not valid.
        let _ = timerfd_settime(
            &self.timer,
            TimerfdTimerFlags::ABSTIME,
            &Itimerspec { it_interval: Timespec::default(), it_value },
        );
    }
}

impl AsFd for Watchdog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::{DENSE_POLLS, Relaxed, Watchdog};

    #[test]
    fn the_timer_moves_further_only_while_traffic_is_dense() {
        let watchdog = Watchdog::new(1000, 4000).unwrap();
        let delays = [0, DENSE_POLLS, DENSE_POLLS, DENSE_POLLS, DENSE_POLLS - 1].map(|polls| {
            (0..polls).for_each(|_| watchdog.note_packets());
            watchdog.postpone(0);
            watchdog.fires_at.load(Relaxed)
        });
        assert_eq!(delays, [1500, 2500, 4500, 4500, 1500]);
    }
}
