//! One direction between two devices: records in a shared file, written by one and read by the other.
//!
//! A record is a whole number of cache lines. It starts with a stamp and a length, and ends with the packet, so that
//! a payload of whole lines is aligned. The stamp is the record's position in the stream plus a random number, so
//! nothing left from an earlier lap passes for it, and the reader waits on the very line that brings the packet.
//!
//! The other process may write anything anywhere. Each side therefore keeps its own position, and checks what it reads.

#![allow(unsafe_code)]

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};

use crate::memory::{Span, prefetch};
use crate::wire::{ICRC_LEN, MAX_HEADERS_LEN};

const LINE: usize = 64;
/// The stamp, and a word with the length and the traffic class.
const RECORD_HEADER: usize = 16;
/// In place of a length: the next record is at the start.
const WRAP: u64 = u64::MAX;
/// Beside a length: the record is a frame.
const FRAME: u64 = 1 << 40;
/// Room that frames with a payload leave to those without, so that an ACK seldom has to wait.
const RESERVE: usize = 4096;
/// The reader's two words come before the records, each on a pair of cache lines of its own.
const CONSUMED: usize = 0;
/// The writer sets this before it closes.
const CLOSING: usize = LINE;
/// How far the writer had come at its last audit, or 0.
const WRITTEN: usize = LINE + 8;
const ASLEEP: usize = 2 * LINE;
const RECORDS: usize = 4 * LINE;
const HUGE_PAGE: usize = 2 << 20;
/// Records become visible together once they are this long, so that the reader does not take lines from under the
/// writer, yet starts on a long message before its end is written.
const PUBLISH_BYTES: usize = 4096;

/// Bytes in the record of a packet that has `length` bytes without its ICRC.
#[inline]
const fn record_len(length: usize) -> usize {
    (RECORD_HEADER + length + LINE - 1) & !(LINE - 1)
}

/// What both sides must agree on.
#[derive(Clone, Copy)]
pub struct Shape {
    /// Bytes in the file.
    pub size: u64,
    /// The first stamp.
    pub origin: u64,
}

struct Ring {
    memory: MmapRaw,
    /// Where the next record is in the file.
    at: usize,
    /// What makes that a position in the stream, counted from the origin.
    lap: u64,
}

impl Ring {
    fn map(file: BorrowedFd<'_>, shape: Shape, populate: bool) -> io::Result<Self> {
        // A file that could shrink would turn our next access into SIGBUS.
        let sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        let size = usize::try_from(shape.size).unwrap_or(0);
        if !sealed || size <= RECORDS || size % LINE != 0 || (fs::fstat(file)?.st_size as u64) < shape.size {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut options = MmapOptions::new();
        let memory = if populate { options.populate() } else { &mut options }.len(size).map_raw(&file)?;
        Ok(Self { memory, at: RECORDS, lap: shape.origin.wrapping_sub(RECORDS as u64) })
    }

    /// The two words at `offset`, which is a multiple of 16.
    #[inline(always)]
    fn header(&self, offset: usize) -> &[AtomicU64; 2] {
        assert!(offset < self.memory.len());
        // SAFETY: the offset and the mapping's length are multiples of 16, so the words are aligned and inside.
        unsafe { &*self.memory.as_ptr().add(offset).cast() }
    }

    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU64 {
        &self.header(offset & !15)[offset / 8 % 2]
    }

    #[inline]
    fn prefetch(&self, offset: usize, to_write: bool) {
        prefetch(self.memory.as_ptr().addr() + offset, to_write);
    }

    #[inline]
    fn left(&self) -> usize {
        self.memory.len() - self.at
    }

    #[inline]
    fn position(&self) -> u64 {
        self.lap.wrapping_add(self.at as u64)
    }

    /// Skips what is left. No record reaches the end, so there is room to say so.
    fn wrap(&mut self) {
        (self.lap, self.at) = (self.lap.wrapping_add((self.memory.len() - RECORDS) as u64), RECORDS);
    }
}

pub struct Writer {
    ring: Ring,
    /// The reader's position, as last seen. It is read again only when the ring looks full.
    consumed: u64,
    /// The place of the first record that is not visible yet.
    withheld: Option<NonZeroUsize>,
    /// A frame that ends before this place needs no look at the reader, and no wrap.
    free_until: usize,
}

impl Writer {
    /// A new ring of at least `size` bytes, and the file and shape that its reader needs.
    pub fn create(size: usize, origin: u64, populate: bool) -> io::Result<(Self, OwnedFd, Shape)> {
        let attempt = |flags, size: usize| {
            let file =
                fs::memfd_create("adverb-shm", flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&file, size as u64)?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            let shape = Shape { size: size as u64, origin };
            let ring = Ring::map(file.as_fd(), shape, populate)?;
            ring.word(CONSUMED).store(origin, Relaxed);
            Ok((Self { ring, consumed: origin, withheld: None, free_until: 0 }, file, shape))
        };
        let huge = populate
            .then(|| attempt(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB, size.next_multiple_of(HUGE_PAGE)));
        huge.filter(io::Result::is_ok)
            .unwrap_or_else(|| attempt(MemfdFlags::empty(), size.next_multiple_of(LINE)))
    }

