//! The library's own threads.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::error::{Error, Result};
use crate::fork::Local;
use crate::memory::headroom;
use crate::signal::{self, Signal};

/// Rust's default.
const STACK: usize = 2 << 20;

/// Wakes a [`Worker`], and tells it when to end. Its descriptor is readable from a ring until it is cleared.
pub struct Alarm {
    signal: Signal,
    stopping: AtomicBool,
}

impl Alarm {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { signal: Signal::latch()?, stopping: false.into() }))
    }

    pub fn ring(&self) {
        self.signal.raise();
    }

    /// The thread must look at [`Self::must_stop`] after this, before it sleeps again.
    pub fn clear(&self) {
        self.signal.take();
    }

    pub fn must_stop(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    /// Sleeps until `fd` is readable, `timeout` passes or somebody rings. Returns false if the thread must end.
    pub fn sleep(&self, fd: impl AsFd, timeout: Option<Duration>) -> bool {
        let mut watched = [PollFd::new(self, PollFlags::IN), PollFd::new(&fd, PollFlags::IN)];
        // Signals are blocked here, and after any other failure it is right to look again.
        let _ = poll(&mut watched, timeout.and_then(|time| Timespec::try_from(time).ok()).as_ref());
        // A program that closes every descriptor has closed ours too.
        if watched.iter().any(|entry| entry.revents().contains(PollFlags::NVAL)) {
            return false;
        }
        if !watched[0].revents().is_empty() {
            self.clear();
        }
        !self.must_stop()
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

impl crate::engine::Notify for Alarm {
    fn raise(&self) {
        self.ring();
    }
}

/// Owns a thread. Dropping it has the thread stop, and waits for that. A forked child does neither.
pub struct Worker {
    _running: Local<Running>,
}

struct Running {
    alarm: Arc<Alarm>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// Starts `work`, which must watch `alarm`. Every signal is blocked, so the program's handlers never run on it.
    /// Only its own faults get through, which would otherwise end the process unhandled.
    pub fn spawn(name: &str, alarm: Arc<Alarm>, work: impl FnOnce(&Alarm) + Send + 'static) -> Result<Self> {
        headroom::check(STACK)?;
        let (mut all, mut before, its_own) = (MaybeUninit::uninit(), MaybeUninit::uninit(), alarm.clone());
        // SAFETY: `sigfillset` initialises `all`, and the first mask call `before`. The thread inherits the mask between.
        let spawned = unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::sigdelset(all.as_mut_ptr(), libc::SIGSEGV);
            libc::sigdelset(all.as_mut_ptr(), libc::SIGBUS);
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
            let spawned = Builder::new().name(name.into()).stack_size(STACK).spawn(move || work(&its_own));
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
            spawned
        };
        let thread = spawned.map_err(|cause| {
            Error::os(format_args!("start the thread {name}"), cause)
                .cure("check `ulimit -u` and `ulimit -v`")
        })?;
        Ok(Self { _running: Local::new(Running { alarm, thread: Some(thread) }) })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.alarm.stopping.store(true, Ordering::Release);
        if signal::raise(&self.alarm) {
            self.thread.take().map(JoinHandle::join);
        }
    }
}
