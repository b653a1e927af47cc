//! Ownership of rdma-core's objects, and its three ways of reporting failure.

use std::ffi::{CStr, c_int, c_void};
use std::fmt::Display;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use rdma_sys::{ibv_device, ibv_get_device_name};

use crate::error::{Error, Result};

/// An object that is destroyed on drop. A struct lists it before the parents that must outlive it.
pub struct Handle<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs and librdmacm lock their objects internally.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes what a constructor returned: null means that `errno` has the reason why it could not `action`.
    ///
    /// # Safety
    /// `object` must be null or newly created, and `destroy` its destructor.
    pub unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        action: impl Display,
    ) -> Result<Self> {
        match NonNull::new(object) {
            Some(object) => Ok(Self { object, destroy }),
            None => Err(Error::os(action, io::Error::last_os_error())),
        }
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and its children, which keep it alive, are gone.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

/// Checks a call that returns an errno, or -1 with `errno` set. Some providers negate theirs.
pub fn check(code: c_int, action: impl Display) -> Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(Error::os(action, io::Error::last_os_error())),
        code => Err(Error::os(action, io::Error::from_raw_os_error(code.abs()))),
    }
}

/// Checks a call that reads a non-blocking descriptor, and says whether there was anything to read.
pub fn check_ready(code: c_int, action: &str) -> Result<bool> {
    if code != 0 && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock {
        return Ok(false);
    }
    check(code, action).map(|()| true)
}

pub fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    rustix::io::ioctl_fionbio(fd, true).map_err(|e| Error::os("make an event descriptor non-blocking", e))
}

/// Adds the cure for the usual reason why pinning memory fails.
pub fn blame_memlock(error: Error) -> Error {
    match rustix::process::getrlimit(rustix::process::Resource::Memlock).current {
        Some(limit) if [libc::ENOMEM, libc::EPERM].contains(&error.errno()) => error.cure(format_args!(
            "this process may lock only {} KiB: run `ulimit -l unlimited`, or see `adverb info`",
            limit >> 10
        )),
        _ => error,
    }
}

/// The user's value for a queue, at a fixed address that libibverbs hands back with the queue's events.
pub struct UserContext(Box<u64>);

impl UserContext {
    pub fn new(value: u64) -> Self {
        Self(Box::new(value))
    }

    pub fn as_ptr(&self) -> *mut c_void {
        std::ptr::from_ref(&*self.0).cast_mut().cast()
    }
}

/// # Safety
/// `device` must be valid.
pub unsafe fn name_of(device: *mut ibv_device) -> String {
    // SAFETY: a device's name is a terminated string that lives as long as it does.
    unsafe { CStr::from_ptr(ibv_get_device_name(device)) }.to_string_lossy().into_owned()
}
