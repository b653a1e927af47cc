//! A single-producer, single-consumer ring. Each slot is a `T` and a tail of bytes, for lists and inline data.

#![allow(unsafe_code)]

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use alloc::boxed::Box;
use alloc::sync::Arc;
use core::mem::MaybeUninit;
use core::ptr::NonNull;
use core::slice;

use crossbeam_utils::CachePadded;

use super::Guarded;
use super::atomic::{AtomicU32, Ordering};

/// Indices count up for ever and wrap. Slots from `head` to `tail` are the consumer's, the rest the producer's.
struct Shared {
    head: CachePadded<AtomicU32>,
    tail: CachePadded<AtomicU32>,
    memory: NonNull<u8>,
    layout: Layout,
    guards: Box<[Guarded]>,
}

// SAFETY: the indices give each slot to one side at a time, and hand it over with release and acquire.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: `ring` allocated it with this layout, and both halves are gone.
        unsafe { dealloc(self.memory.as_ptr(), self.layout) };
    }
}

/// Each half's own copy of the geometry, so that the shared cache lines hold only indices.
struct Slots<T> {
    shared: Arc<Shared>,
    /// Not `NonNull`, which is covariant and would let a producer push a `T` that lives shorter than the consumer's.
    first: *mut T,
    stride: usize,
    tail_len: usize,
    mask: u32,
}

// SAFETY: `first` points into `shared`, which is `Send`, and values of `T` move between the threads.
unsafe impl<T: Send> Send for Slots<T> {}

impl<T> Slots<T> {
    /// The value and the tail of a slot, both inside the allocation.
    #[inline]
    fn at(&self, index: u32) -> (*mut T, *mut u8) {
        let slot = (index & self.mask) as usize;
        if cfg!(loom) {
            self.shared.guards[slot].touch();
        }
        let value = self.first.wrapping_byte_add(slot * self.stride);
        (value, value.wrapping_add(1).cast())
    }
}

/// The half that pushes. It is invariant in `T`:
///
/// ```compile_fail
/// fn shorten<'a>(producer: adverb::queue::Producer<&'static str>) -> adverb::queue::Producer<&'a str> {
///     producer
/// }
/// ```
pub struct Producer<T> {
    slots: Slots<T>,
    depth: u32,
    tail: u32,
    /// The last `head` seen. It is read again only when the ring looks full.
    head: u32,
}

/// The half that reads and pops.
pub struct Consumer<T> {
    slots: Slots<T>,
    head: u32,
    /// The last `tail` seen. It is read again only when the ring looks empty.
    tail: u32,
}

/// A ring of exactly `depth` slots with `tail_len` bytes after each value. `None` if memory is short.
pub fn ring<T: Copy>(depth: u32, tail_len: usize) -> Option<(Producer<T>, Consumer<T>)> {
    let count = depth.checked_next_power_of_two()?;
    let stride = size_of::<T>().checked_add(tail_len)?.max(1).checked_next_multiple_of(align_of::<T>())?;
    let layout = Layout::from_size_align(stride.checked_mul(count as usize)?, align_of::<T>()).ok()?;
    // SAFETY: the size is not zero.
    let memory = NonNull::new(unsafe { alloc_zeroed(layout) })?;
    let guards = (0..if cfg!(loom) { count } else { 0 }).map(|_| Guarded::default()).collect();
    let index = || CachePadded::new(AtomicU32::new(0));
    let shared = Arc::new(Shared { head: index(), tail: index(), memory, layout, guards });
    let slots = |shared| Slots { shared, first: memory.cast().as_ptr(), stride, tail_len, mask: count - 1 };
    Some((
        Producer { slots: slots(shared.clone()), depth, tail: 0, head: 0 },
        Consumer { slots: slots(shared), head: 0, tail: 0 },
    ))
}

