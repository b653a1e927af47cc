//! A thread of the drop-in's own, which sleeps on one descriptor.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use adverb::Result;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::call;

/// Dropping it ends the thread, and waits for that.
pub struct Worker {
    alarm: Arc<Alarm>,
    thread: Option<JoinHandle<()>>,
}

/// The thread's side.
pub struct Alarm {
    bell: OwnedFd,
    stopping: AtomicBool,
}

impl Worker {
    /// The thread takes none of the program's signals.
    pub fn start(name: &str, work: impl FnOnce(&Alarm) + Send + 'static) -> Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|e| call::os("create a descriptor for events", e))?;
        let alarm = Arc::new(Alarm { bell, stopping: false.into() });
        let for_thread = alarm.clone();
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: each set is written before it is read. The thread inherits the mask in between.
        let thread = unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
            let thread = thread::Builder::new().name(name.into()).spawn(move || work(&for_thread));
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
            thread
        };
        Ok(Self { alarm, thread: Some(thread.map_err(|e| call::os("start a thread for events", e))?) })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.alarm.stopping.store(true, Ordering::Release);
        if ring(self.alarm.as_fd()) {
            self.thread.take().map(JoinHandle::join);
        }
    }
}

/// Ends the present or the next [`Alarm::sleep`]. A signal handler may call it.
pub fn ring(alarm: BorrowedFd<'_>) -> bool {
    rustix::io::write(alarm, &1u64.to_ne_bytes()).is_ok()
}

impl Alarm {
    /// Sleeps until `fd` is readable, `timeout` passes or somebody rings. Returns false if the thread must end.
    pub fn sleep(&self, fd: BorrowedFd<'_>, timeout: Option<Duration>) -> bool {
        let mut watched = [PollFd::new(&self.bell, PollFlags::IN), PollFd::new(&fd, PollFlags::IN)];
        let _ = poll(&mut watched, timeout.and_then(|time| Timespec::try_from(time).ok()).as_ref());
        // A program that closes every descriptor has closed ours too.
        if watched.iter().any(|entry| entry.revents().contains(PollFlags::NVAL)) {
            return false;
        }
        if !watched[0].revents().is_empty() {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
        !self.stopping.load(Ordering::Acquire)
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