    /// Appends a packet of `length` bytes, whose all but last four `fill` writes. Returns false if there is no room.
    #[inline(always)]
    pub fn push_packet(&mut self, traffic_class: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let stored = length - ICRC_LEN;
        self.free_until = 0;
        let has_room = self.make_room(record_len(stored), self.ring.memory.len(), 0).is_some();
        if has_room {
            self.push(u64::from(traffic_class) << 32, (stored, length), fill);
        }
        has_room
    }

    /// Appends a frame. `span` says how much of a ring of some size frames may use now.
    #[inline(always)]
    pub fn push_frame(
        &mut self,
        length: usize,
        span: impl FnOnce(usize) -> usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let has_room = self.ring.at + record_len(length) < self.free_until
            || self.make_room_for_frame(length, span(self.ring.memory.len()));
        if has_room {
            self.push(FRAME, (length, length), fill);
        }
        has_room
    }

    #[inline(never)]
    fn make_room_for_frame(&mut self, length: usize, span: usize) -> bool {
        let (span, reserve) =
            (span.min(self.ring.memory.len()), if length > MAX_HEADERS_LEN { RESERVE } else { 0 });
        let Some(free) = self.make_room(record_len(length), span, reserve) else { return false };
        self.free_until = span.min((self.ring.at + free).saturating_sub(RESERVE));
        true
    }

    /// Finds room for a record that ends before `span`, and `reserve` more. Returns the bytes that are then free.
    #[inline(always)]
    fn make_room(&mut self, record: usize, span: usize, reserve: usize) -> Option<usize> {
        let skipped = if self.ring.at + record >= span { self.ring.left() } else { 0 };
        // What `push` fills may reach past the record, so the next line must be ours and inside the file too.
        let room = (self.ring.memory.len() - RECORDS).checked_sub(skipped + LINE)?;
        let free = |consumed| {
            let unread = usize::try_from(self.ring.position().wrapping_sub(consumed)).ok()?;
            room.checked_sub(unread).filter(|&free| free >= record + reserve)
        };
        let free = free(self.consumed).or_else(|| {
            self.consumed = self.ring.word(CONSUMED).load(Acquire);
            free(self.consumed)
        })?;
        if skipped != 0 {
            self.seal(WRAP);
            self.publish();
            self.ring.wrap();
        }
        Some(free)
    }

