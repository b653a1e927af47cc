//! The sending half of a queue: its TX and completion rings, and the timestamps of sent frames.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::{io, slice};

use libc::{XDP_PKT_CONTD, XDP_TX_METADATA, XDP_TXMD_FLAGS_CHECKSUM, XDP_TXMD_FLAGS_TIMESTAMP, xdp_desc};
use rustix::io::Errno;

use super::envelope::{CHECKSUM_AT, Envelope};
use super::queue::{CHUNK, Queue, TX_METADATA_LEN};
use super::ring::Ring;
use super::types::{Timestamps, now};

/// In copy mode one system call sends at most this many pieces (`TX_BATCH_SIZE` in net/xdp/xsk.c).
pub const KERNEL_BATCH: u32 = 32;
/// Requests for a timestamp that may wait to be collected.
const MAX_STAMPED: usize = 64;
/// The pieces of a frame become the fragments of one socket buffer, which has 17.
const MAX_PIECES: usize = 16;

/// How the queue was bound.
#[derive(Clone, Copy, Debug, Default)]
pub struct Binding {
    pub zero_copy: bool,
    pub multi_buffer: bool,
    pub need_wakeup: bool,
    pub busy_poll: bool,
}

/// `struct xsk_tx_metadata`, with room to grow.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Metadata {
    flags: u64,
    /// Where the checksum goes, until the kernel overwrites it with the timestamp.
    request: [u16; 4],
    rest: [u64; 2],
}

static_assertions::const_assert_eq!(size_of::<Metadata>(), TX_METADATA_LEN);

/// A frame whose timestamps were asked for.
struct Stamped {
    tag: u64,
    address: u64,
    /// The TX ring's index after it.
    end: u32,
    /// What its metadata holds unless the kernel writes a timestamp there.
    request: [u16; 4],
    completed: bool,
    timestamps: Timestamps,
}

impl Stamped {
    fn note_driver_had_it(&mut self, time: u64) {
        self.timestamps.software = Some(self.timestamps.software.map_or(time, |earlier| earlier.min(time)));
    }
}

/// Frames take neighbouring chunks in a circle, so that a long one is still one slice.
pub struct Transmitter {
    departures: Ring<xdp_desc>,
    completions: Ring<u64>,
    queue: Arc<Queue>,
    binding: Binding,
    /// The UMEM address of a frame in the first chunk.
    start: u64,
    /// Chunks that are queued or with the kernel. Completions may come in any order.
    busy: Box<[bool]>,
    next_chunk: usize,
    /// Indices: pieces written to the TX ring, shown to the kernel, and given back by it.
    queued: u32,
    published: u32,
    completed: u32,
    stamped: VecDeque<Stamped>,
    /// Frames that the driver refused.
    pub refused: u64,
}

impl Transmitter {
    pub fn new(queue: Arc<Queue>, binding: Binding) -> io::Result<Self> {
        let (departures, completions) = queue.map_send_rings()?;
        let headroom = if queue.tx_metadata { TX_METADATA_LEN } else { 0 };
        Ok(Self {
            departures,
            completions,
            binding,
            start: (queue.sizes.receive as usize * CHUNK + headroom) as u64,
            busy: vec![false; queue.sizes.send as usize].into(),
            next_chunk: 0,
            queued: 0,
            published: 0,
            completed: 0,
            stamped: VecDeque::with_capacity(MAX_STAMPED),
            refused: 0,
            queue,
        })
    }

    /// With metadata the kernel wants room for it in every piece, so a frame of several would not be one slice.
    pub fn max_frame(&self) -> usize {
        match (self.queue.tx_metadata, self.binding.multi_buffer) {
            (true, _) => CHUNK - TX_METADATA_LEN,
            (false, true) => CHUNK * MAX_PIECES,
            (false, false) => CHUNK,
        }
    }

    /// Pieces that `flush` has not seen.
    #[inline]
    pub fn unflushed(&self) -> u32 {
        self.queued.wrapping_sub(self.published)
    }

