//! The lock that makes a queue thread-safe, as it is in libibverbs.

use std::cell::UnsafeCell;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose data stays consistent through a panic.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A mutex that can stay locked from one C call to another, as from `ibv_wr_start` to `ibv_wr_complete`.
#[derive(Default)]
pub struct Latch<T: 'static> {
    /// Touched only by the thread that holds `mutex`. It comes first so as to be dropped first.
    held: UnsafeCell<Option<MutexGuard<'static, T>>>,
    mutex: Mutex<T>,
}

impl<T> Latch<T> {
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        lock(&self.mutex)
    }

    /// Keeps `guard` until [`Self::release`].
    ///
    /// # Safety
    /// `guard` must come from this latch, which may not move while it is kept.
    #[inline]
    pub unsafe fn keep(&self, guard: MutexGuard<'_, T>) {
        // SAFETY: holding the guard makes this thread the only user of `held`, which does not outlive `mutex`.
        unsafe {
            *self.held.get() = Some(std::mem::transmute::<MutexGuard<'_, T>, MutexGuard<'static, T>>(guard))
        };
    }

    /// Works on the data, unless nobody keeps the latch.
    ///
    /// # Safety
    /// No other thread may be keeping it.
    #[inline]
    pub unsafe fn with_kept<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        // SAFETY: by the caller's promise `held` is this thread's.
        unsafe { &mut *self.held.get() }.as_deref_mut().map(work)
    }

    /// Takes back the guard that is kept.
    ///
    /// # Safety
    /// No other thread may be keeping it.
    #[inline]
    pub unsafe fn release(&self) -> Option<MutexGuard<'_, T>> {
        // SAFETY: by the caller's promise `held` is this thread's.
        unsafe { &mut *self.held.get() }.take()
    }
}
