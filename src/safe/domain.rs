//! What the members of a protection domain share, and the memory that outlives its region for a driver's sake.
//!
//! Some NICs put a short message into the completion itself, and their driver copies it to the request's address while
//! polling, with no key to stop it (rdma-core's `mlx5_copy_to_recv_wqe`). So on a `verbs` device, deregistering is not
//! enough: memory that a queue was told to fill is retained until that queue is gone.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use super::buffer::Buffer;
use crate::raw;
use crate::types::DeviceKind;

pub(super) struct Domain {
    pub raw: raw::ProtectionDomain,
    /// For memory that several queues were told to fill. They all keep the domain alive.
    pub retained: Retained,
}

impl Domain {
    /// Where a new queue retains memory, if this device needs that.
    pub fn retainer(&self) -> Option<Arc<Retained>> {
        (self.raw.device().info().kind == DeviceKind::Verbs).then(Arc::default)
    }
}

/// Buffers whose regions are gone.
#[derive(Default)]
pub(super) struct Retained(Mutex<Vec<Buffer>>);

impl Retained {
    fn keep(&self, buffer: &Buffer) {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !kept.iter().any(|other| other.shares_storage(buffer)) {
            kept.push(buffer.clone());
        }
    }
}

/// The queues that may copy into one region while they are polled.
#[derive(Default)]
pub(super) struct Claims {
    first: OnceLock<Weak<Retained>>,
    several: AtomicBool,
}

impl Claims {
    #[inline]
    pub fn add(&self, queue: &Arc<Retained>) {
        let first = self.first.get_or_init(|| Arc::downgrade(queue));
        if first.as_ptr() != Arc::as_ptr(queue) && !self.several.load(Ordering::Relaxed) {
            self.several.store(true, Ordering::Relaxed);
        }
    }

    /// At the region's end, passes its memory to whoever must retain it.
    pub fn settle(&mut self, buffer: &Buffer, domain: &Retained) {
        if *self.several.get_mut() {
            domain.keep(buffer);
        } else if let Some(queue) = self.first.get().and_then(Weak::upgrade) {
            queue.keep(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::{Buffer, Claims, Retained};

    fn settled(queues: &[&Arc<Retained>], domain: &Retained) -> Buffer {
        let (buffer, mut claims) = (Buffer::from(vec![0; 8]), Claims::default());
        queues.iter().for_each(|queue| claims.add(queue));
        claims.settle(&buffer, domain);
        buffer
    }

    #[test]
    fn memory_lasts_as_long_as_any_queue_that_may_copy_into_it() {
        let (one, other, domain) = (Arc::default(), Arc::default(), Retained::default());
        let mut buffers =
            [settled(&[], &domain), settled(&[&one, &one], &domain), settled(&[&one, &other], &domain)];
        let mut released = || buffers.each_mut().map(|buffer| buffer.get_mut().is_some());
        assert_eq!(released(), [true, false, false]);
        drop(one);
        assert_eq!(released(), [true, true, false]);
        drop(domain);
        assert_eq!(released(), [true, true, true]);
    }
}
