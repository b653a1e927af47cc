//! The receiving half of a queue: its RX and fill rings.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{io, slice};

use libc::{XDP_PKT_CONTD, xdp_desc};

use super::program::{self, STAMPS_LEN};
use super::queue::{CHUNK, Queue};
use super::ring::Ring;
use super::types::{Frame, Timestamps};

/// Every chunk goes straight back to the fill ring, in the order that it came, so one index serves both rings.
pub struct Receiver {
    arrivals: Ring<xdp_desc>,
    fill: Ring<u64>,
    pub queue: Arc<Queue>,
    /// The next slot of the RX ring.
    next: u32,
    /// The kernel has not been told of the last burst's chunks yet.
    holding: bool,
    /// If the program stamps frames, the interface's address.
    stamped_for: Option<[u8; 6]>,
    /// Where the pieces of a long frame are joined if their chunks are not neighbours.
    joined: Vec<u8>,
}

impl Receiver {
    /// Gives all chunks to the kernel. A zero-copy driver expects them as soon as the queue is bound.
    pub fn new(queue: Arc<Queue>, stamped_for: Option<[u8; 6]>) -> io::Result<Self> {
        let (arrivals, mut fill) = queue.map_receive_rings()?;
        for chunk in 0..queue.sizes.receive {
            fill.set(chunk, u64::from(chunk) * CHUNK as u64);
        }
        fill.producer().store(queue.sizes.receive, Ordering::Release);
        // No frame is longer than the largest IP packet with its Ethernet header.
        let joined = Vec::with_capacity(usize::from(u16::MAX) + CHUNK);
        Ok(Self { arrivals, fill, queue, next: 0, holding: false, stamped_for, joined })
    }

    #[inline]
    pub fn has_frames(&self) -> bool {
        self.arrivals.producer().load(Ordering::Relaxed) != self.next
    }

    /// The driver ran out of chunks and waits for a system call.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        self.fill.needs_wakeup()
    }

    /// Lets the kernel overwrite the frames that have been delivered.
    #[inline]
    pub fn release(&mut self) {
        if self.holding {
            self.fill.producer().store(self.next.wrapping_add(self.queue.sizes.receive), Ordering::Release);
            self.holding = false;
        }
    }

    /// Delivers up to `most` frames, whose bytes stay in place until the next `release` or `receive`.
    #[inline]
    pub fn receive(&mut self, most: usize, mut deliver: impl FnMut(Frame<'_>)) -> usize {
        // The kernel publishes whole frames only.
        let end = self.arrivals.producer().load(Ordering::Acquire);
        let (queue, mut count, mut more) = (self.queue.id, 0, true);
        self.holding = true;
        while more && count < most && self.next != end {
            let first = self.take();
            let mut timestamps = self.stamped_for.map(|_| self.take_timestamps(first)).unwrap_or_default();
            let whole = if first.options & XDP_PKT_CONTD == 0 { Some(first) } else { self.join(first, end) };
            let bytes = match whole {
                // SAFETY: the kernel handed these chunks over, and gets them back only in `release`.
                Some(frame) => unsafe { slice::from_raw_parts_mut(self.at(frame.addr), frame.len as usize) },
                None => {
                    more = false;
                    &mut self.joined[..]
                }
            };
            if let Some(stamp) = self.stamped_for.and_then(|mac| program::unstamp_header(bytes, mac)) {
                timestamps.software = Some(stamp);
            }
            deliver(Frame { bytes, queue, timestamps });
            count += 1;
        }
        self.arrivals.consumer().store(self.next, Ordering::Release);
        count
    }

    /// Takes the next piece from the RX ring, and puts its chunk in line for the fill ring.
    #[inline]
    fn take(&mut self) -> xdp_desc {
        let piece = self.arrivals.get(self.next);
        // The slot nearly always holds this chunk from the lap before, and a store would take the cache line from
        // the core that receives.
        if self.fill.get(self.next) != chunk_of(piece.addr) {
            self.fill.set(self.next, chunk_of(piece.addr));
        }
        self.next = self.next.wrapping_add(1);
        piece
    }

    /// Makes one run of bytes from a multi-buffer frame. While each piece is in the chunk after the last, it only
    /// slides down over the headroom between them. Otherwise the frame ends up in `joined`, and this gives `None`.
    fn join(&mut self, mut whole: xdp_desc, end: u32) -> Option<xdp_desc> {
        let (mut last, mut in_place) = (whole, true);
        while last.options & XDP_PKT_CONTD != 0 && self.next != end {
            let piece = self.take();
            if in_place && chunk_of(piece.addr) != chunk_of(last.addr) + CHUNK as u64 {
                in_place = false;
                self.joined.clear();
                self.append(whole);
            }
            if in_place {
                let to = self.at(whole.addr + u64::from(whole.len));
                // SAFETY: from the frame's start to this piece's end, all chunks are the frame's own.
                unsafe { self.at(piece.addr).copy_to(to, piece.len as usize) };
                whole.len += piece.len;
            } else {
                self.append(piece);
            }
            last = piece;
        }
        in_place.then_some(whole)
    }

    fn append(&mut self, piece: xdp_desc) {
        // SAFETY: the piece is in chunks that the kernel has handed over.
        let bytes = unsafe { slice::from_raw_parts(self.at(piece.addr), piece.len as usize) };
        self.joined.extend_from_slice(bytes);
    }

    /// Reads what the XDP program left in front of the frame. It is cleared, in case a driver refuses the program
    /// that room for the chunk's next frame.
    fn take_timestamps(&mut self, frame: xdp_desc) -> Timestamps {
        let place = self.at(frame.addr - STAMPS_LEN as u64).cast::<[u64; 2]>();
        // SAFETY: it is in the headroom of a chunk that the kernel has handed over.
        let stamps = unsafe {
            let stamps = place.read_unaligned();
            place.write_unaligned([0; 2]);
            stamps
        };
        // veth reports success and 0.
        let [software, hardware] = stamps.map(|stamp| Some(stamp).filter(|&stamp| stamp != 0));
        Timestamps { software, hardware }
    }

    #[inline]
    fn at(&self, address: u64) -> *mut u8 {
        self.queue.memory().wrapping_add(address as usize)
    }
}

#[inline]
fn chunk_of(address: u64) -> u64 {
    address & !(CHUNK as u64 - 1)
}
