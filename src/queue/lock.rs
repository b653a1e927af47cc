//! The right to run the engine. The data path takes it or leaves a note, and never waits for it.

#![allow(unsafe_code)]

use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};

use super::Guarded;
use super::atomic::{AtomicU32, Ordering};

const HELD: u32 = 1;
/// Someone left work for the holder.
const NOTE: u32 = 2;
/// One per thread in [`EngineLock::wait`]. They go first, or spinning pollers would starve them.
const WAITER: u32 = 4;

/// A value that one thread at a time may use.
pub struct EngineLock<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
    guard: Guarded,
}

// SAFETY: only the thread that set `HELD` reaches the value, with acquire and release around its turn.
unsafe impl<T: Send> Sync for EngineLock<T> {}

impl<T> EngineLock<T> {
    /// An unlocked value.
    pub fn new(value: T) -> Self {
        Self { state: AtomicU32::new(0), value: UnsafeCell::new(value), guard: Guarded::default() }
    }

    /// Takes the lock if it is free.
    #[inline]
    pub fn try_take(&self) -> Option<Locked<'_, T>> {
        self.state.compare_exchange(0, HELD, Ordering::Acquire, Ordering::Relaxed).ok().map(|_| self.locked())
    }

    /// Takes the lock, or else makes sure that a later [`Locked::release`] returns true.
    #[inline]
    pub fn take_or_leave_note(&self) -> Option<Locked<'_, T>> {
        let update = |state| Some(if state == 0 { HELD } else { state | NOTE });
        (self.state.fetch_update(Ordering::AcqRel, Ordering::Relaxed, update) == Ok(0)).then(|| self.locked())
    }

    /// Takes the lock, calling `pause` while another thread has it. Not for the data path.
    pub fn wait(&self, mut pause: impl FnMut()) -> Locked<'_, T> {
        self.state.fetch_add(WAITER, Ordering::Relaxed);
        let take = |state| (state & HELD == 0).then(|| state - WAITER + HELD);
        while self.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, take).is_err() {
            pause();
        }
        self.locked()
    }

    #[inline]
    fn locked(&self) -> Locked<'_, T> {
        self.guard.touch();
        Locked { state: &self.state, value: &self.value }
    }
}

/// A held [`EngineLock`]. End it with [`Self::release`]; dropping it, as a panic does, frees it and loses any note.
pub struct Locked<'a, T> {
    state: &'a AtomicU32,
    value: &'a UnsafeCell<T>,
}

impl<T> Locked<'_, T> {
    /// Frees the lock. Returns true if a note was left, in which case the caller must see to the work.
    #[inline]
    #[must_use]
    pub fn release(self) -> bool {
        core::mem::ManuallyDrop::new(self).free()
    }

    #[inline]
    fn free(&self) -> bool {
        self.state.fetch_and(!(HELD | NOTE), Ordering::AcqRel) & NOTE != 0
    }
}

impl<T> Drop for Locked<'_, T> {
    fn drop(&mut self) {
        self.free();
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;
    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held, so no other thread reaches the value.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Locked<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.value.get() }
    }
}
