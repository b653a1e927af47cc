//! What needs no device: the version, the clock, and words for failures.

use std::ffi::c_char;
use std::ptr;

use super::call::{guard_or, last_message, static_name};
use crate::clock;
use crate::types::{EventKind, Status};

/// The version of the library that is loaded, such as "1.2.3". The ADV_VERSION_ macros give the header's.
#[unsafe(no_mangle)]
pub extern "C" fn adv_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The cause and the cure of this thread's latest failed call, or "". The thread's next failure overwrites it.
#[unsafe(no_mangle)]
pub extern "C" fn adv_last_error() -> *const c_char {
    last_message()
}

/// A completion status as a constant string without its prefix, such as "RETRY_EXCEEDED".
#[unsafe(no_mangle)]
pub extern "C" fn adv_status_name(status: u32) -> *const c_char {
    guard_or(ptr::null(), || Ok(static_name(Status(status).name())))
}

/// The likely cause and the cure of a completion status, as a constant string.
#[unsafe(no_mangle)]
pub extern "C" fn adv_status_message(status: u32) -> *const c_char {
    Status(status).explanation().as_ptr()
}

/// An event's kind as a constant string without its prefix, such as "QP_ACCESS".
#[unsafe(no_mangle)]
pub extern "C" fn adv_event_name(kind: u32) -> *const c_char {
    guard_or(ptr::null(), || Ok(static_name(EventKind(kind).name())))
}

/// Nanoseconds on the clock behind completion timestamps, which is CLOCK_MONOTONIC.
#[unsafe(no_mangle)]
pub extern "C" fn adv_clock_ns() -> u64 {
    guard_or(0, || Ok(clock::now()))
}
