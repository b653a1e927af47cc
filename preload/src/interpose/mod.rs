//! The C library's functions that the drop-in stands in front of.

mod loader;
mod paths;

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The definition that a function would have without us.
struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

/// The [`Next`] of the function with that name.
macro_rules! next {
    ($name:ident) => {
        $crate::interpose::Next::new(concat!(stringify!($name), "\0"))
    };
}
use next;

impl Next {
    const fn new(terminated: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(terminated.as_bytes()) else { panic!("it lacks its NUL") };
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    /// Null if the C library has no such function.
    #[inline]
    fn address(&self) -> *mut c_void {
        let known = self.address.load(Relaxed);
        if known.is_null() { self.look_up() } else { known }
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        // SAFETY: the name is terminated.
        let mut found = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) };
        if found.is_null() {
            found = loader::obsolete(self.name);
        }
        self.address.store(found, Relaxed);
        found
    }
}

/// fio's jobs and Python's `multiprocessing` end this way, which runs no exit handler.
#[unsafe(no_mangle)]
extern "C" fn _exit(status: c_int) -> ! {
    crate::adapter::report_before_exit();
    loop {
        // SAFETY: it ends the process.
        unsafe { libc::syscall(libc::SYS_exit_group, status) };
    }
}

#[unsafe(no_mangle)]
extern "C" fn _Exit(status: c_int) -> ! {
    _exit(status)
}
