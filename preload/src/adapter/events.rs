//! The contexts that asynchronous events go to.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use adverb::Event;

use crate::latch::lock;
use crate::registry::Registry;

static LISTENERS: Mutex<Vec<Weak<Registry>>> = Mutex::new(Vec::new());

pub type Locked = MutexGuard<'static, Vec<Weak<Registry>>>;

/// Offers every event to `registry`, for as long as that lives.
pub fn subscribe(registry: &Arc<Registry>) {
    let mut listeners = lock(&LISTENERS);
    listeners.retain(|listener| listener.strong_count() > 0);
    listeners.push(Arc::downgrade(registry));
}

pub fn broadcast(event: Event) {
    lock(&LISTENERS).iter().filter_map(Weak::upgrade).for_each(|registry| registry.offer(event));
}

/// Whether a queue pair that exists now has carried the program's data.
pub fn any_carried_data() -> bool {
    lock(&LISTENERS).iter().filter_map(Weak::upgrade).any(|registry| registry.any_carried_data())
}

pub(super) fn lock_for_fork() -> Locked {
    lock(&LISTENERS)
}

pub(super) fn part_from_parent(listeners: &Locked) {
    listeners.iter().filter_map(Weak::upgrade).for_each(|registry| registry.part_from_parent());
}
