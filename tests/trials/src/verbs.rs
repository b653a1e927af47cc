//! The raw API for one thread, with memory that is only ever copied. The trials' `unsafe` is all here.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;

use adverb::raw::{CompletionQueue, Device, MemoryRegion, ProtectionDomain, QueuePair};
use adverb::{Access, Completion, CqConfig, QpConfig, RecvRequest, SendRequest, Sge};
use anyhow::Result;
use memmap2::{MmapOptions, MmapRaw};

/// Opens a device and a protection domain on it.
pub fn open(device: &str) -> Result<ProtectionDomain> {
    Ok(Device::open(device)?.create_pd()?)
}

/// The device's name, and those of its counters that are not zero.
pub fn counters(pd: &ProtectionDomain) -> String {
    let counters = pd.device().counters().unwrap_or_default();
    let seen =
        counters.iter().filter(|&(_, count)| count > 0).map(|(name, count)| format!(" {name}={count}"));
    format!("{}:{}", pd.device().info().name, seen.collect::<String>())
}

/// Memory that peers may change at any time.
pub struct Buffer {
    // Dropped before the memory that they cover.
    regions: Vec<MemoryRegion>,
    memory: MmapRaw,
}

impl Buffer {
    pub fn new(size: usize) -> Result<Self> {
        Ok(Self { regions: Vec::new(), memory: MmapOptions::new().len(size).map_anon()?.into() })
    }

    /// Registers the first `length` bytes, until `deregister` or the buffer's end.
    pub fn register(
        &mut self,
        pd: &ProtectionDomain,
        length: usize,
        access: Access,
    ) -> adverb::Result<&MemoryRegion> {
        // SAFETY: the mapping outlives the region, and no reference to its bytes is ever made.
        self.regions.push(unsafe { pd.register(self.at(0, length), length, access) }?);
        Ok(&self.regions[self.regions.len() - 1])
    }

    /// Drops the latest region.
    pub fn deregister(&mut self) {
        self.regions.pop();
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the bounds, and `bytes` cannot lie in the mapping.
        unsafe { self.at(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        // SAFETY: `at` checks the bounds, and the vector is new.
        unsafe { self.at(offset, length).copy_to_nonoverlapping(bytes.as_mut_ptr(), length) }
        bytes
    }

    fn at(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset + length <= self.memory.len());
        self.memory.as_mut_ptr().wrapping_add(offset)
    }
}

/// A queue pair with a completion queue of its own.
pub struct Queues {
    pub qp: QueuePair,
    cq: CompletionQueue,
    not_sync: PhantomData<Cell<()>>,
}

impl Queues {
    pub fn new(pd: &ProtectionDomain, config: &QpConfig) -> Result<Self> {
        let mut cq_config = CqConfig::default();
        cq_config.depth = config.send_depth + config.recv_depth;
        let cq = pd.device().create_cq(&cq_config)?;
        Ok(Self { qp: pd.create_qp(config, (&cq).into())?, cq, not_sync: PhantomData })
    }

    /// Posts `request` with the list `sges`. An inline list must lie in a `Buffer`, and an address handle be alive.
    pub fn send(&self, request: SendRequest, sges: &[Sge]) -> adverb::Result<()> {
        let request = SendRequest { sges: sges.as_ptr(), sge_count: sges.len() as u32, ..request };
        // SAFETY: `Queues` is not `Sync`, the list is borrowed, and the callers in this program keep the rule above.
        Ok(unsafe { self.qp.post_send(&[request]) }?)
    }

    pub fn receive(&self, id: u64, sges: &[Sge]) -> adverb::Result<()> {
        // SAFETY: `Queues` is not `Sync`, and the list is borrowed.
        Ok(unsafe { self.qp.post_recv(&[RecvRequest::new(id, sges)]) }?)
    }

    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut out = [Completion::default()];
        // SAFETY: `Queues` is not `Sync`, and shares its completion queue with nobody.
        let count = unsafe { self.cq.poll(&mut out) }?;
        Ok((count == 1).then_some(out[0]))
    }
}

/// Bytes that the allocator has handed out and not got back.
pub fn heap_in_use() -> u64 {
    // SAFETY: it takes no argument and only reads the allocator's statistics.
    let info = unsafe { libc::mallinfo2() };
    (info.uordblks + info.hblkhd) as u64
}
