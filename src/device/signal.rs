//! A counter that a thread can sleep on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::error::{Error, Result};

/// A descriptor that is readable while it has been raised more often than taken. Neither blocks.
pub struct Signal(OwnedFd);

impl Signal {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE)
            .map(Self)
            .map_err(|cause| Error::os("create an event descriptor", cause).cure("raise `ulimit -n`"))
    }

    pub fn raise(&self) {
        // It could fail only after 2^64 raises.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn take(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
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