    /// Of the `length` bytes that `fill` gets, which may be up to four more, `stored` are kept.
    #[inline(always)]
    fn push(&mut self, kind: u64, (stored, length): (usize, usize), fill: impl FnOnce(&mut [u8])) {
        let end = self.ring.at + record_len(stored);
        assert!(end < self.ring.memory.len());
        // SAFETY: the range ends in the line after the record, which is inside the mapping, and the reader has released
        // it. `fill` only stores, so even a peer that scribbles there changes nothing but the packet that it will get.
        fill(unsafe {
            std::slice::from_raw_parts_mut(self.ring.memory.as_mut_ptr().add(end - stored), length)
        });
        self.seal(stored as u64 | kind);
        self.ring.at = end;
        if self.withheld.is_some_and(|first| end - first.get() >= PUBLISH_BYTES) {
            self.publish();
        }
    }

    #[inline(always)]
    fn seal(&mut self, description: u64) {
        let [stamp, word] = self.ring.header(self.ring.at);
        word.store(description, Relaxed);
        match self.withheld {
            None => self.withheld = NonZeroUsize::new(self.ring.at),
            Some(_) => stamp.store(self.ring.position(), Release),
        }
    }

    /// Lets the reader see every record.
    #[inline]
    pub fn publish(&mut self) {
        if let Some(at) = self.withheld.take().map(NonZeroUsize::get) {
            self.ring.header(at)[0].store(self.ring.lap.wrapping_add(at as u64), Release);
            // The reader is about to wait on the next line, and has no use yet for the one after it.
            self.ring.prefetch(self.ring.at + LINE, true);
        }
    }

    /// Tells the reader how far it should have got, and looks whether that has given up or was scribbled over.
    /// Returns the reader's position, if it has records before it.
    pub fn audit(&mut self) -> Result<Option<u64>, Damaged> {
        self.publish();
        self.ring.word(WRITTEN).store(self.ring.position(), Release);
        let consumed = self.ring.word(CONSUMED).load(Acquire);
        let unread = self.ring.position().wrapping_sub(consumed);
        if unread <= self.ring.memory.len() as u64 {
            Ok((unread > 0).then_some(consumed))
        } else {
            Err(Damaged)
        }
    }

    pub fn announce_closing(&self) {
        self.ring.word(CLOSING).store(1, Release);
    }

    /// Whether the reader has to be woken. A sequentially consistent fence must lie between `publish` and this.
    #[inline]
    pub fn take_sleeper(&self) -> bool {
        let asleep = self.ring.word(ASLEEP);
        asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0
    }
}

pub struct Reader(Ring);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// With this traffic class. Its last four bytes, where an ICRC would be, are arbitrary.
    Packet(u8),
    Frame,
}

/// The ring holds something that no writer of ours would put there. It counts as empty from then on.
pub struct Damaged;

impl Reader {
    pub fn open(file: BorrowedFd<'_>, shape: Shape, populate: bool) -> io::Result<Self> {
        Ring::map(file, shape, populate).map(Self)
    }

    pub fn is_closing(&self) -> bool {
        self.0.word(CLOSING).load(Acquire) != 0
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.header(self.0.at)[0].load(Acquire) != self.0.position()
    }

    /// Like [`Self::is_empty`], for a reader that is waiting. It asks for a record's second line too, so that the
    /// two misses overlap: between distant cores that saves a seventh of a round trip.
    #[inline(always)]
    pub fn is_still_empty(&self) -> bool {
        self.0.prefetch(self.0.at + LINE, false);
        self.is_empty()
    }

