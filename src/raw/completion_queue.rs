//! Completion queues.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::backend::{self, Holds, dispatch};
use crate::device::soft;
use crate::error::{Error, Result};
use crate::fork::Local;
use crate::spin::spin;
use crate::types::Completion;

/// Waking takes some 50 µs, so a wait that is longer than this loses at most a twentieth by sleeping.
const SPIN: Duration = Duration::from_millis(1);

/// Where requests report their end. Clones share it.
///
/// On a software device it cannot overflow: while it is full, requests wait to complete.
#[derive(Clone)]
pub struct CompletionQueue(
    pub(super) Local<backend::CompletionQueue>,
    /// It is on hardware.
    #[cfg(all(feature = "capi", feature = "verbs"))]
    crate::fork::LocalFlag,
);

impl CompletionQueue {
    pub(super) fn new(inner: backend::CompletionQueue) -> Self {
        #[cfg(all(feature = "capi", feature = "verbs"))]
        let is_hardware = crate::fork::LocalFlag::new(matches!(inner, backend::CompletionQueue::Verbs(_)));
        Self(
            Local::new(inner),
            #[cfg(all(feature = "capi", feature = "verbs"))]
            is_hardware,
        )
    }

    #[cfg(all(feature = "capi", feature = "verbs"))]
    #[inline]
    pub(crate) fn on_hardware(&self) -> Option<&crate::device::verbs::CompletionQueue> {
        // SAFETY: the flag is set only for that back end.
        self.1.is_set().then(|| unsafe { backend::Holds::get(self.0.peek()).unwrap_unchecked() })
    }

    /// Moves completions into the start of `out`, and returns how many. It never blocks.
    ///
    /// # Safety
    /// No other thread may be polling this queue.
    #[inline]
    pub unsafe fn poll(&self, out: &mut [Completion]) -> Result<usize> {
        // SAFETY: the layouts are the same, and only whole completions are written.
        unsafe { self.poll_uninit(&mut *(std::ptr::from_mut(out) as *mut [MaybeUninit<Completion>])) }
    }

    /// Like [`Self::poll`], for a buffer that need not be initialised.
    ///
    /// # Safety
    /// No other thread may be polling this queue.
    #[inline]
    pub unsafe fn poll_uninit(&self, out: &mut [MaybeUninit<Completion>]) -> Result<usize> {
        // SAFETY: the caller's promise is the same.
        dispatch!(CompletionQueue, self.0.get()?, |cq| Ok(unsafe { cq.poll(out) }), |cq| cq.poll(out))
    }

    /// Like [`Self::poll_uninit`], but waits for the first completion: it spins for a millisecond, and then sleeps.
    /// Returns 0 once `timeout` has passed.
    ///
    /// # Safety
    /// No other thread may be polling this queue.
    #[inline]
    pub unsafe fn wait(&self, out: &mut [MaybeUninit<Completion>], timeout: Duration) -> Result<usize> {
        if out.is_empty() {
            return Err(Error::invalid("waiting needs room for at least one completion"));
        }
        // SAFETY: the caller's promise is the same.
        let poll = || Ok(Some(unsafe { self.poll_uninit(out) }?).filter(|&count| count > 0));
        match spin(timeout.min(SPIN), poll)? {
            Some(count) => Ok(count),
            // SAFETY: as above.
            None => unsafe { self.sleep(out, timeout.saturating_sub(SPIN)) },
        }
    }

    /// # Safety
    /// No other thread may be polling this queue.
    #[cold]
    unsafe fn sleep(&self, out: &mut [MaybeUninit<Completion>], timeout: Duration) -> Result<usize> {
        let (started, mut count) = (Instant::now(), 0);
        while count == 0
            && let Some(left) = timeout.checked_sub(started.elapsed()).filter(|left| !left.is_zero())
        {
            count = dispatch!(
                CompletionQueue,
                self.0.get()?,
                // SAFETY: the caller's promise is the same.
                |cq| unsafe {
                    cq.sleep(left);
                    cq.poll(out)
                },
                |cq| cq.poll_or_sleep(out, left)?
            );
        }
        Ok(count)
    }

    /// The completions that it holds, which may be more than were asked for.
    pub fn depth(&self) -> u32 {
        dispatch!(CompletionQueue, self.0.peek(), |cq| cq.depth())
    }

    /// Changes its depth, and keeps the completions that it holds. Software devices only.
    ///
    /// # Safety
    /// No other thread may be polling or resizing this queue.
    pub unsafe fn resize(&self, depth: u32) -> Result<()> {
        let cq: &soft::CompletionQueue = self.0.get()?.in_software("resize a completion queue")?;
        super::check_cq_depth(depth, &cq.device_info().limits)?;
        // SAFETY: the caller's promise is the same.
        unsafe { cq.resize(depth) }
    }

    /// Removes the completions of one queue pair, and keeps the others in order. Software devices only.
    ///
    /// # Safety
    /// No other thread may be polling or resizing this queue.
    pub unsafe fn discard(&self, qpn: u32) -> Result<()> {
        let cq: &soft::CompletionQueue = self.0.get()?.in_software("discard completions")?;
        // SAFETY: the caller's promise is the same.
        unsafe { cq.discard(qpn) };
        Ok(())
    }

    /// Asks for one event on [`Self::event_fd`] at the next completion; with `solicited_only`, at the next failure
    /// or solicited receive. Poll again after arming, since earlier completions raise none.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        dispatch!(CompletionQueue, self.0.get()?, |cq| cq.arm(solicited_only))
    }

    /// The descriptor that is readable while an event waits, if the queue was created with `events`.
    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        dispatch!(CompletionQueue, self.0.peek(), |cq| cq.event_fd())
    }

    /// Takes one event if there is any, without blocking.
    pub fn take_event(&self) -> Result<bool> {
        dispatch!(CompletionQueue, self.0.get()?, |cq| cq.take_event())
    }
}
