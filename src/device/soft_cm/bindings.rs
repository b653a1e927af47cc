//! What binds a listener or connection to the program: a descriptor, and perhaps a queue pair to move.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::device::soft::Steering;
use crate::error::{Error, Result};
use crate::signal::Signal;
use crate::time::Instant;
use crate::transport::cm::{Id, Manager, Source};
use crate::wire::cm::RejectReason;

/// A descriptor that is readable while it is set. Only the holder of the service's lock changes it.
pub struct Flag {
    signal: Signal,
    is_set: AtomicBool,
}

impl Flag {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { signal: Signal::latch()?, is_set: false.into() }))
    }

    pub fn set(&self, readable: bool) {
        if self.is_set.swap(readable, Ordering::Relaxed) != readable {
            if readable { self.signal.raise() } else { _ = self.signal.take() }
        }
    }
}

impl AsFd for Flag {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

pub struct Binding {
    flag: Arc<Flag>,
    steering: Option<Steering>,
    /// Why the queue pair could not be readied.
    error: Option<Error>,
}

#[derive(Default)]
pub struct Bindings(BTreeMap<Source, Binding>);

impl Bindings {
    /// Keeps `flag` set while `source` has something to take.
    pub fn add(&mut self, manager: &Manager, source: Source, flag: Arc<Flag>) {
        flag.set(manager.is_ready(source));
        self.0.insert(source, Binding { flag, steering: None, error: None });
    }

    /// Makes a queue pair follow a connection from now on.
    pub fn steer(&mut self, id: Id, steering: Option<Steering>) {
        self.0.entry(Source::Connection(id)).and_modify(|binding| binding.steering = steering);
    }

    pub fn remove(&mut self, source: Source) {
        self.0.remove(&source);
    }

    pub fn error(&self, id: Id) -> Option<Error> {
        self.0.get(&Source::Connection(id))?.error.clone()
    }

    /// Draws the consequences of what has happened in `manager`: queue pairs first, so that no event comes early.
    pub fn update(&mut self, manager: &mut Manager, now: Instant) {
        while let Some(source) = manager.poll_wakeup() {
            let Some(binding) = self.0.get_mut(&source) else { continue };
            if let Source::Connection(id) = source {
                binding.follow(manager, now, id);
            }
            binding.flag.set(manager.is_ready(source));
        }
    }
}

impl Binding {
    fn follow(&mut self, manager: &mut Manager, now: Instant, id: Id) {
        let connection = manager.connection(id);
        if let Some(steering) = self.steering.take_if(|_| connection.is_over()) {
            steering.disconnect(connection.offer());
        } else if let (Some(steering), Some(theirs)) = (&self.steering, connection.unconfirmed_offer()) {
            self.error = steering.connect(connection.offer(), theirs).err();
            // The program need not see `Accepted`.
            manager.take_event(id);
            match self.error {
                None => manager.establish(id),
                Some(_) => manager.reject(now, id, RejectReason::NO_RESOURCES, &[]),
            }
        }
    }
}