    /// Passes about `budget` bytes of records to `deliver`.
    #[inline(always)]
    pub fn drain(&mut self, budget: u64, mut deliver: impl FnMut(Kind, Span<'_>)) -> Result<(), Damaged> {
        let first = self.0.position();
        while self.0.position().wrapping_sub(first) < budget && !self.is_empty() {
            let ring = &mut self.0;
            let description = ring.header(ring.at)[1].load(Relaxed);
            if description == WRAP {
                ring.wrap();
                continue;
            }
            let stored = description as u32 as usize;
            let record = record_len(stored);
            if record >= ring.left() {
                return Err(self.give_up());
            }
            // SAFETY: the record ends at least a line before the mapping does.
            let packet =
                unsafe { Span::new(ring.memory.as_ptr().add(ring.at + record - stored), stored + ICRC_LEN) };
            // The misses for the rest of this record and for the next stamp overlap with the work on this one.
            ring.prefetch(ring.at + LINE, false);
            ring.prefetch(ring.at + record, false);
            match description & FRAME {
                0 => deliver(Kind::Packet((description >> 32) as u8), packet),
                _ => deliver(Kind::Frame, packet.part(0, stored)),
            }
            ring.at += record;
        }
        self.0.word(CONSUMED).store(self.0.position(), Release);
        Ok(())
    }

    /// Looks whether a record has been scribbled over, which would otherwise seem never to come.
    pub fn audit(&mut self) -> Result<(), Damaged> {
        let written = self.0.word(WRITTEN).load(Acquire);
        let is_behind = written != 0 && self.0.position().wrapping_sub(written) >> 48 != 0;
        if is_behind && self.is_empty() { Err(self.give_up()) } else { Ok(()) }
    }

    /// Moves to where no record is, which the writer's next audit sees too.
    #[cold]
    fn give_up(&mut self) -> Damaged {
        self.0.lap = crate::random::u64();
        self.0.word(CONSUMED).store(self.0.position(), Release);
        Damaged
    }

    /// Asks the writer to ring the doorbell. Returns false if a record is waiting.
    pub fn prepare_to_sleep(&self) -> bool {
        self.0.word(ASLEEP).store(1, Relaxed);
        std::sync::atomic::fence(SeqCst);
        self.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Writer, Reader) {
        let (writer, file, shape) = Writer::create(8192, u64::MAX - 20_000, false).unwrap();
        (writer, Reader::open(file.as_fd(), shape, false).unwrap())
    }

    #[test]
    fn packets_of_every_length_survive_many_laps_of_a_full_ring() {
        let (mut writer, mut reader) = pair();
        let (mut written, mut read) = (0, 0);
        let length = |count: usize| 16 + count * 4 % 3000;
        while read < 20_000 {
            while writer.push_packet(written as u8, length(written), |packet| {
                packet[..length(written) - 4].fill(written as u8)
            }) {
                written += 1;
            }
            writer.publish();
            let drained = reader.drain(5000, |class, packet| {
                let mut bytes = vec![0; packet.len() - 4];
                packet.copy_to(&mut bytes);
                assert_eq!((class, bytes), (Kind::Packet(read as u8), vec![read as u8; length(read) - 4]));
                read += 1;
            });
            assert!(drained.is_ok());
        }
    }

    #[test]
    fn frames_stay_within_their_span_and_a_full_ring_still_takes_an_ack() {
        let (mut writer, file, shape) = Writer::create(1 << 20, 7, false).unwrap();
        let (mut reader, mut written, mut read) = (Reader::open(file.as_fd(), shape, false).unwrap(), 0, 0);
        while read < 5000 {
            while writer.push_frame(1000, |_| 1 << 16, |frame| frame.fill(1)) {
                written += 1;
            }
            assert!(writer.push_frame(16, |_| 1 << 16, |frame| frame.fill(1)));
            writer.publish();
            assert!(reader.drain(20_000, |_, frame| read += frame.len() / 1000).is_ok());
        }
        assert!(written > read && fs::fstat(&file).unwrap().st_blocks * 512 <= 1 << 16);
    }

    #[test]
    fn no_length_leads_the_reader_outside_the_ring() {
        for description in [u32::MAX.into(), 1 << 31, 4 << 20] {
            let (mut writer, mut reader) = pair();
            writer.seal(description);
            writer.publish();
            assert!(reader.drain(1000, |_, _| panic!("delivered")).is_err());
        }
    }

    #[test]
    fn a_file_that_can_shrink_is_refused() {
        let file = fs::memfd_create("unsealed", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, 8192).unwrap();
        assert!(Reader::open(file.as_fd(), Shape { size: 8192, origin: 1 }, false).is_err());
    }
}
