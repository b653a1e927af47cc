//! Memory that can be registered.

#![allow(unsafe_code)]

use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::{fmt, slice};

use crate::error::Result;
use crate::memory::{Arena, Pages, RegionSpan, SpanMut};

const MAPPED: &str = "a buffer stays mapped";

/// Bytes to register: an [`Arena`], or the caller's own `Vec<u8>` or `Box<[u8]>`, taken over without a copy.
///
/// Clones, [parts](Self::part) and [regions](crate::Region) share the bytes, which are freed with the last of them.
/// Since a request or a peer may change them at any time, they are copied in and out, and never borrowed while they
/// are shared. A copy that races with a write gets a mix of old and new bytes.
///
/// Like a slice, it panics on an offset or range that is out of bounds.
///
/// ```
/// let mut buffer = adverb::Buffer::from(vec![0; 8]);
/// buffer.get_mut().unwrap().fill(1); // Not shared yet.
/// let tail = buffer.part(4..);
/// assert!(buffer.get_mut().is_none());
/// tail.write(0, &[2, 3]);
/// drop(tail);
/// assert_eq!(buffer.into_vec().unwrap(), [1, 1, 1, 1, 2, 3, 1, 1]);
/// ```
#[derive(Clone)]
pub struct Buffer {
    storage: Arc<Storage>,
    start: *mut u8,
    length: usize,
}

// SAFETY: the pointer leads into `storage`, and shared access is only by spans.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer {}

enum Storage {
    Arena(Arena),
    /// Held only to be freed or given back. Moving a `Vec` leaves pointers into it valid.
    Heap(Vec<u8>),
}

impl From<Arena> for Buffer {
    fn from(arena: Arena) -> Self {
        Self { start: arena.as_ptr(), length: arena.size(), storage: Arc::new(Storage::Arena(arena)) }
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(mut bytes: Vec<u8>) -> Self {
        Self { start: bytes.as_mut_ptr(), length: bytes.len(), storage: Arc::new(Storage::Heap(bytes)) }
    }
}

impl From<Box<[u8]>> for Buffer {
    fn from(bytes: Box<[u8]>) -> Self {
        bytes.into_vec().into()
    }
}

impl Buffer {
    /// `size` zeroed bytes in an [`Arena`] of their own.
    pub fn new(size: usize) -> Result<Self> {
        Arena::new(size).map(Self::from)
    }

    /// Its length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.length
    }

    /// The pages behind it, if it is in an arena.
    pub fn pages(&self) -> Option<Pages> {
        match &*self.storage {
            Storage::Arena(arena) => Some(arena.pages()),
            Storage::Heap(_) => None,
        }
    }

    /// Its first byte, for code that knows when no request or peer touches it.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// A buffer that shares some of these bytes, to register with other rights or to hand to another thread.
    #[track_caller]
    pub fn part(&self, range: impl RangeBounds<usize>) -> Self {
        let range = self.bounds(range);
        Self {
            storage: self.storage.clone(),
            start: self.start.wrapping_add(range.start),
            length: range.len(),
        }
    }

    /// Fills `to` with the bytes from `offset` on.
    #[inline]
    #[track_caller]
    pub fn read(&self, offset: usize, to: &mut [u8]) {
        self.span(offset, to.len()).copy_to(to).expect(MAPPED);
    }

    /// A copy of the bytes in `range`.
    #[track_caller]
    pub fn to_vec(&self, range: impl RangeBounds<usize>) -> Vec<u8> {
        let range = self.bounds(range);
        let mut bytes = vec![0; range.len()];
        self.read(range.start, &mut bytes);
        bytes
    }

    /// Copies `from` to `offset`.
    #[inline]
    #[track_caller]
    pub fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: all storage is writable, and `get_mut` cannot run while `self` is borrowed.
        unsafe { SpanMut::new(self.span(offset, from.len())) }.fill_from(from.into()).expect(MAPPED);
    }

    /// Loads one byte. If it is the last of a peer's WRITE, later reads see the rest of that WRITE too.
    #[inline]
    #[track_caller]
    pub fn load_u8(&self, offset: usize) -> u8 {
        self.span(offset, 1).load_u8().expect(MAPPED)
    }

    /// Loads the word that a peer's atomics work on, or that a local atomic fetched. Its address must be a multiple
    /// of 8.
    #[inline]
    #[track_caller]
    pub fn load_u64(&self, offset: usize) -> u64 {
        self.span(offset, 8).load_u64().expect("a 64-bit load needs an address that is a multiple of 8")
    }

    /// The bytes as a slice, if nothing shares them: no clone, no part and no region.
    pub fn get_mut(&mut self) -> Option<&mut [u8]> {
        Arc::get_mut(&mut self.storage)?;
        // SAFETY: the bytes are initialised, every registration holds a share, and there is no share but this one.
        Some(unsafe { slice::from_raw_parts_mut(self.start, self.length) })
    }

    /// Gives back the `Vec` that it was made from, whole and without a copy. If it is in an arena, or something still
    /// shares the bytes, it gives back itself.
    pub fn into_vec(mut self) -> std::result::Result<Vec<u8>, Self> {
        match Arc::get_mut(&mut self.storage) {
            Some(Storage::Heap(bytes)) => Ok(std::mem::take(bytes)),
            _ => Err(self),
        }
    }

    pub(super) fn shares_storage(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage)
    }

    /// `range` with both its ends, which lie within the buffer.
    #[inline]
    #[track_caller]
    pub(super) fn bounds(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        let start = match range.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.length,
        };
        assert!(
            start <= end && end <= self.length,
            "{start}..{end} is outside a buffer of {} bytes",
            self.length
        );
        start..end
    }

    #[inline]
    #[track_caller]
    fn span(&self, offset: usize, length: usize) -> RegionSpan<'_> {
        let start = self.start.wrapping_add(self.bounds(offset..offset.saturating_add(length)).start);
        // SAFETY: the range is inside the buffer, and `self` keeps that mapped.
        unsafe { RegionSpan::new(start, length, None) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("start", &self.start).field("size", &self.length).finish()
    }
}
