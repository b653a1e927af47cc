//! The receiving half: datagrams are put in order, and the stream is cut into frames.
//!
//! What arrives in order is read where the link left it. Only an unfinished frame, and what follows a gap, is copied.

use core::ops::Range;

use super::STREAM_PAGES;
use super::pages::{PagedRing, Pool};
use super::pieces::Pieces;
use crate::time::{Instant, Interval};
use crate::wire::channel::{Ack, Frame, NUMBER_MASK, SEND_ONLY, Sack, Stamp};
use crate::wire::{BTH_LEN, MAX_HEADERS_LEN};

/// Datagrams that ask for no ACK get one within this time, unless data carries it sooner.
const ACK_DELAY: Interval = Interval::micros(100);
/// Runs of bytes beyond a gap. A datagram that would begin one more is dropped.
const MAX_ISLANDS: usize = 256;
/// The pages that a frame can touch.
const FRAME_PAGES: usize = 3;
/// Datagrams that are read together: one batch at an MTU of 1500.
const MAX_RUN: usize = 45;

/// The stream cannot go on: it makes no sense, or there is no memory for an unfinished frame.
#[derive(Clone, Copy, Debug)]
pub struct Broken;

/// The bytes of datagrams that have arrived in order and have not been read.
pub struct Run<'a> {
    slices: [&'a [u8]; MAX_RUN],
    count: usize,
}

impl Default for Run<'_> {
    #[inline]
    fn default() -> Self {
        Self { slices: [&[]; _], count: 0 }
    }
}

/// Positions in the stream are in order: `read` ≤ `stored` ≤ `arrived` < the islands.
pub struct Receiver {
    stream: PagedRing<STREAM_PAGES>,
    /// The start of the next frame.
    read: u64,
    /// From here to `arrived`, the bytes are in the [`Run`].
    stored: u64,
    arrived: u64,
    /// In order, apart, and with the low bits of their offsets.
    islands: [(u32, u32); MAX_ISLANDS],
    island_count: usize,
    highest: u32,
    highest_at: Instant,
    seen: Sack,
    marks: u8,
    needless: u8,
    ack_at: Instant,
}

impl Default for Receiver {
    fn default() -> Self {
        Self {
            stream: PagedRing::default(),
            read: 0,
            stored: 0,
            arrived: 0,
            islands: [(0, 0); _],
            island_count: 0,
            highest: 0,
            highest_at: Instant::ZERO,
            seen: Sack::default(),
            marks: 0,
            needless: 0,
            ack_at: Instant::NEVER,
        }
    }
}

/// What became of a datagram's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intake {
    New,
    Duplicate,
    NoRoom,
}

impl Receiver {
    pub fn clear(&mut self, pool: &mut Pool) {
        self.stream.clear(pool);
    }

    /// When an ACK is due.
    #[inline]
    pub fn ack_at(&self) -> Instant {
        self.ack_at
    }

    #[inline]
    pub fn hurry(&mut self) {
        self.ack_at = Instant::ZERO;
    }

    #[inline]
    pub fn on_ack_sent(&mut self) {
        self.ack_at = Instant::NEVER;
    }

    pub fn on_marked(&mut self) {
        self.marks = self.marks.wrapping_add(1);
        self.hurry();
    }

    #[inline]
    pub fn ack(&self, grant: u16, now: Instant) -> (Ack, Option<Sack>) {
        let delay = (now - self.highest_at).as_micros().min(u16::MAX.into()) as u16;
        let Self { highest: number, marks, needless, .. } = *self;
        let ack = Ack { offset: self.arrived as u32, number, delay, grant, marks, needless };
        (ack, (self.island_count > 0).then_some(self.seen))
    }

