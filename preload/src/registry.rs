//! The objects that a context owns, and its queue of asynchronous events about them.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex};

use adverb::signal::Signal;
use adverb::{Event, Result};
use rustix::fs::{fcntl_getfl, fcntl_setfl};
use rustix::io::ioctl_fionbio;

use crate::abi::ibv_async_event;
use crate::call;
use crate::latch::lock;

/// Events that the program has taken and not acknowledged. Destroying their object waits for them.
#[derive(Default)]
pub struct Unacknowledged {
    count: Mutex<u32>,
    changed: Condvar,
}

impl Unacknowledged {
    pub fn add(&self) {
        *lock(&self.count) += 1;
    }

    pub fn acknowledge(&self, events: u32) {
        let mut count = lock(&self.count);
        *count = count.saturating_sub(events);
        if *count == 0 {
            self.changed.notify_all();
        }
    }

    pub fn wait(&self) {
        drop(self.changed.wait_while(lock(&self.count), |count| *count > 0));
    }
}

/// An object that a program holds by its address.
pub trait Member: Send + Sync {
    fn unacknowledged(&self) -> &Unacknowledged;
    /// Whether it was created before a `fork`, by what is now another process.
    fn is_inherited(&self) -> bool;
    /// Whether it is a queue pair that has carried the program's data.
    fn carried_data(&self) -> bool;
}

#[derive(Default)]
struct State {
    /// By serial number, which is the order of creation and the `context` of the device's events.
    members: BTreeMap<u64, Arc<dyn Member>>,
    events: VecDeque<Event>,
}

pub struct Registry {
    state: Mutex<State>,
    /// Readable exactly while an event waits. The program decides whether it blocks.
    fd: Signal,
}

impl Registry {
    pub fn new() -> Result<Self> {
        let fd = Signal::latch()?;
        ioctl_fionbio(&fd, false).map_err(|e| call::os("create a descriptor for events", e))?;
        Ok(Self { state: Mutex::default(), fd })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    fn change<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        let mut state = lock(&self.state);
        let was_empty = state.events.is_empty();
        let outcome = work(&mut state);
        match (was_empty, state.events.is_empty()) {
            (true, false) => self.fd.raise(),
            (false, true) => _ = self.fd.take(),
            _ => {}
        }
        outcome
    }

    pub fn insert(&self, serial: u64, member: Arc<dyn Member>) {
        lock(&self.state).members.insert(serial, member);
    }

    /// Gives up an object, and the events about it that nobody has taken.
    pub fn remove(&self, serial: u64) -> Option<Arc<dyn Member>> {
        self.change(|state| {
            state.events.retain(|event| event.context != serial);
            state.members.remove(&serial)
        })
    }

    /// Destroys every object, children first, as the kernel does when a context closes.
    pub fn clear(&self) {
        let members = std::mem::take(&mut lock(&self.state).members);
        for member in members.into_values().rev() {
            if member.is_inherited() {
                std::mem::forget(member);
            }
        }
    }

    pub fn any_carried_data(&self) -> bool {
        lock(&self.state).members.values().any(|member| member.carried_data())
    }

    /// Gives a child of `fork` an empty queue of events, and a descriptor of its own under the same number.
    pub fn part_from_parent(&self) {
        let (Ok(mut state), Ok(flags)) = (self.state.try_lock(), fcntl_getfl(&self.fd)) else { return };
        state.events.clear();
        if let Ok(fresh) = Signal::latch() {
            let _ = fcntl_setfl(&fresh, flags);
            // SAFETY: both descriptors are ours, and the number stays open throughout.
            unsafe { libc::dup3(fresh.as_fd().as_raw_fd(), self.fd().as_raw_fd(), libc::O_CLOEXEC) };
        }
    }

    /// Queues the event if it concerns the whole device or an object of ours.
    pub fn offer(&self, event: Event) {
        self.change(|state| {
            if event.context == 0 || state.members.contains_key(&event.context) {
                state.events.push_back(event);
            }
        });
    }

    pub fn take_event(&self, port: u8) -> Option<ibv_async_event> {
        self.change(|state| {
            let event = state.events.pop_front()?;
            let element = state.members.get(&event.context).map_or(port.into(), |member| {
                member.unacknowledged().add();
                Arc::as_ptr(member).cast::<()>().expose_provenance()
            });
            Some(ibv_async_event { element, event_type: event.kind.0 })
        })
    }
}
