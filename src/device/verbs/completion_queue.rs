//! Completion queues and their events.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use rdma_sys::*;
use rustix::event::{PollFd, PollFlags, poll};
use static_assertions::const_assert_eq;

use super::device::Device;
use super::handle::{Handle, UserContext, blame_memlock, check, check_ready, set_nonblocking};
use crate::clock;
use crate::error::{Error, Result};
use crate::types::{Completion, CompletionFlags, CqConfig};

// `poll` turns one into the other in place.
const_assert_eq!(size_of::<ibv_wc>(), offset_of!(Completion, timestamp));
const_assert_eq!(offset_of!(ibv_wc, imm_data_invalidated_rkey_union), offset_of!(Completion, immediate));
const_assert_eq!(offset_of!(ibv_wc, wc_flags), offset_of!(Completion, flags));
const_assert_eq!(offset_of!(ibv_wc, dlid_path_bits), offset_of!(Completion, path_bits));

/// Without events a waiter looks this often. A channel for every queue would cost each a descriptor.
const NAP: Duration = Duration::from_micros(250);

/// A completion queue. Clones share it.
#[derive(Clone)]
pub struct CompletionQueue(Arc<Queue>);

struct Queue {
    handle: Handle<ibv_cq>,
    /// The provider's function, which is otherwise two pointers away.
    poll: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    timestamps: bool,
    channel: Option<Handle<ibv_comp_channel>>,
    _context: UserContext,
    device: Device,
}

impl Device {
    pub fn create_cq(&self, config: &CqConfig) -> Result<CompletionQueue> {
        CompletionQueue::new(self, config)
    }
}

impl CompletionQueue {
    fn new(device: &Device, config: &CqConfig) -> Result<Self> {
        let (raw, context) = (device.as_ptr(), UserContext::new(config.context));
        // SAFETY: the device is open, and the queue is destroyed before its channel, context and device.
        let queue = unsafe {
            let create_channel = || {
                Handle::new(
                    ibv_create_comp_channel(raw),
                    ibv_destroy_comp_channel,
                    "create a completion channel",
                )
            };
            let channel = config.events.then(create_channel).transpose()?;
            let events = channel.as_ref().map_or(null_mut(), Handle::as_ptr);
            let cq = ibv_create_cq(raw, config.depth as c_int, context.as_ptr(), events, 0);
            let handle =
                Handle::new(cq, ibv_destroy_cq, "create a completion queue").map_err(blame_memlock)?;
            let poll = (*raw).ops.poll_cq.expect("libibverbs fills in every operation");
            Self(Arc::new(Queue {
                handle,
                poll,
                timestamps: config.timestamps,
                channel,
                _context: context,
                device: device.clone(),
            }))
        };
        queue.event_fd().map_or(Ok(()), set_nonblocking)?;
        Ok(queue)
    }

    pub fn as_ptr(&self) -> *mut ibv_cq {
        self.0.handle.as_ptr()
    }

    pub fn device(&self) -> &Device {
        &self.0.device
    }

    #[inline]
    pub fn poll(&self, out: &mut [MaybeUninit<Completion>]) -> Result<usize> {
        self.try_poll(out).ok_or_else(Self::poll_failure)
    }

    #[inline(always)]
    pub fn try_poll(&self, out: &mut [MaybeUninit<Completion>]) -> Option<usize> {
        let (queue, start) = (&*self.0, out.as_mut_ptr().cast::<Completion>());
        // SAFETY: the queue is alive, `out` has room for as many of the smaller `ibv_wc`, and `count` have been written.
        unsafe {
            let capacity = out.len().min(c_int::MAX as usize) as c_int;
            let count = (queue.poll)(queue.handle.as_ptr(), capacity, start.cast());
            if count == 1 && !queue.timestamps {
                finish(start, 0);
                Some(1)
            } else if count > 0 {
                Some(spread(start, count as usize, queue.timestamps))
            } else {
                (count == 0).then_some(0)
            }
        }
    }

    /// Polls, and if there is nothing sleeps until there may be, for at most `time`.
    pub fn poll_or_sleep(&self, out: &mut [MaybeUninit<Completion>], time: Duration) -> Result<usize> {
        let Some(events) = self.event_fd() else {
            std::thread::sleep(time.min(NAP));
            return self.poll(out);
        };
        self.arm(false)?;
        // What completed before the queue was armed raises no event.
        if let count @ 1.. = self.poll(out)? {
            return Ok(count);
        }
        let _ = poll(&mut [PollFd::new(&events, PollFlags::IN)], time.try_into().ok().as_ref());
        self.take_event()?;
        self.poll(out)
    }

    #[cold]
    pub fn poll_failure() -> Error {
        Error::new(libc::EIO, "the device could not poll the completion queue: see the kernel log")
    }

    pub fn depth(&self) -> u32 {
        // SAFETY: the queue is alive, and is never resized.
        unsafe { (*self.as_ptr()).cqe as u32 }
    }

    fn channel(&self) -> Result<&Handle<ibv_comp_channel>> {
        self.0
            .channel
            .as_ref()
            .ok_or_else(|| Error::invalid("this completion queue was created without `events`"))
    }

    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.channel()?;
        // SAFETY: the queue is alive.
        check(unsafe { ibv_req_notify_cq(self.as_ptr(), solicited_only.into()) }, "arm the completion queue")
    }

    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor is open as long as its channel is.
        self.0.channel.as_ref().map(|channel| unsafe { BorrowedFd::borrow_raw((*channel.as_ptr()).fd) })
    }

    pub fn take_event(&self) -> Result<bool> {
        let (mut cq, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is alive and serves only this queue, which cannot be destroyed with events unacknowledged.
        unsafe {
            let taken = check_ready(
                ibv_get_cq_event(self.channel()?.as_ptr(), &mut cq, &mut context),
                "read a completion event",
            )?;
            if taken {
                ibv_ack_cq_events(cq, 1);
            }
            Ok(taken)
        }
    }
}

/// Turns `count` work completions into as many of ours, in place, and returns `count`.
///
/// # Safety
/// They must be at `start`, with room for ours.
#[inline(never)]
unsafe fn spread(start: *mut Completion, count: usize, timestamps: bool) -> usize {
    let timestamp = if timestamps { clock::now() } else { 0 };
    // Each moves to a later place, so going from last to first overwrites none that is still to move.
    for i in (0..count).rev() {
        // SAFETY: both places are inside the room that the caller gives.
        unsafe {
            start.cast::<ibv_wc>().add(i).copy_to(start.add(i).cast(), 1);
            finish(start.add(i), timestamp);
        }
    }
    count
}

/// # Safety
/// `completion` must be writable, and begin with an `ibv_wc`.
#[inline(always)]
unsafe fn finish(completion: *mut Completion, timestamp: u64) {
    // SAFETY: a `Completion` begins with the fields of an `ibv_wc`.
    unsafe {
        (*completion).immediate = u32::from_be((*completion).immediate);
        (*completion).flags &= CompletionFlags::all();
        ((*completion).reserved, (*completion).timestamp) = (0, timestamp);
    }
}