    /// Takes the bytes of the datagram `number`. [`Self::read`] must follow before `run` goes.
    #[inline(always)]
    pub fn accept<'a>(
        &mut self,
        pool: &mut Pool,
        run: &mut Run<'a>,
        (number, offset, bytes): (u32, u32, &'a [u8]),
        now: Instant,
        deliver: &mut impl FnMut(Frame, Stamp, Pieces<'_>),
    ) -> Result<Intake, Broken> {
        let is_next = offset == self.arrived as u32 && self.island_count == 0;
        if !is_next || run.count == MAX_RUN {
            self.read(pool, run, deliver)?;
        }
        let intake = if is_next {
            run.slices[run.count] = bytes;
            (run.count, self.arrived) = (run.count + 1, self.arrived + bytes.len() as u64);
            self.ack_at = self.ack_at.min(now + ACK_DELAY);
            Intake::New
        } else {
            self.hurry();
            self.store(pool, offset, bytes)
        };
        if intake != Intake::NoRoom && self.note(number, now) && intake == Intake::Duplicate {
            self.needless = self.needless.wrapping_add(1);
        }
        Ok(intake)
    }

    /// Returns false if this number has been seen before, or is too old to tell.
    #[inline(always)]
    fn note(&mut self, number: u32, now: Instant) -> bool {
        let ahead = number.wrapping_sub(self.highest) & NUMBER_MASK;
        if ahead == 0 || ahead > NUMBER_MASK / 2 {
            let age = (self.highest.wrapping_sub(number) & NUMBER_MASK) as usize;
            let Some(word) = self.seen.get_mut(age / 64) else { return false };
            return core::mem::replace(word, *word | 1 << (age % 64)) >> (age % 64) & 1 == 0;
        }
        let mut shift = ahead.min(8 * size_of::<Sack>() as u32);
        while shift > 0 {
            let (step, [a, b, c, d]) = (shift.min(63), self.seen);
            let shifted = |word: u64, below: u64| word << step | below >> (64 - step);
            (self.seen, shift) = ([a << step, shifted(b, a), shifted(c, b), shifted(d, c)], shift - step);
        }
        self.seen[0] |= 1;
        (self.highest, self.highest_at) = (number, now);
        true
    }

    #[cold]
    fn store(&mut self, pool: &mut Pool, offset: u32, bytes: &[u8]) -> Intake {
        // From here on, offsets count from `arrived`.
        let (base, ahead) = (self.arrived as u32, offset.wrapping_sub(self.arrived as u32) as i32);
        let Some(bytes) = bytes.get(ahead.min(0).unsigned_abs() as usize..).filter(|new| !new.is_empty())
        else {
            return Intake::Duplicate;
        };
        let new = ahead.max(0) as u32..ahead.max(0) as u32 + bytes.len() as u32;
        let relative =
            |(start, end): (u32, u32)| -> Range<u32> { start.wrapping_sub(base)..end.wrapping_sub(base) };
        let islands = &self.islands[..self.island_count];
        let first = islands.partition_point(|&island| relative(island).end < new.start);
        let after = islands.partition_point(|&island| relative(island).start <= new.end);
        let mut merged = new.clone();
        for island in islands[first..after].iter().copied().map(relative) {
            if island.start <= new.start && new.end <= island.end {
                return Intake::Duplicate;
            }
            merged = merged.start.min(island.start)..merged.end.max(island.end);
        }

        let is_island = merged.start > 0;
        let count = self.island_count - (after - first) + usize::from(is_island);
        let fits = self.arrived + u64::from(new.end) - self.read <= PagedRing::<STREAM_PAGES>::SPAN;
        if !fits
            || is_island && (count > MAX_ISLANDS || !self.stream.may_grow(pool))
            || self.stream.write(pool, self.arrived + u64::from(new.start), bytes).is_none()
        {
            return Intake::NoRoom;
        }
        self.islands.copy_within(after..self.island_count, first + usize::from(is_island));
        self.island_count = count;
        if is_island {
            self.islands[first] = (base.wrapping_add(merged.start), base.wrapping_add(merged.end));
        } else {
            self.arrived += u64::from(merged.end);
            self.stored = self.arrived;
        }
        Intake::New
    }

    /// Delivers every whole frame, and keeps what remains of `run`.
    #[inline(always)]
    pub fn read(
        &mut self,
        pool: &mut Pool,
        run: &mut Run<'_>,
        deliver: &mut impl FnMut(Frame, Stamp, Pieces<'_>),
    ) -> Result<(), Broken> {
        let (from, fresh) = (self.read, &run.slices[..core::mem::take(&mut run.count)]);
        if self.read == self.stored {
            self.read += read_frames(Pieces::new(fresh), deliver)?;
        } else {
            self.read_stored(pool, fresh, deliver)?;
        }
        let kept_from = self.read.max(self.stored);
        if kept_from < self.arrived {
            let mut kept = Some(());
            let rest = Pieces::new(fresh)
                .part((kept_from - self.stored) as usize, (self.arrived - kept_from) as usize);
            rest.for_each(|at, piece| kept = kept.and(self.stream.write(pool, kept_from + at as u64, piece)));
            kept.ok_or(Broken)?;
        }
        self.stored = self.arrived;
        self.stream.release(pool, from, self.read, self.read == self.arrived && self.island_count == 0);
        Ok(())
    }

    fn read_stored(
        &mut self,
        pool: &Pool,
        fresh: &[&[u8]],
        deliver: &mut impl FnMut(Frame, Stamp, Pieces<'_>),
    ) -> Result<(), Broken> {
        loop {
            let (mut slices, mut count, mut end) = ([&[][..]; FRAME_PAGES + MAX_RUN], 0, self.read);
            while count < FRAME_PAGES && end < self.stored {
                let page = self.stream.read(pool, end);
                slices[count] = &page[..page.len().min((self.stored - end) as usize)];
                (end, count) = (end + slices[count].len() as u64, count + 1);
            }
            let is_all = end == self.stored;
            if is_all {
                slices[count..][..fresh.len()].copy_from_slice(fresh);
                count += fresh.len();
            }
            self.read += read_frames(Pieces::new(&slices[..count]), deliver)?;
            if is_all {
                return Ok(());
            }
        }
    }
}

/// Returns how many bytes were whole frames.
#[inline(never)]
fn read_frames(
    mut rest: Pieces<'_>,
    deliver: &mut impl FnMut(Frame, Stamp, Pieces<'_>),
) -> Result<u64, Broken> {
    let (whole, mut buffer) = (rest.len(), [0; MAX_HEADERS_LEN]);
    while !rest.is_empty() {
        let head = rest.start(&mut buffer);
        let is_whole = match head.first_chunk::<BTH_LEN>() {
            // This arm is the next with what it knows folded in.
            Some(&(mut bth @ [SEND_ONLY, ..])) => {
                bth[0] = SEND_ONLY;
                read_frame(&bth, &mut rest, deliver)?
            }
            _ => read_frame(head, &mut rest, deliver)?,
        };
        if !is_whole {
            break;
        }
    }
    Ok((whole - rest.len()) as u64)
}

/// Takes the frame that starts with `head` from `rest`, if all of it is there.
#[inline(always)]
fn read_frame(
    head: &[u8],
    rest: &mut Pieces<'_>,
    deliver: &mut impl FnMut(Frame, Stamp, Pieces<'_>),
) -> Result<bool, Broken> {
    let headers_len = Frame::headers_len(head[0]).ok_or(Broken)?;
    if head.len() < headers_len {
        return Ok(false);
    }
    let frame = Frame::parse(head).ok_or(Broken)?;
    let payload_len = if let Frame::Packets(_, length) = frame { length } else { 0 };
    let Some(left) = rest.len().checked_sub(headers_len + payload_len) else { return Ok(false) };
    let payload = rest.part(headers_len, payload_len);
    *rest = rest.part(headers_len + payload_len, left);
    deliver(frame, Stamp::read(head), payload);
    Ok(true)
}
