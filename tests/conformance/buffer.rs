//! Registered memory that a test can fill and inspect.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use adverb::raw::{MemoryRegion, ProtectionDomain};
use adverb::{Access, Sge};

/// What a new buffer is full of. [`pattern`] never yields it, so a stray or missing byte shows.
pub const BLANK: u8 = 0;

/// Bytes that differ by position and by `seed`.
pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    let byte = |i: usize| ((i + seed * 7919) as u32).wrapping_mul(0x9e37_79b1).to_be_bytes()[0].max(1);
    (0..length).map(byte).collect()
}

pub struct Buffer {
    // Declared first, so that it is deregistered before its memory is freed.
    pub region: MemoryRegion,
    words: Box<[AtomicU64]>,
}

impl Buffer {
    pub fn new(pd: &ProtectionDomain, size: usize, access: Access) -> Self {
        Self::at(pd, size, access, |start| start)
    }

    /// One that requests know by the address that `address` makes of its real one.
    pub fn at(pd: &ProtectionDomain, size: usize, access: Access, address: impl Fn(u64) -> u64) -> Self {
        let words: Box<[AtomicU64]> = (0..size.div_ceil(8)).map(|_| AtomicU64::new(0)).collect();
        let start = words.as_ptr().cast::<u8>().cast_mut();
        // SAFETY: the words outlive the region, and are atomic, so they may change behind a reference.
        let region = unsafe { pd.register_at(start, size, address(start as u64), access) }.unwrap();
        Self { region, words }
    }

    /// Drops the region and keeps the memory.
    pub fn deregister(self) -> Box<[AtomicU64]> {
        self.words
    }

    fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the words hold at least this many bytes, and are reached only through this view.
        unsafe { std::slice::from_raw_parts(self.words.as_ptr().cast(), self.region.size()) }
    }

    pub fn sge(&self, offset: usize, length: usize) -> Sge {
        self.region.sge(offset, length.try_into().unwrap())
    }

    pub fn whole(&self) -> Sge {
        self.sge(0, self.region.size())
    }

    pub fn write(&self, offset: usize, data: &[u8]) {
        for (to, &byte) in self.bytes()[offset..][..data.len()].iter().zip(data) {
            to.store(byte, Ordering::Relaxed);
        }
    }

    /// Fills it with the [`pattern`] of `seed`.
    pub fn filled(self, seed: usize) -> Self {
        self.write(0, &pattern(seed, self.region.size()));
        self
    }

    pub fn clear(&self) {
        self.write(0, &vec![BLANK; self.region.size()]);
    }

    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        self.bytes()[offset..][..length].iter().map(|byte| byte.load(Ordering::Acquire)).collect()
    }

    pub fn contents(&self) -> Vec<u8> {
        self.read(0, self.region.size())
    }

    pub fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.read(offset, 8).try_into().unwrap())
    }

    /// Asserts that it holds `data` at `offset`, and that every other byte is blank.
    #[track_caller]
    pub fn assert_holds_only(&self, offset: usize, data: &[u8], what: &str) {
        let mut expected = vec![BLANK; self.region.size()];
        expected[offset..][..data.len()].copy_from_slice(data);
        let actual = self.contents();
        if let Some(at) = actual.iter().zip(&expected).position(|(a, b)| a != b) {
            panic!("{what}: byte {at} is {:#04x}, not {:#04x}", actual[at], expected[at]);
        }
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        self.assert_holds_only(0, &[], "memory that should be untouched");
    }
}
