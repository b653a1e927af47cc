//! What C passes by pointer: handles, strings and arrays.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::call::{guard, guard_or};
use crate::error::{Error, Result};
use crate::fork::Local;

/// An argument that may not be NULL.
#[inline]
pub(super) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| null(name))
}

#[cold]
pub(super) fn null(name: &str) -> Error {
    Error::invalid(format!("`{name}` is NULL"))
}

/// Hands `object` to C, until [`destroy`].
pub(super) fn give<T>(object: T) -> *mut T {
    Box::into_raw(Box::new(Local::<T>::new(object))).cast()
}

/// Runs an entry that makes an object. `*out` gets its handle, or NULL on failure.
pub(super) fn create<T>(out: Option<&mut MaybeUninit<*mut T>>, make: impl FnOnce() -> Result<T>) -> c_int {
    guard(|| {
        let out = required(out, "out")?.write(ptr::null_mut());
        *out = give(make()?);
        Ok(())
    })
}

/// Runs an entry that ends an object. In a forked child that does nothing, so `atexit` handlers are harmless there.
///
/// # Safety
/// `handle` must be NULL, or come from [`give`] and never be used again.
pub(super) unsafe fn destroy<T>(handle: *mut T) {
    let owned = handle.cast::<Local<T>>();
    guard_or((), || {
        // SAFETY: `give` made it from a box of this type, and the caller gives it up.
        unsafe {
            if !owned.is_null() && !(*owned).is_inherited() {
                drop(Box::from_raw(owned));
            }
        }
        Ok(())
    });
}

/// A string argument, or `None` for NULL.
///
/// # Safety
/// `start` must be NULL, or a C string that lasts for `'a`.
pub(super) unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: it is not null, and the caller vouches for the rest.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_str());
    text.transpose().map_err(|_| Error::invalid(format!("`{name}` is not UTF-8 text")))
}

/// An array that C has filled. With no items it may be NULL.
///
/// # Safety
/// Unless `start` is NULL, `count` items must be readable there for `'a`.
#[inline]
pub(super) unsafe fn array<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check_array(start, count, name)?;
    // SAFETY: it is aligned, not null and of a possible size, and the caller vouches for the rest.
    Ok(unsafe { slice::from_raw_parts(start, count) })
}

/// An array for the library to fill. With no items it may be NULL.
///
/// # Safety
/// Unless `start` is NULL, `count` items must be writable there, by nobody else, for `'a`.
#[inline]
pub(super) unsafe fn array_out<'a, T>(
    start: *mut T,
    count: usize,
    name: &str,
) -> Result<&'a mut [MaybeUninit<T>]> {
    if count == 0 {
        return Ok(&mut []);
    }
    check_array(start, count, name)?;
    // SAFETY: as in `array`.
    Ok(unsafe { slice::from_raw_parts_mut(start.cast(), count) })
}

/// Counts are returned as `int`, and one beyond that range is a negative number passed as `size_t`.
#[inline]
fn check_array<T>(start: *const T, count: usize, name: &str) -> Result<()> {
    let most = (isize::MAX as usize / size_of::<T>()).min(c_int::MAX as usize);
    if start.is_null() {
        Err(null(name))
    } else if count > most || !start.is_aligned() {
        Err(impossible_array(start.addr(), count, name))
    } else {
        Ok(())
    }
}

#[cold]
fn impossible_array(start: usize, count: usize, name: &str) -> Error {
    Error::invalid(format!(
        "`{name}` cannot be {count} items at {start:#x}: it is misaligned, or the count was negative"
    ))
}
