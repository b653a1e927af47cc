//! A side's registered memory, and the checks of `--verify`.

use std::slice;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use adverb::raw::{MemoryRegion, ProtectionDomain};
use adverb::{Access, Arena, Pages};
use anyhow::{Result, bail};

use super::layout::Layout;

pub struct Memory {
    // Declared before the arena, so that it is deregistered before that is unmapped.
    pub region: MemoryRegion,
    arena: Arena,
}

impl Memory {
    /// Touches every page, so that no fault falls into a measurement, and fills the source from `seed`.
    pub fn new(pd: &ProtectionDomain, layout: &Layout, access: Access, seed: u64) -> Result<Self> {
        let arena = Arena::new(layout.total)?;
        // SAFETY: the arena has this many bytes, and nothing else knows of them yet.
        let bytes = unsafe { slice::from_raw_parts_mut(arena.as_ptr(), layout.total) };
        bytes.iter_mut().step_by(4096).for_each(|byte| *byte = std::hint::black_box(0));
        fastrand::Rng::with_seed(seed).fill(&mut bytes[layout.source..][..layout.source_length()]);
        // SAFETY: the arena outlives the region, and slices cover only bytes that no request is changing.
        let region = unsafe { pd.register(arena.as_ptr(), layout.total, access) }?;
        Ok(Self { region, arena })
    }

    pub fn pages(&self) -> Pages {
        self.arena.pages()
    }

    #[inline]
    fn at(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset + length <= self.arena.size());
        self.arena.as_ptr().wrapping_add(offset)
    }

    #[inline]
    fn byte(&self, offset: usize) -> &AtomicU8 {
        // SAFETY: it lies in the arena, which lives as long as `self`.
        unsafe { AtomicU8::from_ptr(self.at(offset, 1)) }
    }

    #[inline]
    pub fn load_byte(&self, offset: usize) -> u8 {
        self.byte(offset).load(Ordering::Acquire)
    }

    #[inline]
    pub fn store_byte(&self, offset: usize, value: u8) {
        self.byte(offset).store(value, Ordering::Release);
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: it is aligned and lies in the arena, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) }
    }

    pub fn copy(&self, from: usize, to: usize, length: usize) {
        // SAFETY: both ranges lie in the arena.
        unsafe { self.at(to, length).copy_from(self.at(from, length), length) };
    }

    /// Fails unless the message that has arrived at `got` equals the bytes at `expected`.
    pub fn verify(&self, got: usize, expected: usize, length: usize, sequence: u64) -> Result<()> {
        // SAFETY: both lie in the arena. The source never changes, and the layout keeps requests off a buffer
        // until it has been checked.
        let [got, expected] =
            [got, expected].map(|at| unsafe { slice::from_raw_parts(self.at(at, length), length) });
        if got == expected {
            return Ok(());
        }
        let mut wrong = (0..length).filter(|&at| got[at] != expected[at]);
        let first = wrong.next().unwrap_or(0);
        bail!(
            "verification failed: message {sequence} has {} wrong bytes of {length}; the first is byte {first}, \
             {:#04x} instead of {:#04x}",
            wrong.count() + 1,
            got[first],
            expected[first]
        )
    }
}
