//! Completion queues.

#![allow(unsafe_code)]

use std::fmt;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::raw;
use crate::types::Completion;

/// Where requests report their end. It has the methods of its [`CqHandle`] too.
///
/// On a software device it cannot overflow: while it is full, requests wait to complete. Only its owner can poll it:
///
/// ```compile_fail,E0499
/// fn poll_twice(cq: &mut adverb::CompletionQueue) {
///     std::thread::scope(|threads| {
///         threads.spawn(|| cq.poll(&mut []));
///         threads.spawn(|| cq.poll(&mut []));
///     });
/// }
/// ```
#[derive(Debug)]
pub struct CompletionQueue(pub(super) CqHandle);

impl CompletionQueue {
    /// Moves completions into the start of `out`, and returns how many. It never blocks.
    #[inline]
    pub fn poll(&mut self, out: &mut [Completion]) -> Result<usize> {
        // SAFETY: a queue has one owner, its handles cannot poll, and the owner is borrowed exclusively.
        unsafe { self.0.0.poll(out) }
    }

    /// Waits for a completion, whatever its status: it spins for a millisecond, and then sleeps. It fails with
    /// `ETIMEDOUT`.
    #[inline]
    pub fn wait(&mut self, timeout: Duration) -> Result<Completion> {
        let mut one = [MaybeUninit::uninit()];
        let timed_out =
            "nothing completed in time: check that the request is signalled and that the peer is connected";
        // SAFETY: as for `poll`. A count of 1 says that the completion was written.
        unsafe {
            match self.0.0.wait(&mut one, timeout)? {
                0 => Err(Error::new(libc::ETIMEDOUT, timed_out)),
                _ => Ok(one[0].assume_init()),
            }
        }
    }

    /// A handle for other threads, which lasts while this one polls.
    pub fn handle(&self) -> CqHandle {
        self.0.clone()
    }
}

impl Deref for CompletionQueue {
    type Target = CqHandle;

    fn deref(&self) -> &CqHandle {
        &self.0
    }
}

/// A completion queue without the right to poll it: enough to create queue pairs and to sleep. Clones share it.
#[derive(Clone)]
pub struct CqHandle(pub(super) raw::CompletionQueue);

impl CqHandle {
    /// The completions that it holds, which may be more than were asked for.
    pub fn depth(&self) -> u32 {
        self.0.depth()
    }

    /// Asks for one event on [`Self::event_fd`] at the next completion; with `solicited_only`, at the next failure
    /// or solicited receive. Poll again after arming, since earlier completions raise none.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.0.arm(solicited_only)
    }

    /// The descriptor that is readable while an event waits, if the queue was created with `events`.
    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.event_fd()
    }

    /// Takes one event if there is any, without blocking.
    pub fn take_event(&self) -> Result<bool> {
        self.0.take_event()
    }

    /// The raw queue.
    pub fn as_raw(&self) -> &raw::CompletionQueue {
        &self.0
    }
}

impl fmt::Debug for CqHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CqHandle").field("depth", &self.depth()).finish()
    }
}
