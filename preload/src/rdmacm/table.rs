//! The process's ids and channels, by the addresses that the program knows them by, and the device that they share.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, Once};

use adverb::{Error, Gid, Result};

use super::abi::*;
use super::channel::{Channel, Notice};
use super::id::Id;
use crate::abi::{ibv_context, ibv_pd};
use crate::adapter::{self, Session};
use crate::call;
use crate::latch::lock;
use crate::verbs::{device, domain, query};

static TABLE: Mutex<Table> =
    Mutex::new(Table { verbs: None, ids: BTreeMap::new(), channels: BTreeMap::new() });

pub struct Table {
    /// As in librdmacm, one context and its default protection domain last until the process ends.
    verbs: Option<(*mut ibv_context, *mut ibv_pd)>,
    ids: BTreeMap<*mut rdma_cm_id, Id>,
    channels: BTreeMap<*mut rdma_event_channel, Channel>,
}

// SAFETY: librdmacm's objects belong to no thread.
unsafe impl Send for Table {}

thread_local! {
    static HELD_ACROSS_FORK: Cell<Option<MutexGuard<'static, Table>>> = const { Cell::new(None) };
}

/// Runs `work` under the lock.
pub fn with<T>(work: impl FnOnce(&mut Table) -> Result<T>) -> Result<T> {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        adapter::handle_forks();
        // SAFETY: a preloaded library stays loaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
    work(&mut lock(&TABLE))
}

extern "C" fn before_fork() {
    HELD_ACROSS_FORK.set(Some(lock(&TABLE)));
}

extern "C" fn in_parent() {
    HELD_ACROSS_FORK.take();
}

/// As under the kernel, a child cannot use its parent's channels and ids. It leaves their connections alone.
extern "C" fn in_child() {
    if let Some(mut table) = HELD_ACROSS_FORK.take() {
        std::mem::forget((std::mem::take(&mut table.ids), std::mem::take(&mut table.channels)));
    }
}

/// The kernel disconnects for a process that ends, and peers count on that.
extern "C" fn at_exit() {
    if let Ok(table) = TABLE.try_lock() {
        table.ids.values().flat_map(Id::connection).for_each(|connection| _ = connection.disconnect());
    }
}

fn unknown(what: &str) -> Error {
    call::invalid(format!("the {what} is null, destroyed, or was created before fork"))
}

impl Table {
    pub fn verbs(&mut self) -> Result<(*mut ibv_context, *mut ibv_pd)> {
        if let Some(verbs) = self.verbs {
            return Ok(verbs);
        }
        let context = device::open_context()?;
        static AT_EXIT: Once = Once::new();
        // SAFETY: a preloaded library stays loaded until the handler has run.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
        // SAFETY: the context has just been opened.
        Ok(*self.verbs.insert((context, created(unsafe { domain::ibv_alloc_pd(context) })?)))
    }

    /// The open device, for an id that is about to listen or connect.
    pub fn session(&mut self) -> Result<Arc<Session>> {
        self.verbs().and_then(|_| adapter::session())
    }

    /// Ties an id to the device, at one of its addresses.
    pub fn attach(&mut self, id: *mut rdma_cm_id, source: IpAddr) -> Result<()> {
        let ((context, pd), attached) = (self.verbs()?, self.id(id)?);
        attached.ours.endpoint.gid = source.into();
        let public = attached.public();
        (public.verbs, public.pd, public.port_num) = (context, pd, query::PORT);
        (public.route.addr.addr.sgid.raw, public.route.addr.addr.pkey) = (Gid::from(source).0, query::PKEY);
        Ok(())
    }

    pub fn id(&mut self, id: *mut rdma_cm_id) -> Result<&mut Id> {
        self.ids.get_mut(&id).ok_or_else(|| unknown("id"))
    }

    pub fn channel(&mut self, channel: *mut rdma_event_channel) -> Result<&mut Channel> {
        self.channels.get_mut(&channel).ok_or_else(|| unknown("event channel"))
    }

    fn with_channel(&mut self, id: *mut rdma_cm_id) -> Result<(&mut Id, &mut Channel)> {
        let id = self.ids.get_mut(&id).ok_or_else(|| unknown("id"))?;
        let channel =
            self.channels.get_mut(&id.public().channel).ok_or_else(|| unknown("id's event channel"))?;
        Ok((id, channel))
    }

    /// Has its channel watch an id that has begun to listen or connect.
    pub fn watch(&mut self, id: *mut rdma_cm_id) -> Result<()> {
        self.with_channel(id).and_then(|(id, channel)| channel.watch(id))
    }

    /// Has an id whose connection has ended wait for its `TIMEWAIT_EXIT`.
    pub fn start_time_wait(&mut self, id: *mut rdma_cm_id) -> Result<()> {
        let (id, channel) = self.with_channel(id)?;
        let timer = Id::time_wait_timer()?;
        channel.unwatch(id);
        id.time_wait = Some(timer);
        channel.watch(id)
    }

    pub fn post(&mut self, id: *mut rdma_cm_id, kind: u32, status: i32) -> Result<()> {
        self.post_notice(Notice { id, kind, status, group: None })
    }

    pub fn post_notice(&mut self, notice: Notice) -> Result<()> {
        self.with_channel(notice.id).map(|(_, channel)| channel.post(notice))
    }

    pub fn add_channel(&mut self) -> Result<*mut rdma_event_channel> {
        let (channel, public) = Channel::new()?;
        let public = Box::into_raw(Box::new(public));
        self.channels.insert(public, channel);
        Ok(public)
    }

    /// Closes it, and hands over its C struct.
    pub fn remove_channel(&mut self, channel: *mut rdma_event_channel) -> Option<Box<rdma_event_channel>> {
        // SAFETY: `add_channel` made the box, and the table has just lost it.
        self.channels.remove(&channel).map(|_| unsafe { Box::from_raw(channel) })
    }

    /// Adds an id with its events on `channel`, or on one of its own if that is null.
    pub fn add_id(&mut self, id: Id, channel: *mut rdma_event_channel) -> Result<*mut rdma_cm_id> {
        let public = id.as_c();
        self.ids.insert(public, id);
        self.migrate(public, channel).inspect_err(|_| _ = self.ids.remove(&public)).map(|()| public)
    }

    pub fn remove_id(&mut self, id: *mut rdma_cm_id) -> Result<Id> {
        self.leave_channel(id);
        self.ids.remove(&id).ok_or_else(|| unknown("id"))
    }

    /// Moves an id and its waiting events to `channel`, or to one of its own if that is null.
    pub fn migrate(&mut self, id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> Result<()> {
        if self.id(id)?.public().channel == channel && !channel.is_null() {
            return Ok(());
        }
        let target =
            if channel.is_null() { self.add_channel()? } else { self.channel(channel).map(|_| channel)? };
        let notices = self.leave_channel(id);
        let moved = self.id(id)?;
        moved.set_channel(target, channel.is_null());
        let (moved, target) = self.with_channel(id)?;
        notices.into_iter().for_each(|notice| target.post(notice));
        target.watch(moved)
    }

    fn leave_channel(&mut self, id: *mut rdma_cm_id) -> Vec<Notice> {
        let Ok((id, channel)) = self.with_channel(id) else { return Vec::new() };
        let (notices, own) = (channel.forget(id), id.is_synchronous().then_some(id.public().channel));
        own.map(|own| self.remove_channel(own));
        notices
    }
}

/// The result of one of our own verbs calls, which has set `errno` if it is null.
pub fn created<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() {
        Err(call::os("create a verbs object", std::io::Error::last_os_error()))
    } else {
        Ok(object)
    }
}
