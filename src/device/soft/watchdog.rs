//! Tells the progress thread that the program has stopped polling, without waking it while the program polls.
//!
//! Waking a thread on the poller's core costs tens of microseconds, which would set the 99th percentile of every
//! latency. Moving a timer on costs a tenth of that, so pollers do so once a tick, and the timer seldom fires.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use crate::error::{Error, Result};

/// A descriptor that becomes readable when the timer fires. Races between pollers only blur the times in it.
pub struct Watchdog {
    timer: OwnedFd,
    pub tick: u64,
    polled_at: AtomicU64,
    fires_at: AtomicU64,
}

impl Watchdog {
    pub fn new(tick: u64) -> Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .map_err(|cause| Error::os("create a timer", cause).cure("raise `ulimit -n`"))?;
        Ok(Self { timer, tick, polled_at: AtomicU64::new(0), fires_at: AtomicU64::new(0) })
    }

    #[inline]
    pub fn note_poll(&self, now: u64) {
        self.polled_at.store(now, Relaxed);
    }

    pub fn polled_at(&self) -> u64 {
        self.polled_at.load(Relaxed)
    }

    /// Whether the timer is set, and fires within half a tick.
    #[inline]
    pub fn is_about_to_fire(&self, now: u64) -> bool {
        self.fires_at.load(Relaxed).wrapping_sub(now) < self.tick / 2
    }

    /// Sets the timer for one and a half ticks after `now`.
    #[cold]
    pub fn wind(&self, now: u64) {
        let at = now + self.tick + self.tick / 2;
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
