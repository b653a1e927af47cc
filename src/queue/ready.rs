//! The set of queue pairs that have been posted to since the engine last looked.

use alloc::boxed::Box;

use super::atomic::{AtomicBool, AtomicU32, Ordering};

const END: u32 = u32::MAX;

struct Member {
    marked: AtomicBool,
    next: AtomicU32,
}

/// A set of small numbers that any thread adds to and one drains, in time proportional to its members.
///
/// It is a linked stack. The drainer takes all of it at once, which rules out the ABA problem.
pub struct ReadySet {
    top: AtomicU32,
    members: Box<[Member]>,
}

impl ReadySet {
    /// An empty set of numbers below `capacity`.
    pub fn new(capacity: u32) -> Self {
        let members =
            (0..capacity).map(|_| Member { marked: AtomicBool::new(false), next: AtomicU32::new(END) });
        Self { top: AtomicU32::new(END), members: members.collect() }
    }

    /// Adds `index`. Whoever drains it sees all that this thread wrote before.
    #[inline]
    pub fn mark(&self, index: u32) {
        let member = &self.members[index as usize];
        if member.marked.swap(true, Ordering::AcqRel) {
            return;
        }
        // SeqCst pairs with `is_empty`, which the progress thread calls after announcing that it parks.
        let _ = self.top.fetch_update(Ordering::SeqCst, Ordering::Relaxed, |top| {
            member.next.store(top, Ordering::Relaxed);
            Some(index)
        });
    }

    /// Whether there is nothing to drain.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.top.load(Ordering::SeqCst) == END
    }

    /// Removes every member and passes it to `visit`.
    #[inline]
    pub fn drain(&self, mut visit: impl FnMut(u32)) {
        if self.is_empty() {
            return;
        }
        let mut index = self.top.swap(END, Ordering::Acquire);
        while let Some(member) = self.members.get(index as usize) {
            let next = member.next.load(Ordering::Relaxed);
            // A swap, to acquire from markers that found it already marked.
            member.marked.swap(false, Ordering::AcqRel);
            visit(index);
            index = next;
        }
    }
}