    /// Queues a frame of 1 to `max_frame` bytes and lends it out to be filled. `None` if there is no room yet.
    #[inline]
    pub fn reserve(&mut self, length: usize) -> Option<&mut [u8]> {
        let pieces = length.div_ceil(CHUNK);
        let first = if self.next_chunk + pieces > self.busy.len() { 0 } else { self.next_chunk };
        let chunks = first..first + pieces;
        if self.busy[chunks.clone()].iter().any(|&busy| busy) {
            self.reap();
            if self.busy[chunks.clone()].iter().any(|&busy| busy) {
                return None;
            }
        }
        self.next_chunk = chunks.end;
        if self.queue.tx_metadata {
            // Some drivers read it whether or not the descriptor says so, and would repeat an old request.
            // SAFETY: it is the start of a free chunk.
            unsafe { self.metadata_of(self.address_of(first)).write(Metadata::default()) };
        }
        let mut left = length;
        for chunk in chunks {
            let len = left.min(CHUNK);
            left -= len;
            let options = if left > 0 { XDP_PKT_CONTD } else { 0 };
            self.departures
                .set(self.queued, xdp_desc { addr: self.address_of(chunk), len: len as u32, options });
            self.busy[chunk] = true;
            self.queued = self.queued.wrapping_add(1);
        }
        // SAFETY: these chunks were free, and the kernel learns of them only in `flush`, which ends the borrow.
        Some(unsafe { slice::from_raw_parts_mut(self.at(self.address_of(first)), length) })
    }

    /// Asks for the timestamps of the last frame reserved, which must be unflushed.
    pub fn request_timestamps(&mut self, tag: u64) {
        let request = self.amend_metadata(|metadata| metadata.flags |= u64::from(XDP_TXMD_FLAGS_TIMESTAMP));
        if self.stamped.len() == MAX_STAMPED {
            self.stamped.pop_front();
        }
        let (address, end) = (self.last_piece().addr, self.queued);
        let timestamps = Timestamps::default();
        self.stamped.push_back(Stamped { tag, address, end, request, completed: false, timestamps });
    }

    /// Leaves the UDP checksum of the last frame reserved to the NIC. It must be unflushed, and the queue must have
    /// metadata. Returns false if the frame is not just one UDP datagram.
    pub fn request_checksum(&mut self) -> bool {
        let piece = self.last_piece();
        // SAFETY: the frame is unflushed, so still ours.
        let frame = unsafe { slice::from_raw_parts_mut(self.at(piece.addr), piece.len as usize) };
        let Some((envelope, _)) = Envelope::parse(frame).filter(|(_, payload)| payload.end == frame.len())
        else {
            return false;
        };
        let udp_at = envelope.write_partial_checksum(frame);
        let request = self.amend_metadata(|metadata| {
            metadata.flags |= u64::from(XDP_TXMD_FLAGS_CHECKSUM);
            metadata.request = [udp_at as u16, CHECKSUM_AT as u16, 0, 0];
        });
        if let Some(stamped) = self.stamped.back_mut().filter(|stamped| stamped.end == self.queued) {
            stamped.request = request;
        }
        true
    }

    /// Changes the last frame's metadata, if the queue has any, and returns its request.
    fn amend_metadata(&mut self, change: impl FnOnce(&mut Metadata)) -> [u16; 4] {
        if !self.queue.tx_metadata {
            return [0; 4];
        }
        let mut piece = self.last_piece();
        // SAFETY: it is the start of a chunk that is still ours, since the frame is unflushed.
        let metadata = unsafe { &mut *self.metadata_of(piece.addr) };
        if piece.options & XDP_TX_METADATA == 0 {
            piece.options |= XDP_TX_METADATA;
            self.departures.set(self.queued.wrapping_sub(1), piece);
        }
        change(metadata);
        metadata.request
    }

    /// Hands the queued frames to the kernel. Gives false if it must be called again for some of them.
    #[inline]
    pub fn flush(&mut self) -> Result<bool, Errno> {
        if self.unflushed() != 0 {
            self.departures.producer().store(self.queued, Ordering::Release);
            self.published = self.queued;
        }
        if self.untaken() == 0 {
            return Ok(true);
        }
        let outcome = if self.binding.zero_copy { self.wake_driver() } else { self.copy_out() };
        if !self.stamped.is_empty() {
            self.notice_taken();
        }
        self.reap();
        if self.completed == self.queued {
            // Start again with the chunks that are still in the cache.
            self.next_chunk = 0;
        }
        outcome
    }

    /// Pieces that the kernel has been shown and has not taken.
    #[inline]
    fn untaken(&self) -> u32 {
        self.published.wrapping_sub(self.departures.consumer().load(Ordering::Relaxed))
    }

