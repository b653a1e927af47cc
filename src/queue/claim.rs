//! The right to run the engine. The data path takes it or leaves a note, and never waits for it.

#![allow(unsafe_code)]

use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};

use super::Guarded;
use super::atomic::{AtomicU32, Ordering};

const HELD: u32 = 1;
/// Someone left work for the holder.
const NOTE: u32 = 2;
/// One per thread in [`Claim::wait`]. They go first, or spinning pollers would starve them.
const WAITER: u32 = 4;

/// A value that one thread at a time may use.
pub struct Claim<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
    guard: Guarded,
}

// SAFETY: only the thread that set `HELD` reaches the value, with acquire and release around its turn.
unsafe impl<T: Send> Sync for Claim<T> {}

impl<T> Claim<T> {
    /// An unclaimed value.
    pub fn new(value: T) -> Self {
        Self { state: AtomicU32::new(0), value: UnsafeCell::new(value), guard: Guarded::default() }
    }

    /// Takes the claim if it is free.
    #[inline]
    pub fn try_take(&self) -> Option<Claimed<'_, T>> {
        self.state
            .compare_exchange(0, HELD, Ordering::Acquire, Ordering::Relaxed)
            .ok()
            .map(|_| self.claimed())
    }

    /// Takes the claim, or else makes sure that a later [`Claimed::release`] returns true.
    #[inline]
    pub fn take_or_leave_note(&self) -> Option<Claimed<'_, T>> {
        let update = |state| Some(if state == 0 { HELD } else { state | NOTE });
        (self.state.fetch_update(Ordering::AcqRel, Ordering::Relaxed, update) == Ok(0))
            .then(|| self.claimed())
    }

    /// Takes the claim, calling `pause` while another thread has it. Not for the data path.
    pub fn wait(&self, mut pause: impl FnMut()) -> Claimed<'_, T> {
        self.state.fetch_add(WAITER, Ordering::Relaxed);
        let take = |state| (state & HELD == 0).then(|| state - WAITER + HELD);
        while self.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, take).is_err() {
            pause();
        }
        self.claimed()
    }

    #[inline]
    fn claimed(&self) -> Claimed<'_, T> {
        self.guard.touch();
        Claimed { state: &self.state, value: &self.value }
    }
}

/// A held [`Claim`]. End it with [`Self::release`]; dropping it, as a panic does, frees it and loses any note.
pub struct Claimed<'a, T> {
    state: &'a AtomicU32,
    value: &'a UnsafeCell<T>,
}

impl<T> Claimed<'_, T> {
    /// Frees the claim. Returns true if a note was left, in which case the caller must see to the work.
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

impl<T> Drop for Claimed<'_, T> {
    fn drop(&mut self) {
        self.free();
    }
}

impl<T> Deref for Claimed<'_, T> {
    type Target = T;
    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the claim is held, so no other thread reaches the value.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Claimed<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.value.get() }
    }
}