impl<T: Copy> Producer<T> {
    /// Whether a push would succeed.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        if self.tail.wrapping_sub(self.head) == self.depth {
            self.head = self.slots.shared.head.load(Ordering::Acquire);
        }
        self.tail.wrapping_sub(self.head) != self.depth
    }

    /// Pushes that would succeed.
    pub fn room(&mut self) -> u32 {
        self.head = self.slots.shared.head.load(Ordering::Acquire);
        self.depth - self.tail.wrapping_sub(self.head)
    }

    /// Appends `value`, unless the ring is full.
    #[inline(always)]
    pub fn push(&mut self, value: T) -> bool {
        self.push_with(value, |_| ())
    }

    /// Appends `value` and lets `fill` write the slot's tail, unless the ring is full.
    #[inline(always)]
    pub fn push_with(&mut self, value: T, fill: impl FnOnce(&mut [u8])) -> bool {
        let staged = self.stage_with(value, fill);
        if staged {
            self.publish();
        }
        staged
    }

    /// Like [`Self::push_with`], but the consumer sees the entry only after [`Self::publish`].
    #[inline(always)]
    pub fn stage_with(&mut self, value: T, fill: impl FnOnce(&mut [u8])) -> bool {
        if !self.has_room() {
            return false;
        }
        let (slot, tail) = self.slots.at(self.tail);
        // SAFETY: the consumer has released this slot, and sees it again only once it is published. Tails start
        // zeroed, so they are always initialised.
        unsafe {
            slot.write(value);
            fill(slice::from_raw_parts_mut(tail, self.slots.tail_len));
        }
        self.tail = self.tail.wrapping_add(1);
        true
    }

    /// Lets the consumer see every entry.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.slots.shared.tail.store(self.tail, Ordering::Release);
    }
}

impl<T: Copy> Consumer<T> {
    /// The index of the oldest entry. The first entry ever pushed has index 0.
    #[inline]
    pub fn head(&self) -> u32 {
        self.head
    }

    /// Entries that have been pushed and not popped.
    #[inline]
    pub fn available(&mut self) -> u32 {
        self.tail = self.slots.shared.tail.load(Ordering::Acquire);
        self.tail.wrapping_sub(self.head)
    }

    /// The entry at `index`, in place, if it has been pushed and not popped.
    #[inline(always)]
    pub fn get(&mut self, index: u32) -> Option<(&T, &[u8])> {
        let ahead = index.wrapping_sub(self.head);
        if ahead >= self.tail.wrapping_sub(self.head) && ahead >= self.available() {
            return None;
        }
        let (slot, tail) = self.slots.at(index);
        // SAFETY: the producer has published this slot, and gets it back only through `&mut self`.
        Some(unsafe { (&*slot, slice::from_raw_parts(tail, self.slots.tail_len)) })
    }

    /// Removes the oldest entry.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        self.pop_with(|value, _| Some(*value))
    }

    /// Moves the oldest entries into the start of `out`, and returns how many.
    #[inline(always)]
    pub fn pop_into(&mut self, out: &mut [MaybeUninit<T>]) -> usize {
        let count = out.len().min(self.available() as usize);
        for place in &mut out[..count] {
            // SAFETY: the producer has published this slot.
            place.write(unsafe { *self.slots.at(self.head).0 });
            self.head = self.head.wrapping_add(1);
        }
        self.slots.shared.head.store(self.head, Ordering::Release);
        count
    }

    /// Removes the oldest `count` entries, or all if there are fewer.
    #[inline(always)]
    pub fn skip(&mut self, count: u32) {
        self.head = self.head.wrapping_add(count.min(self.available()));
        self.slots.shared.head.store(self.head, Ordering::Release);
    }

    /// Shows `take` the oldest entry in place, and removes it unless that returns `None`.
    #[inline(always)]
    pub fn pop_with<R>(&mut self, take: impl FnOnce(&T, &[u8]) -> Option<R>) -> Option<R> {
        let head = self.head;
        let taken = self.get(head).and_then(
            #[inline(always)]
            |(value, tail)| take(value, tail),
        )?;
        self.head = head.wrapping_add(1);
        self.slots.shared.head.store(self.head, Ordering::Release);
        Some(taken)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::ring;

    #[test]
    fn holds_exactly_its_depth_and_keeps_tails_apart() {
        let (mut producer, mut consumer) = ring::<u64>(3, 5).unwrap();
        for round in 0..10 {
            for i in 0..3 {
                assert!(producer.push_with(round + i, |tail| tail.fill(i as u8)));
            }
            assert!(!producer.push(0));
            assert_eq!(consumer.get(consumer.head() + 1), Some((&(round + 1), &[1; 5][..])));
            assert_eq!(consumer.get(consumer.head() + 3), None);
            assert_eq!(
                [consumer.pop(), consumer.pop(), consumer.pop()],
                [round, round + 1, round + 2].map(Some)
            );
            assert_eq!((consumer.pop(), consumer.get(consumer.head() - 1)), (None, None));
        }
    }
}
