//! The lock-free structures between a program's threads and the engine.

mod handover;
mod lock;
mod ready;
mod ring;

pub use handover::{Handover, Served, Watch};
pub use lock::{EngineLock, Locked};
pub use ready::ReadySet;
pub use ring::{Consumer, Producer, ring};

#[cfg(not(loom))]
use core::sync::atomic;
#[cfg(loom)]
use loom::sync::atomic;

/// Stands for plain memory that atomics protect, so that loom can check they do. Empty in any other build.
#[derive(Default)]
struct Guarded(#[cfg(loom)] loom::cell::UnsafeCell<()>);

impl Guarded {
    #[inline]
    fn touch(&self) {
        #[cfg(loom)]
        self.0.with_mut(|_| ());
    }
}
