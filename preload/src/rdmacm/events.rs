//! Taking and acknowledging events, for the program and for synchronous ids.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use adverb::{Error, Result};

use super::abi::*;
use super::table::{self, Table};
use super::translate::{self, Event};
use crate::{call, wait};

unsafe extern "C-unwind" {
    /// Declared here because `pthread_cancel` unwinds out of it.
    fn pause() -> c_int;
}

/// The descriptor in a channel that the program has destroyed.
const CLOSED: c_int = -1;

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    call::pointer("rdma_create_event_channel", || table::with(Table::add_channel))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    call::value_or("rdma_destroy_event_channel", (), || {
        // rping, for one, leaves a thread waiting on it, which must go on sleeping. So its four bytes stay.
        table::with(|table| {
            table.remove_channel(channel).into_iter().for_each(|public| Box::leak(public).fd = CLOSED);
            Ok(())
        })
    });
}

/// Waits for the channel's next event, as [`wait::until`] does.
///
/// # Safety
/// `channel` must be one of ours.
pub unsafe fn take(name: &str, channel: *mut rdma_event_channel) -> Option<*mut rdma_cm_event> {
    // SAFETY: a channel's struct outlives those who may wait on it.
    let descriptor = || unsafe { (&raw const (*channel).fd).read_volatile() };
    let next = || table::with(|table| translate::next_event(table, channel));
    // SAFETY: if it is closed meanwhile, waiting on it fails or `next` does.
    let fd = Some(descriptor()).filter(|&fd| fd != CLOSED).map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
    let event = fd.and_then(|fd| wait::until(name, fd, next));
    while event.is_none() && table::with(|_| Ok(descriptor())) == Ok(CLOSED) {
        // SAFETY: it only sleeps.
        unsafe { pause() };
    }
    event.map(|event| Box::into_raw(Box::new(event)).cast())
}

/// # Safety
/// `event` must be null, or come from [`take`] and not be used again.
pub unsafe fn acknowledge(event: *mut rdma_cm_event) {
    // SAFETY: `take` made the box, and the caller gives it up.
    drop((!event.is_null()).then(|| unsafe { Box::from_raw(event.cast::<Event>()) }));
}

/// Acknowledges the event that a synchronous id holds.
pub fn release_held(table: &mut Table, id: *mut rdma_cm_id) -> Result<()> {
    // SAFETY: the id has just lost the only pointer to it.
    table
        .id(id)
        .map(|id| unsafe { acknowledge(std::mem::replace(&mut id.public().event, std::ptr::null_mut())) })
}

/// Runs a call whose `start` says whether an event will follow. A synchronous id waits for that, and holds it.
pub fn complete(name: &str, id: *mut rdma_cm_id, start: impl FnOnce(&mut Table) -> Result<bool>) -> c_int {
    let started = call::guarded(|| {
        table::with(|table| {
            if !(start(table)? && table.id(id)?.is_synchronous()) {
                return Ok(None);
            }
            release_held(table, id)?;
            Ok(Some(table.id(id)?.public().channel))
        })
    });
    let error = match started {
        Ok(None) => return 0,
        // SAFETY: the table knew the id, and its program may not destroy it during this call.
        Ok(Some(channel)) => unsafe {
            let Some(event) = take(name, channel) else { return -1 };
            (*id).event = event;
            match ((*event).event, (*event).status) {
                (_, 0) => return 0,
                (_, status @ ..0) => Error::new(-status, "it did not succeed"),
                _ => Error::new(libc::ECONNREFUSED, "the peer refused"),
            }
        },
        Err(error) => error,
    };
    call::fail(name, &error);
    -1
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    out: Option<&mut MaybeUninit<*mut rdma_cm_event>>,
) -> c_int {
    const NAME: &str = "rdma_get_cm_event";
    match out.filter(|_| !channel.is_null()) {
        // SAFETY: the verbs contract.
        Some(out) => unsafe { take(NAME, channel) }.map(|event| out.write(event)).map_or(-1, |_| 0),
        None => call::minus_one(NAME, || call::required(None)),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    call::minus_one("rdma_ack_cm_event", || {
        // SAFETY: the verbs contract.
        call::required((!event.is_null()).then(|| unsafe { acknowledge(event) }))
    })
}
