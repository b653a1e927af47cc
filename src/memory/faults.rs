//! The handler that turns a fault in a copy from or to a region into an error.
//!
//! The kernel reports an unmapping only after it is done, and in some sandboxes not at all, so a copy can run into the
//! hole. Every other SIGSEGV and SIGBUS goes on to the handler that was there before.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::{transmute, zeroed};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Mutex, PoisonError};

use super::access;
use crate::fork::PerProcess;

/// Our place in the chain of one signal's handlers.
struct Chain {
    signal: c_int,
    installed: AtomicBool,
    /// Null, or a box that lasts until the next is stored.
    previous: AtomicPtr<libc::sigaction>,
}

static CHAINS: [Chain; 2] = [Chain::new(libc::SIGSEGV), Chain::new(libc::SIGBUS)];
static USERS: PerProcess<Mutex<usize>> = PerProcess::new();

/// The handler is installed while one of these lives.
pub struct FaultHandler(());

impl FaultHandler {
    pub fn install() -> Self {
        let mut users = USERS.get().lock().unwrap_or_else(PoisonError::into_inner);
        *users += 1;
        CHAINS.iter().for_each(Chain::join);
        Self(())
    }
}

impl Drop for FaultHandler {
    fn drop(&mut self) {
        let mut users = USERS.get().lock().unwrap_or_else(PoisonError::into_inner);
        *users -= 1;
        if *users == 0 {
            CHAINS.iter().for_each(Chain::leave);
        }
    }
}

impl Chain {
    const fn new(signal: c_int) -> Self {
        Self { signal, installed: AtomicBool::new(false), previous: AtomicPtr::new(null_mut()) }
    }

    fn current(&self) -> libc::sigaction {
        // SAFETY: the struct is plain numbers, which the call fills in.
        unsafe {
            let mut action = zeroed();
            libc::sigaction(self.signal, null(), &mut action);
            action
        }
    }

    fn join(&self) {
        let previous = self.current();
        // A later handler may pass faults on to ours, so joining above it would make a loop.
        if self.installed.swap(true, Relaxed) && previous.sa_sigaction != libc::SIG_DFL {
            return;
        }
        let sa_flags = previous.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO | libc::SA_ONSTACK;
        let ours = libc::sigaction { sa_sigaction: on_fault as *const () as usize, sa_flags, ..previous };
        let stale = self.previous.swap(Box::into_raw(Box::new(previous)), Release);
        // SAFETY: the handler was not installed, so nothing reads the stale box, and it takes three arguments.
        unsafe {
            drop((!stale.is_null()).then(|| Box::from_raw(stale)));
            libc::sigaction(self.signal, &ours, null_mut());
        }
    }

    fn leave(&self) {
        if self.current().sa_sigaction == on_fault as *const () as usize {
            // SAFETY: `join` stored the action that it replaced.
            unsafe { libc::sigaction(self.signal, self.previous.load(Acquire), null_mut()) };
            self.installed.store(false, Relaxed);
        }
    }
}

unsafe extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: the kernel's arguments are valid, and `join` stored the previous action before installing this one.
    // On this processor a handler of one argument ignores the other two.
    unsafe {
        let is_fault = (*info).si_code > 0;
        if is_fault && access::abandon(&mut *context.cast(), (*info).si_addr().addr()) {
            return;
        }
        let previous = *CHAINS[usize::from(signal == libc::SIGBUS)].previous.load(Acquire);
        match previous.sa_sigaction {
            libc::SIG_IGN if !is_fault => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                // A fault repeats on return, and so ends the process just where it would have.
                libc::signal(signal, libc::SIG_DFL);
                if !is_fault {
                    libc::raise(signal);
                }
            }
            handler => {
                if previous.sa_flags & libc::SA_RESETHAND != 0 {
                    libc::signal(signal, libc::SIG_DFL);
                }
                transmute::<usize, Handler>(handler)(signal, info, context);
            }
        }
    }
}
