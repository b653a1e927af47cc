//! The library's own threads.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};

use crate::error::{Error, Result};
use crate::memory::headroom;

/// Rust's default.
const STACK: usize = 2 << 20;

/// Starts a thread with every signal blocked, so that the program's handlers never run on it. Only its own faults
/// get through, which would otherwise end the process unhandled.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    headroom::check(STACK)?;
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `all`, and the first mask call `before`. The thread inherits the mask between.
    let spawned = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigdelset(all.as_mut_ptr(), libc::SIGSEGV);
        libc::sigdelset(all.as_mut_ptr(), libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = Builder::new().name(name.into()).stack_size(STACK).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        spawned
    };
    spawned.map_err(|cause| {
        Error::os(format_args!("start the thread {name}"), cause).cure("check `ulimit -u` and `ulimit -v`")
    })
}
