//! Sleeping as the real libraries do, which is in `read(2)` on a descriptor that the program can see.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

use adverb::{Error, Result};
use rustix::fs::{OFlags, fcntl_getfl};

use crate::call;

unsafe extern "C-unwind" {
    /// Declared here because `pthread_cancel` unwinds out of it.
    fn poll(fds: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
}

/// Waits until `fd` is readable. It gives `EAGAIN` if the program made it non-blocking, and `EINTR` after a signal
/// whose handler does not ask for `SA_RESTART`.
///
/// It is a cancellation point: call it from an `extern "C-unwind"` function, outside [`call::guarded`], with no lock.
pub fn readable(fd: BorrowedFd<'_>) -> Result<()> {
    if fcntl_getfl(fd).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK)) {
        return Err(Error::new(libc::EAGAIN, "no event is waiting"));
    }
    let mut watched = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: `watched` is one valid entry.
    while unsafe { poll(&mut watched, 1, -1) } < 0 {
        let cause = std::io::Error::last_os_error();
        if cause.raw_os_error() != Some(libc::EINTR) || some_handler_interrupts() {
            return Err(call::os("wait for an event", cause));
        }
    }
    if watched.revents & libc::POLLNVAL != 0 {
        return Err(Error::new(libc::EBADF, "the descriptor for events was closed"));
    }
    Ok(())
}

/// `poll` fails after any handler and does not say which ran, so this asks whether any would have interrupted `read`.
fn some_handler_interrupts() -> bool {
    const FAULTS: [c_int; 6] =
        [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT, libc::SIGTRAP];
    (1..=libc::SIGRTMAX()).filter(|signal| !FAULTS.contains(signal)).any(|signal| {
        let mut action = MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: this only reads the disposition, and zeroes stand for the default one if it cannot.
        let action = unsafe {
            libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
            action.assume_init()
        };
        ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
            && action.sa_flags & libc::SA_RESTART == 0
    })
}

/// Calls `take` until it gives something, and sleeps on `fd` in between. The rules are those of [`readable`].
pub fn until<T>(name: &str, fd: BorrowedFd<'_>, mut take: impl FnMut() -> Result<Option<T>>) -> Option<T> {
    loop {
        let error = match call::guarded(&mut take) {
            Ok(Some(taken)) => return Some(taken),
            Ok(None) => match readable(fd) {
                Ok(()) => continue,
                Err(error) => error,
            },
            Err(error) => error,
        };
        call::fail(name, &error);
        return None;
    }
}
