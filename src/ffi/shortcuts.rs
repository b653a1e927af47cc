//! The commonest calls on an RDMA NIC, without the frame that building an error needs.
//!
//! Each returns `None`, having done nothing, unless all is as expected. The general path then takes the call.
//! Nothing here can panic.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::slice;

use super::call::guard;
use crate::device::verbs::{self, Declined};
use crate::raw;
use crate::types::Completion;

/// # Safety
/// `requests` must be NULL or `count` readable requests.
#[inline(always)]
pub(super) unsafe fn post_lone<R>(
    requests: *const R,
    count: usize,
    posted: Option<&mut MaybeUninit<usize>>,
    submit: impl FnOnce(&R) -> Option<Result<(), Declined>>,
) -> Option<c_int> {
    if count != 1 || !requests.is_aligned() {
        return None;
    }
    // SAFETY: it is aligned, and the caller vouches for the rest.
    match submit(unsafe { requests.as_ref() }?)? {
        Ok(()) => {
            posted.map(|posted| posted.write(1));
            Some(0)
        }
        Err(declined) => Some(post_failed(declined, posted)),
    }
}

#[cold]
#[inline(never)]
fn post_failed(declined: Declined, posted: Option<&mut MaybeUninit<usize>>) -> c_int {
    posted.map(|posted| posted.write(0));
    guard(|| Err(declined.into()))
}

/// # Safety
/// Unless `completions` is NULL, `capacity` of them must be writable there.
#[inline(always)]
pub(super) unsafe fn poll(
    cq: Option<&raw::CompletionQueue>,
    completions: *mut Completion,
    capacity: usize,
) -> Option<c_int> {
    let cq = cq?.on_hardware()?;
    if completions.is_null() || !completions.is_aligned() || capacity > u16::MAX.into() {
        return None;
    }
    // SAFETY: it is aligned, not null and of a possible size, and the caller vouches for the rest.
    let out = unsafe { slice::from_raw_parts_mut(completions.cast(), capacity) };
    Some(cq.try_poll(out).map_or_else(poll_failed, |count| count as c_int))
}

#[cold]
#[inline(never)]
fn poll_failed() -> c_int {
    guard(|| Err(verbs::CompletionQueue::poll_failure()))
}
