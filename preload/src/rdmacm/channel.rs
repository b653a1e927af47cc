//! Event channels. Each is an epoll set of its ids' own descriptors, so no thread stands in between.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use adverb::signal::Signal;
use adverb::{Gid, Result};
use rustix::event::{Timespec, epoll};

use super::abi::*;
use super::id::Id;
use crate::call;

/// An event that a call has caused by itself.
#[derive(Clone, Copy)]
pub struct Notice {
    pub id: *mut rdma_cm_id,
    pub kind: u32,
    pub status: c_int,
    /// The multicast group that it is about.
    pub group: Option<Gid>,
}

pub struct Channel {
    set: OwnedFd,
    notices: VecDeque<Notice>,
    /// Counts the notices.
    bell: Signal,
}

impl Channel {
    pub fn new() -> Result<(Self, rdma_event_channel)> {
        let failed = |e| call::os("create an event channel", e);
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        let bell = Signal::new()?;
        let (public, channel) =
            (rdma_event_channel { fd: set.as_raw_fd() }, Self { set, notices: VecDeque::new(), bell });
        channel.add(channel.bell.as_fd(), std::ptr::null_mut())?;
        Ok((channel, public))
    }

    fn add(&self, fd: BorrowedFd<'_>, id: *mut rdma_cm_id) -> Result<()> {
        epoll::add(&self.set, fd, epoll::EventData::new_ptr(id.cast()), epoll::EventFlags::IN)
            .map_err(|e| call::os("add the id to its event channel", e))
    }

    pub fn watch(&self, id: &Id) -> Result<()> {
        id.event_fd().map_or(Ok(()), |fd| self.add(fd, id.as_c()))
    }

    pub fn unwatch(&self, id: &Id) {
        id.event_fd().inspect(|fd| _ = epoll::delete(&self.set, fd));
    }

    /// Stops watching `id`, and gives back its notices.
    pub fn forget(&mut self, id: &Id) -> Vec<Notice> {
        self.unwatch(id);
        let all: Vec<_> = std::iter::from_fn(|| self.take_notice()).collect();
        let (its, others): (Vec<_>, _) = all.into_iter().partition(|notice| notice.id == id.as_c());
        others.into_iter().for_each(|notice| self.post(notice));
        its
    }

    pub fn post(&mut self, notice: Notice) {
        self.notices.push_back(notice);
        self.bell.raise();
    }

    pub fn take_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front().inspect(|_| _ = self.bell.take())
    }

    /// An id that has a request or an event. Those that have take turns.
    pub fn ready_id(&self) -> Result<Option<*mut rdma_cm_id>> {
        let mut room = [MaybeUninit::uninit()];
        let (ready, _) = epoll::wait(&self.set, &mut room, Some(&Timespec::default()))
            .map_err(|e| call::os("read the event channel", e))?;
        Ok(ready.first().map(|event| event.data.ptr().cast()))
    }
}
