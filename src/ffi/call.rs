//! How a call ends: a value, or a negative errno with the thread's message. No panic gets past here.

use std::any::Any;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use crate::error::{Error, Result};
use crate::fork::PerProcess;

const MESSAGE_CAPACITY: usize = 2048;

thread_local! {
    // Of a fixed size, so that a failed post allocates nothing and a thread leaves nothing behind.
    static MESSAGE: [Cell<u8>; MESSAGE_CAPACITY] = const { [const { Cell::new(0) }; MESSAGE_CAPACITY] };
}

/// Runs an entry that returns 0 or a negative errno.
#[inline]
pub(super) fn guard(body: impl FnOnce() -> Result<()>) -> c_int {
    guard_int(|| body().map(|()| 0))
}

/// Runs an entry that returns a count, a descriptor or a negative errno.
#[inline]
pub(super) fn guard_int(body: impl FnOnce() -> Result<c_int>) -> c_int {
    run(body).unwrap_or_else(|errno| -errno)
}

/// Runs an entry that has no room for an errno, and returns `fallback` if it fails.
#[inline]
pub(super) fn guard_or<T>(fallback: T, body: impl FnOnce() -> Result<T>) -> T {
    run(body).unwrap_or(fallback)
}

#[inline]
fn run<T>(body: impl FnOnce() -> Result<T>) -> std::result::Result<T, c_int> {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(record(error)),
        Err(panic) => Err(record(bug(&*panic))),
    }
}

#[cold]
fn bug(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
    let text = text.unwrap_or("a panic");
    Error::new(
        libc::ENOTRECOVERABLE,
        format!("a bug in adverb: {text}; close the device, and please report it"),
    )
}

#[cold]
fn record(error: Error) -> c_int {
    let text = error.message();
    let end =
        (0..=text.len().min(MESSAGE_CAPACITY - 1)).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    MESSAGE.with(|message| {
        message.iter().zip(&text.as_bytes()[..end]).for_each(|(cell, &byte)| cell.set(byte));
        message[end].set(0);
    });
    error.errno()
}

/// The message of this thread's latest failure.
pub(super) fn last_message() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast())
}

/// `text` for C. It loses any NUL that it holds.
pub(super) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "")).unwrap_or_default()
}

/// A constant name as a C string that lasts as long as the process.
pub(super) fn static_name(name: &'static str) -> *const c_char {
    static NAMES: PerProcess<Mutex<BTreeMap<&str, CString>>> = PerProcess::new();
    NAMES
        .get()
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .entry(name)
        .or_insert_with(|| c_string(name))
        .as_ptr()
}