    #[inline]
    fn copy_out(&mut self) -> Result<bool, Errno> {
        // EAGAIN means either that a batch is done or that the NIC's queue is full, so the calls are counted.
        let mut calls = self.untaken().div_ceil(KERNEL_BATCH);
        while calls > 0 && self.untaken() != 0 {
            match self.queue.kick_sender() {
                Ok(_) | Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM | Errno::INTR) => calls -= 1,
                // One frame was taken and dropped, and the rest wait.
                Err(Errno::BUSY) => self.refused += 1,
                Err(other) => return Err(other),
            }
        }
        Ok(self.untaken() == 0)
    }

    fn wake_driver(&mut self) -> Result<bool, Errno> {
        // The driver sets its flag and then looks at the ring, so we must do those in the other order.
        fence(Ordering::SeqCst);
        if self.binding.busy_poll || !self.binding.need_wakeup || self.departures.needs_wakeup() {
            match self.queue.kick_sender() {
                Ok(_) | Err(Errno::AGAIN | Errno::BUSY | Errno::NOBUFS | Errno::INTR) => {}
                Err(other) => return Err(other),
            }
        }
        // A driver may fall asleep with frames in the ring, so only an empty ring needs no further call.
        Ok(self.untaken() == 0)
    }

    /// Frees the chunks that the kernel has given back.
    #[inline]
    fn reap(&mut self) {
        let end = self.completions.producer().load(Ordering::Acquire);
        while self.completed != end {
            let address = self.completions.get(self.completed);
            self.busy[(address - self.start) as usize / CHUNK] = false;
            if !self.stamped.is_empty() {
                self.read_timestamp(address);
            }
            self.completed = self.completed.wrapping_add(1);
        }
        self.completions.consumer().store(end, Ordering::Release);
    }

    fn read_timestamp(&mut self, address: u64) {
        let metadata = self.metadata_of(address);
        let Some(stamped) =
            self.stamped.iter_mut().find(|frame| frame.address == address && !frame.completed)
        else {
            return;
        };
        stamped.completed = true;
        if self.queue.tx_metadata {
            // SAFETY: it is the start of a chunk that the kernel has just given back.
            let (request, time) =
                unsafe { ((*metadata).request, (&raw const (*metadata).request).cast::<u64>().read()) };
            // A driver that has no timestamp leaves the request (igc), or writes 0 (mlx5).
            if request != stamped.request && time != 0 {
                if self.binding.zero_copy {
                    stamped.timestamps.hardware = Some(time);
                } else {
                    // In copy mode this is CLOCK_TAI when the kernel freed its copy, and no NIC's time.
                    stamped.note_driver_had_it(time);
                }
            }
        }
    }

    /// The TX ring's consumer index moves once the driver has a frame, so that needs no help from the kernel.
    fn notice_taken(&mut self) {
        let (taken, time) = (self.departures.consumer().load(Ordering::Acquire), now());
        for stamped in self.stamped.iter_mut().filter(|stamped| taken.wrapping_sub(stamped.end) as i32 >= 0) {
            stamped.note_driver_had_it(time);
        }
    }

    /// The oldest request's tag and timestamps, once no better ones can come.
    pub fn collect_timestamps(&mut self) -> Option<(u64, Timestamps)> {
        self.stamped.front()?;
        self.notice_taken();
        self.reap();
        let oldest = self.stamped.front()?;
        let awaits_nic = self.binding.zero_copy && self.queue.tx_metadata && !oldest.completed;
        if oldest.timestamps.software.is_none() || awaits_nic {
            return None;
        }
        self.stamped.pop_front().map(|stamped| (stamped.tag, stamped.timestamps))
    }

    fn last_piece(&self) -> xdp_desc {
        self.departures.get(self.queued.wrapping_sub(1))
    }

    #[inline]
    fn address_of(&self, chunk: usize) -> u64 {
        self.start + (chunk * CHUNK) as u64
    }

    fn metadata_of(&self, address: u64) -> *mut Metadata {
        self.at(address).wrapping_sub(TX_METADATA_LEN).cast()
    }

    #[inline]
    fn at(&self, address: u64) -> *mut u8 {
        self.queue.memory().wrapping_add(address as usize)
    }
}
