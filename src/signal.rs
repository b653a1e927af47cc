//! An eventfd.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::error::{Error, Result};

/// A descriptor that is readable from when it is raised until it is taken. Neither blocks.
pub struct Signal(OwnedFd);

impl Signal {
    /// One that must be taken as often as it was raised.
    pub fn new() -> Result<Self> {
        Self::with(EventfdFlags::SEMAPHORE)
    }

    /// One that a single take clears.
    pub fn latch() -> Result<Self> {
        Self::with(EventfdFlags::empty())
    }

    fn with(flags: EventfdFlags) -> Result<Self> {
        eventfd(0, flags | EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .map_err(|cause| Error::os("create an event descriptor", cause).cure("raise `ulimit -n`"))
    }

    pub fn raise(&self) {
        raise(self);
    }

    /// Returns whether it was raised.
    pub fn take(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

/// Raises the signal behind `fd`, which may be another process's. A signal handler may call it.
///
/// Returns false if the count is at its top, or the program has closed the descriptor.
pub fn raise(fd: impl AsFd) -> bool {
    rustix::io::write(fd, &1u64.to_ne_bytes()).is_ok()
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl crate::engine::Notify for Signal {
    fn raise(&self) {
        Self::raise(self);
    }
}
