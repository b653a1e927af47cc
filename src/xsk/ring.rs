//! One of the four rings that an AF_XDP socket shares with the kernel.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::net::xdp::XdpRingOffset;

/// Indices run freely and wrap. Whoever uses it keeps to its own side's slots and index.
pub struct Ring<T> {
    producer: *const AtomicU32,
    consumer: *const AtomicU32,
    flags: *const AtomicU32,
    slots: *mut T,
    mask: u32,
    _mapping: MmapRaw,
}

// SAFETY: the pointers lead into the ring's own mapping, which any thread may use.
unsafe impl<T: Send> Send for Ring<T> {}

impl<T: Copy> Ring<T> {
    /// Maps a ring of `size` slots, a power of two, that the socket has already been given.
    pub fn map(socket: BorrowedFd<'_>, which: u64, layout: XdpRingOffset, size: u32) -> io::Result<Self> {
        let flags = layout.flags.ok_or(io::ErrorKind::Unsupported)?;
        let length = layout.desc as usize + size as usize * size_of::<T>();
        let mapping = MmapOptions::new().offset(which).len(length).populate().map_raw(socket.as_raw_fd())?;
        // The mapping would keep the socket, and so the NIC's queue, alive in a forked child.
        mapping.advise(Advice::DontFork)?;
        let at = |offset: u64| mapping.as_mut_ptr().wrapping_add(offset as usize);
        Ok(Self {
            producer: at(layout.producer).cast(),
            consumer: at(layout.consumer).cast(),
            flags: at(flags).cast(),
            slots: at(layout.desc).cast(),
            mask: size - 1,
            _mapping: mapping,
        })
    }

    #[inline]
    pub fn producer(&self) -> &AtomicU32 {
        // SAFETY: the kernel put an aligned word there, inside the mapping.
        unsafe { &*self.producer }
    }

    #[inline]
    pub fn consumer(&self) -> &AtomicU32 {
        // SAFETY: as for the producer.
        unsafe { &*self.consumer }
    }

    /// Whether the driver has gone to sleep on this ring.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        // SAFETY: as for the producer.
        unsafe { &*self.flags }.load(Ordering::Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }

    #[inline]
    pub fn get(&self, index: u32) -> T {
        // SAFETY: the masked index is a slot of the mapping, and slots hold plain integers.
        unsafe { self.slots.add((index & self.mask) as usize).read_volatile() }
    }

    #[inline]
    pub fn set(&mut self, index: u32, value: T) {
        // SAFETY: the masked index is a slot of the mapping, and no reference covers it.
        unsafe { self.slots.add((index & self.mask) as usize).write_volatile(value) }
    }
}
