//! Completion channels. Each is an epoll set of its queues' own descriptors, so no thread stands in between.

use std::collections::HashSet;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use adverb::Result;
use rustix::event::{Timespec, epoll};

use crate::abi::*;
use crate::call;
use crate::context::Context;
use crate::latch::lock;
use crate::object::{Kind, Object, Serial};

pub type CompChannel = Object<Channel>;

pub struct Channel {
    pub fd: OwnedFd,
    /// The queues in the set. While this is locked, none of them is destroyed.
    queues: Mutex<HashSet<*mut ibv_cq>>,
}

impl Kind for Channel {
    type Public = ibv_comp_channel;
    const HANDLE: Option<usize> = None;
    const BUSY: &'static str = "a completion queue still uses the channel";
}

impl Channel {
    pub fn watch(&self, cq: *mut ibv_cq, events: BorrowedFd<'_>) -> Result<()> {
        let mut queues = lock(&self.queues);
        epoll::add(&self.fd, events, epoll::EventData::new_ptr(cq.cast()), epoll::EventFlags::IN)
            .map_err(|e| call::os("add the queue to its completion channel", e))?;
        queues.insert(cq);
        Ok(())
    }

    pub fn forget(&self, cq: *mut ibv_cq, events: BorrowedFd<'_>) {
        if lock(&self.queues).remove(&cq) {
            let _ = epoll::delete(&self.fd, events);
        }
    }

    /// Calls `take` on a queue that has an event, if there is one. Ready queues take turns.
    pub fn with_ready<T>(&self, take: impl FnOnce(*mut ibv_cq) -> Result<Option<T>>) -> Result<Option<T>> {
        let queues = lock(&self.queues);
        let mut room = [MaybeUninit::uninit()];
        let (ready, _) = epoll::wait(&self.fd, &mut room, Some(&Timespec::default()))
            .map_err(|e| call::os("read the completion channel", e))?;
        let cq = ready.first().map(|event| event.data.ptr().cast()).filter(|cq| queues.contains(cq));
        cq.map_or(Ok(None), take)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    call::pointer("ibv_create_comp_channel", || {
        // SAFETY: the verbs contract.
        let owner = unsafe { Context::from_c(context) }?;
        let fd = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|e| call::os("create a completion channel", e))?;
        let public = ibv_comp_channel { context: context.cast(), fd: fd.as_raw_fd(), refcnt: 0 };
        Ok(CompChannel::create(owner, None, Serial::next(), public, Channel { fd, queues: Mutex::default() })
            .as_c())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the verbs contract.
    unsafe { CompChannel::destroy_call("ibv_destroy_comp_channel", channel) }
}
