//! Bytes that another thread, process or NIC may be changing.
//!
//! Such memory cannot be a Rust slice. It is reached only through [`access`], so a race gives a mix of old and new bytes, no worse.

#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::sync::atomic::AtomicU8;

use super::Guard;
use super::access::{self, Fault, Operation};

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
        unsafe { access::copy(to.as_mut_ptr(), self.start, to.len()) };
    }
}

/// Readable bytes of a region. If it has a guard the program may unmap them, and copying then fails.
#[derive(Clone, Copy, Debug)]
pub struct RegionSpan<'a> {
    span: Span<'a>,
    guard: Option<&'a Guard>,
}

impl<'a> From<&'a [u8]> for RegionSpan<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { span: bytes.into(), guard: None }
    }
}

impl<'a> RegionSpan<'a> {
    /// # Safety
    /// The range must stay readable for `'a`, unless `guard` is that of a `Watch` on it.
    #[inline]
    pub unsafe fn new(start: *const u8, length: usize, guard: Option<&'a Guard>) -> Self {
        Self { span: Span { start, length, mapped: PhantomData }, guard }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.span.length
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.span.is_empty()
    }

    /// Panics if the part is not inside the span.
    #[inline]
    pub fn part(self, offset: usize, length: usize) -> Self {
        Self { span: self.span.part(offset, length), ..self }
    }

    /// Fills `to` from the start of the span, which must be long enough.
    #[inline(always)]
    pub fn copy_to(self, to: &mut [u8]) -> Result<(), Fault> {
        // SAFETY: the part is as long as `to`, which is ours to write.
        unsafe { self.part(0, to.len()).copy(to.as_mut_ptr(), self.span.start) }
    }

    /// The first byte, with acquire ordering.
    #[inline]
    pub fn load_u8(self) -> Result<u8, Fault> {
        // SAFETY: the part has the operation's size.
        unsafe { self.part(0, 1).run(access::load_u8, 0, 0) }.map(|byte| byte as u8)
    }

    /// The first word, with acquire ordering. It fails unless that is aligned.
    #[inline]
    pub fn load_u64(self) -> Result<u64, Fault> {
        // SAFETY: the word has the operation's size and alignment.
        unsafe { self.first_word()?.run(access::load_u64, 0, 0) }
    }

    #[inline]
    fn first_word(self) -> Result<Self, Fault> {
        if self.span.start.addr().is_multiple_of(8) { Ok(self.part(0, 8)) } else { Err(Fault) }
    }

    /// # Safety
    /// One of the two is the span's start, and the other suits a copy of the span's length.
    #[inline(always)]
    unsafe fn copy(self, to: *mut u8, from: *const u8) -> Result<(), Fault> {
        let Span { start, length, .. } = self.span;
        // SAFETY: the caller's promise, and a guard comes with the fault handler.
        unsafe {
            match self.guard {
                None => {
                    access::copy(to, from, length);
                    Ok(())
                }
                Some(guard) => {
                    guard.enter(start.addr()..start.addr() + length, || access::try_copy(to, from, length))
                }
            }
        }
    }

    /// # Safety
    /// The span must have the size and alignment that `operation` needs, and be writable if that writes.
    #[inline(always)]
    unsafe fn run(self, operation: Operation, first: u64, second: u64) -> Result<u64, Fault> {
        let (at, length) = (self.span.start.cast_mut(), self.span.length);
        // SAFETY: the caller's promise, and a guard comes with the fault handler.
        unsafe {
            match self.guard {
                None => Ok(operation(at, first, second)),
                Some(guard) => guard
                    .enter(at.addr()..at.addr() + length, || access::try_run(operation, at, first, second)),
            }
        }
    }
}

/// Writable bytes of a region.
#[derive(Clone, Copy, Debug)]
pub struct SpanMut<'a>(RegionSpan<'a>);

impl<'a> SpanMut<'a> {
    /// # Safety
    /// The bytes must be writable, and no Rust reference may cover them while the span is used.
    #[inline]
    pub unsafe fn new(bytes: RegionSpan<'a>) -> Self {
        Self(bytes)
    }

    /// Copies `from` to the start of the span, which must be long enough.
    #[inline(always)]
    pub fn fill_from(self, from: Span<'_>) -> Result<(), Fault> {
        // SAFETY: the part is as long as `from`, and writable.
        unsafe { self.0.part(0, from.length).copy(self.0.span.start.cast_mut(), from.start) }
    }

    /// Like `fill_from`, but whoever sees the last byte with an acquiring load sees all the others too.
    ///
    /// An aligned word of 8 or 4 bytes at the end lands whole, as it does from a NIC, since programs spin on those.
    #[inline]
    pub fn fill_in_order(self, from: Span<'_>) -> Result<(), Fault> {
        let end = self.0.span.start.addr() + from.length;
        let Some(width) =
            [8, 4, 1].into_iter().find(|&width| width <= from.length && end.is_multiple_of(width))
        else {
            return Ok(());
        };
        let body = from.length - width;
        self.fill_from(from.part(0, body))?;
        let (to, from) = (self.0.part(body, width), from.part(body, width).start);
        // SAFETY: both have `width` bytes, which in this span are aligned and writable.
        let stored = unsafe {
            match width {
                8 => to.run(access::store_u64, from.cast::<Unaligned<u64>>().read_volatile().0, 0),
                4 => to.run(access::store_u32, from.cast::<Unaligned<u32>>().read_volatile().0.into(), 0),
                _ => to.run(access::store_u8, from.read_volatile().into(), 0),
            }
        };
        stored.map(drop)
    }

    /// Panics if the part is not inside the span.
    #[inline]
    pub fn part(self, offset: usize, length: usize) -> Self {
        Self(self.0.part(offset, length))
    }

    /// Replaces the first word atomically with what `update` makes of it, if anything, and returns the old one. It
    /// fails unless the word is aligned.
    pub fn update_word(self, update: impl Fn(u64) -> Option<u64>) -> Result<u64, Fault> {
        let mut old = self.0.load_u64()?;
        while let Some(new) = update(old) {
            // SAFETY: the word has the operation's size and alignment, and is writable.
            match unsafe { self.0.first_word()?.run(access::compare_and_swap, old, new) }? {
                found if found == old => break,
                found => old = found,
            }
        }
        Ok(old)
    }
}
