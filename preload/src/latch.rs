//! The lock that makes a queue thread-safe, as it is in libibverbs.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

/// Locks a mutex whose data stays consistent through a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

const FREE: u8 = 0;
const HELD: u8 = 1;
/// Held with no guard, between two C calls.
const KEPT: u8 = 2;

/// A lock for the data path. It costs one atomic update where a mutex costs two, and it can stay locked from one
/// C call to another, as from `ibv_wr_start` to `ibv_wr_complete`.
#[derive(Default)]
pub struct Latch<T = ()> {
    state: AtomicU8,
    value: UnsafeCell<T>,
}

pub struct Guard<'a, T>(&'a Latch<T>);

impl<T> Latch<T> {
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        let mut attempts = 0;
        while self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_err() {
            pause(&mut attempts);
        }
        Guard(self)
    }

    /// Works on the data, unless nobody keeps the latch.
    ///
    /// # Safety
    /// No other thread may be keeping it.
    #[inline]
    pub unsafe fn with_kept<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        // SAFETY: it is kept, so no guard exists, and by the caller's promise this thread keeps it.
        (self.state.load(Relaxed) == KEPT).then(|| work(unsafe { &mut *self.value.get() }))
    }

    /// Undoes [`Guard::keep`], unless nobody keeps the latch.
    ///
    /// # Safety
    /// No other thread may be keeping it.
    #[inline]
    pub unsafe fn take_back(&self) -> Option<Guard<'_, T>> {
        (self.state.load(Relaxed) == KEPT).then(|| Guard(self))
    }
}

#[cold]
fn pause(attempts: &mut u32) {
    *attempts = attempts.saturating_add(1);
    match *attempts {
        ..64 => std::hint::spin_loop(),
        64..256 => thread::yield_now(),
        // Yielding alone would never let a holder of lower priority run. Unlike `sleep`, this is no cancellation point.
        _ => thread::park_timeout(Duration::from_micros(50)),
    }
}

impl<T> Guard<'_, T> {
    /// Leaves the latch locked until [`Latch::take_back`].
    #[inline]
    pub fn keep(self) {
        self.0.state.store(KEPT, Relaxed);
        std::mem::forget(self);
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.state.store(FREE, Release);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: a latch has one guard at a time.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.0.value.get() }
    }
}
