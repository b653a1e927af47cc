//! How posters, pollers and the progress thread pass the engine around, so that no request is stranded.
//!
//! A poster that finds the lock taken marks its queue pair and leaves a note, and the holder serves it before going.
//! One that holds its requests back for a batch marks it and wakes the progress thread, if that has stopped ticking.

use crossbeam_utils::CachePadded;

use super::atomic::{AtomicU8, Ordering};
use super::{EngineLock, Locked, ReadySet};

/// What the progress thread is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Watch {
    /// Its next tick, because the program is polling.
    Clock,
    /// Packets, or its next tick.
    Link,
    /// Packets, with no tick: it has to be woken for anything else.
    Parked,
}

/// What is behind the lock.
pub trait Served {
    /// Sends for every queue pair in `ready`.
    fn serve(&mut self, ready: &ReadySet);
    /// Whether it has to run again even if nothing is posted and no packet comes.
    fn has_deadline(&self) -> bool;
}

/// Each call that returns true asks its caller to wake the progress thread.
pub struct Handover<E> {
    pub lock: CachePadded<EngineLock<E>>,
    pub ready: ReadySet,
    watch: AtomicU8,
}

impl<E: Served> Handover<E> {
    pub fn new(engine: E, queue_pairs: u32) -> Self {
        let (lock, ready) = (CachePadded::new(EngineLock::new(engine)), ReadySet::new(queue_pairs));
        Self { lock, ready, watch: AtomicU8::new(Watch::Clock as u8) }
    }

    /// Marks `index`, and takes the lock unless its holder will see to that.
    #[inline]
    pub fn mark_and_take(&self, index: u32) -> Option<Locked<'_, E>> {
        self.ready.mark(index);
        self.lock.take_or_leave_note()
    }

    /// Marks `index` for whoever runs the engine next.
    #[inline]
    #[must_use]
    pub fn hold_back(&self, index: u32) -> bool {
        self.ready.mark(index);
        self.rouse(Watch::Parked)
    }

    /// Releases the lock, after serving those who left a note.
    #[inline]
    #[must_use]
    pub fn leave<'a>(&'a self, mut engine: Locked<'a, E>) -> bool {
        let mut wake = false;
        loop {
            // The thread parks while it holds the lock, which orders this load.
            if self.watch.load(Ordering::Relaxed) == Watch::Parked as u8 && engine.has_deadline() {
                wake |= self.rouse(Watch::Parked);
            }
            let Some(again) = engine.release().then(|| self.lock.take_or_leave_note()).flatten() else {
                return wake;
            };
            engine = again;
            engine.serve(&self.ready);
        }
    }

    /// Whether the progress thread is waiting in this way. Only one caller is told so.
    #[inline]
    #[must_use]
    pub fn rouse(&self, watch: Watch) -> bool {
        total_order();
        self.watch.load(Ordering::SeqCst) == watch as u8
            && self.watch.swap(Watch::Link as u8, Ordering::SeqCst) == watch as u8
    }

    /// Whether a packet wakes the progress thread. It is only a hint.
    #[inline]
    pub fn is_link_watched(&self) -> bool {
        self.watch.load(Ordering::Relaxed) != Watch::Clock as u8
    }

    pub fn set_watch(&self, watch: Watch) {
        self.watch.store(watch as u8, Ordering::SeqCst);
    }

    /// The progress thread's way to release the lock. Returns false if it must run again instead of waiting.
    #[must_use]
    pub fn may_wait(&self, engine: Locked<'_, E>, watch: Watch) -> bool {
        // A poster marks and then looks at `watch`; this sets `watch` and then looks for marks. One sees the other.
        self.set_watch(watch);
        total_order();
        !engine.release() && self.ready.is_empty()
    }
}

/// Stands between two `SeqCst` accesses. They are in one total order anyway, but loom models that only for fences.
#[inline]
fn total_order() {
    if cfg!(loom) {
        super::atomic::fence(Ordering::SeqCst);
    }
}
