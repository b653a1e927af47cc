//! Bytes that another thread, process or NIC may be changing.
//!
//! Such memory cannot be a Rust slice. It is only ever copied, by a function that the compiler cannot see into
//! and must therefore treat like byte-wise relaxed atomics: a race gives a mix of old and new bytes, no worse.

#![allow(unsafe_code)]

use core::ffi::c_void;
use core::marker::PhantomData;
use core::sync::atomic::Ordering::Release;
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

unsafe extern "C" {
    /// Every Rust target has it, since `core` needs it.
    fn memmove(to: *mut c_void, from: *const c_void, length: usize) -> *mut c_void;
}

static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = memmove;

/// # Safety
/// `from` must be readable, and `to` writable, for `length` bytes.
#[inline]
unsafe fn opaque_copy(to: *mut u8, from: *const u8, length: usize) {
    // SAFETY: the static is never written, and the caller vouches for both ranges.
    unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), length) };
}

#[repr(C, packed)]
struct Unaligned<T>(T);

/// Readable bytes that stay mapped for `'a`.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *const u8,
    length: usize,
    mapped: PhantomData<&'a [AtomicU8]>,
}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), length: bytes.len(), mapped: PhantomData }
    }
}

impl Span<'_> {
    /// # Safety
    /// The range must stay readable for the span's lifetime.
    #[inline]
    pub unsafe fn new(start: *const u8, length: usize) -> Self {
        Self { start, length, mapped: PhantomData }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.length
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.length == 0
    }

    /// Panics if the part is not inside the span.
    #[inline]
    pub fn part(self, offset: usize, length: usize) -> Self {
        assert!(offset <= self.length && length <= self.length - offset);
        Self { start: self.start.wrapping_add(offset), length, ..self }
    }

    /// A copy of the `N` words at the span's start, if it has them.
    #[inline(always)]
    pub fn first_words<const N: usize>(self) -> Option<[[u8; 4]; N]> {
        let words = self.start.cast::<Unaligned<u32>>();
        (self.length >= 4 * N).then(|| {
            // SAFETY: the words are inside the span.
            core::array::from_fn(|index| unsafe { words.add(index).read_volatile() }.0.to_ne_bytes())
        })
    }

    /// Copies as much of the span's start as fits `buffer`, and returns that part of it.
    #[inline]
    pub fn copy_start<const N: usize>(self, buffer: &mut [u8; N]) -> &[u8] {
        let start = &mut buffer[..self.length.min(N)];
        self.copy_to(start);
        start
    }

    /// Fills `to` from the start of the span, which must be long enough.
    #[inline]
    pub fn copy_to(self, to: &mut [u8]) {
        assert!(to.len() <= self.length);
        // SAFETY: the span is readable for at least that length, and `to` is ours to write.
        unsafe { opaque_copy(to.as_mut_ptr(), self.start, to.len()) };
    }
}

/// Writable bytes that stay mapped for `'a`.
#[derive(Clone, Copy, Debug)]
pub struct SpanMut<'a>(Span<'a>);

impl<'a> SpanMut<'a> {
    /// # Safety
    /// The range must stay writable for the span's lifetime, and no Rust reference may cover it while it is used.
    #[inline]
    pub unsafe fn new(start: *mut u8, length: usize) -> Self {
        Self(Span { start, length, mapped: PhantomData })
    }

    /// Copies `from` to the start of the span, which must be long enough.
    #[inline]
    pub fn fill_from(self, from: Span<'_>) {
        assert!(from.length <= self.0.length);
        // SAFETY: both spans cover that length, and this one is writable.
        unsafe { opaque_copy(self.0.start.cast_mut(), from.start, from.length) };
    }

    /// Like `fill_from`, but whoever sees the last byte with an acquiring load sees all the others too.
    ///
    /// An aligned word of 8 or 4 bytes at the end lands whole, as it does from a NIC, since programs spin on those.
    #[inline]
    pub fn fill_in_order(self, from: Span<'_>) {
        let end = self.0.part(from.length, 0).start;
        let Some(width) =
            [8, 4, 1].into_iter().find(|&width| width <= from.length && end.addr().is_multiple_of(width))
        else {
            return;
        };
        self.fill_from(from.part(0, from.length - width));
        // SAFETY: the last `width` bytes are inside both spans, and aligned in this one.
        unsafe {
            let (to, from) = (end.sub(width).cast_mut(), from.start.add(from.length - width));
            match width {
                8 => AtomicU64::from_ptr(to.cast())
                    .store(from.cast::<Unaligned<u64>>().read_volatile().0, Release),
                4 => AtomicU32::from_ptr(to.cast())
                    .store(from.cast::<Unaligned<u32>>().read_volatile().0, Release),
                _ => AtomicU8::from_ptr(to).store(from.read_volatile(), Release),
            }
        }
    }

    /// Panics if the part is not inside the span.
    #[inline]
    pub fn part(self, offset: usize, length: usize) -> Self {
        Self(self.0.part(offset, length))
    }

    /// The span as one word, if it is 8 aligned bytes.
    #[inline]
    pub fn as_atomic(self) -> Option<&'a AtomicU64> {
        let word = self.0.start.cast::<AtomicU64>();
        // SAFETY: it is writable for `'a`, and has the size and alignment of an `AtomicU64`.
        (self.0.length == 8 && word.is_aligned()).then(|| unsafe { &*word })
    }
}
