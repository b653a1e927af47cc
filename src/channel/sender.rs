//! The sending half: frames are appended to the stream, and the stream is cut into datagrams.

use super::STREAM_PAGES;
use super::flight::{Flight, Gap};
use super::pages::{PagedRing, Pool};
use super::rtt::Rtt;
use crate::time::{Instant, Interval};
use crate::wire::MAX_HEADERS_LEN;
use crate::wire::channel::{Ack, Check, Flags, Frame, GRANT_UNIT, Header, OVERHEAD, SACK_LEN, Sack, Stamp};

/// With its IP and UDP headers, and any link header, a batch stays below the 64 KiB that a device takes whole.
pub const MAX_BATCH: usize = 65_400;
/// `UDP_MAX_SEGMENTS` before Linux 6.9.
const MAX_SEGMENTS: usize = 64;
/// Gaps that are filled in one batch.
const MAX_GAPS: usize = 16;
/// The receiver keeps an unfinished frame besides, and writing may pass the room by one.
const MAX_UNACKED: u64 = (STREAM_PAGES as u64 - 8) * super::pages::PAGE as u64;
/// Records that new datagrams leave to those that fill gaps.
const SPARE_RECORDS: u64 = 2048;
/// A grant is what the receiver's buffer holds. It empties that at least this often, so a long path holds more.
const DRAIN_TIME: Interval = Interval::micros(250);

/// Where a channel's datagrams go.
pub trait Outlet {
    /// Sends `length` bytes as datagrams of `segment`, of which the last may be shorter. `fill(index, datagram)`
    /// writes each. Returns how many were taken, which is 0 while there is no room.
    fn send(&mut self, segment: usize, length: usize, fill: impl FnMut(usize, &mut [u8])) -> usize;
}

/// Why not all was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    LinkFull,
    PoolEmpty,
}

/// What the window holds back behind the bytes that are being sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    None,
    /// More frames, so an ACK is asked for.
    Follows,
    /// The same, and a last datagram that would be short waits for them. There must be a full one.
    Waits,
}

/// What the next datagrams say besides their bytes.
pub struct Envelope<'a> {
    pub channel: u32,
    pub check: &'a Check,
    pub ack: Ack,
    pub sack: Option<Sack>,
}

impl Envelope<'_> {
    /// Writes a whole datagram, whose part of the stream comes from `fill`.
    #[inline(always)]
    fn write(
        &self,
        flags: Flags,
        number: u64,
        offset: u64,
        datagram: &mut [u8],
        fill: impl FnOnce(&mut [u8]),
    ) {
        let mut ack = self.ack;
        // Without the SACK, the number would say that everything before it but the first gap is lost.
        if self.sack.is_some() && !flags.contains(Flags::SACK) {
            ack.number = 0;
        }
        let (number, length, offset) = (number as u32, datagram.len() as u16, offset as u32);
        let header = Header { channel: self.channel, flags, number, length, offset, ack };
        fill(header.write(self.sack.as_ref().unwrap_or(&[0; _]), datagram));
        self.check.seal(datagram);
    }

    #[inline(always)]
    fn sack_flag_and_len(&self) -> (Flags, usize) {
        if self.sack.is_some() { (Flags::SACK, SACK_LEN) } else { (Flags::empty(), 0) }
    }
}

/// Positions in the stream are in order: acknowledged ≤ `cut` ≤ `written`.
pub struct Sender {
    pub flight: Flight,
    stream: PagedRing<STREAM_PAGES>,
    /// The first byte that has not been in a datagram.
    cut: u64,
    written: u64,
    /// Bytes in a full datagram, and the stream's bytes in a full batch.
    datagram: usize,
    batch: usize,
    grant: u16,
    /// What the grant allows on this path.
    granted: u32,
    /// Bytes sent since an ACK was last asked for.
    unasked: u32,
    /// The next gap is filled whatever the window says.
    probing: bool,
}

impl Sender {
    pub fn new(datagram: u16, grant: u16, rtt: Rtt) -> Self {
        let mut sender = Self {
            flight: Flight::new(datagram.into(), rtt),
            stream: PagedRing::default(),
            cut: 0,
            written: 0,
            datagram: 0,
            batch: 0,
            grant,
            granted: u32::from(grant) * GRANT_UNIT,
            unasked: 0,
            probing: false,
        };
        sender.set_datagram(datagram);
        sender
    }

    pub fn clear(&mut self, pool: &mut Pool) {
        self.stream.clear(pool);
        self.flight.clear(pool);
    }

    pub fn set_datagram(&mut self, datagram: u16) {
        self.datagram = datagram.into();
        self.batch = (MAX_BATCH / self.datagram).clamp(1, MAX_SEGMENTS) * (self.datagram - OVERHEAD);
        self.flight.congestion.set_datagram(datagram.into());
    }

    #[inline]
    pub fn is_drained(&self) -> bool {
        self.flight.acked() == self.written
    }

    #[inline]
    pub fn uncut(&self) -> usize {
        (self.written - self.cut) as usize
    }

    #[inline]
    pub fn has_full_datagram(&self) -> bool {
        self.uncut() >= self.datagram - OVERHEAD
    }

    #[inline]
    pub fn has_full_batch(&self) -> bool {
        self.uncut() >= self.batch
    }

    #[inline]
    fn window(&self) -> u32 {
        self.flight.congestion.window().min(self.granted.max(2 * self.datagram as u32))
    }

    /// Bytes that may be appended now. `urgent` ones may pass the window by a little, so as not to wait for an ACK.
    #[inline]
    pub fn room(&mut self, pool: &Pool, urgent: bool) -> usize {
        let (used, window) = (self.flight.bytes() as usize + self.uncut(), self.window() as usize);
        let is_stuck =
            self.written - self.flight.acked() >= MAX_UNACKED || self.flight.room() < SPARE_RECORDS;
        if is_stuck || !self.stream.may_grow(pool) {
            return 0;
        }
        if used >= self.flight.congestion.window() as usize {
            self.flight.congestion.on_limited();
        }
        let overdraft = if urgent { 4 * self.datagram } else { 0 };
        (window + overdraft).saturating_sub(used).min(self.batch.saturating_sub(self.uncut()))
    }

    /// Appends a frame, whose payload `fill(offset, part)` writes. Returns its length, or `None` without memory.
    #[inline(always)]
    pub fn append(
        &mut self,
        pool: &mut Pool,
        frame: &Frame,
        stamp: Option<Stamp>,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> Option<usize> {
        let payload_len = if let Frame::Packets(_, length) = frame { *length } else { 0 };
        let write_headers = |head: &mut [u8; MAX_HEADERS_LEN]| {
            let length = frame.write(head);
            if let (Frame::Packets(headers, _), Some(stamp)) = (frame, stamp) {
                stamp.write(headers, head);
            }
            length
        };
        if self.written - self.flight.acked() + (MAX_HEADERS_LEN + payload_len) as u64
            > MAX_UNACKED + MAX_BATCH as u64
        {
            return None;
        }
        let place = self.stream.place(pool, self.written)?;
        let headers_len = if place.len() >= MAX_HEADERS_LEN + payload_len {
            let headers_len = write_headers(place.first_chunk_mut()?);
            if payload_len > 0 {
                fill(0, &mut place[headers_len..][..payload_len]);
            }
            headers_len
        } else {
            let mut head = [0; MAX_HEADERS_LEN];
            let headers_len = write_headers(&mut head);
            self.stream.write(pool, self.written, &head[..headers_len])?;
            self.stream.write_with(pool, self.written + headers_len as u64, payload_len, fill)?;
            headers_len
        };
        self.written += (headers_len + payload_len) as u64;
        Some(headers_len + payload_len)
    }

    /// Undoes the [`Self::append`] that has just returned `length`.
    #[cold]
    pub fn take_back(&mut self, length: usize) {
        self.written -= length as u64;
    }

    /// Sends one batch of new bytes, of which there must be some. See [`Rest`] for `rest`.
    #[inline]
    pub fn send_new(
        &mut self,
        pool: &mut Pool,
        outlet: &mut impl Outlet,
        envelope: &Envelope<'_>,
        rest: Rest,
        now: Instant,
    ) -> Result<(), Stop> {
        // The first datagram carries the SACK, and so fewer bytes.
        let ((first_flags, sack_len), body) = (envelope.sack_flag_and_len(), self.datagram - OVERHEAD);
        let mut bytes = self.uncut().min(self.batch - sack_len);
        if rest == Rest::Waits {
            bytes -= (bytes + sack_len) % body;
        }
        let count = if bytes + sack_len <= body { 1 } else { (bytes + sack_len).div_ceil(body) };
        let (cut, number) = (self.cut, self.flight.next_number());
        let start_of = |index: usize| cut + (index * body).saturating_sub(sack_len).min(bytes) as u64;

        // Four ACKs a window, so that losing one stalls nothing. A reply brings one sooner.
        let unasked = self.unasked.min(self.flight.bytes()) + bytes as u32;
        let asks = rest != Rest::None || unasked >= self.window() / 4;
        let taken = outlet.send(self.datagram, bytes + sack_len + count * OVERHEAD, |index, datagram| {
            let mut flags = if index == 0 { first_flags } else { Flags::empty() };
            flags.set(Flags::ACK_REQUEST, asks && index + 1 == count);
            let offset = start_of(index);
            envelope.write(flags, number + index as u64, offset, datagram, |to| {
                self.stream.copy_out(pool, offset, to)
            });
        });
        if taken == 0 {
            return Err(Stop::LinkFull);
        }
        for index in 0..taken {
            let end = start_of(index + 1);
            self.flight.on_sent(pool, self.cut, (end - self.cut) as usize, now).ok_or(Stop::PoolEmpty)?;
            self.cut = end;
        }
        self.unasked = if asks && taken == count { 0 } else { unasked };
        Ok(())
    }

    /// Sends one batch of lost bytes, as far as the window allows, and returns how many datagrams that took.
    #[cold]
    pub fn send_lost(
        &mut self,
        pool: &mut Pool,
        outlet: &mut impl Outlet,
        envelope: &Envelope<'_>,
        now: Instant,
    ) -> Result<usize, Stop> {
        let (body, probing) = (self.datagram - OVERHEAD, self.probing);
        let room = (self.window().saturating_sub(self.flight.bytes()) as usize).div_ceil(body);
        let most = room.max(probing.into()).min(MAX_GAPS).min(self.batch / body);
        if most as u64 > self.flight.room() {
            return Err(Stop::PoolEmpty);
        }
        let (mut gaps, mut count, mut rest) = ([Gap::default(); MAX_GAPS], 0, Gap::default());
        while count < most && (count == 0 || gaps[count - 1].length == body) {
            if rest.length == 0 {
                let Some(gap) = self.flight.gap(pool, rest.number + 1) else { break };
                rest = gap;
            }
            gaps[count] = Gap { length: rest.length.min(body), ..rest };
            (rest.offset, rest.length) =
                (rest.offset + gaps[count].length as u64, rest.length - gaps[count].length);
            count += 1;
        }
        if count == 0 {
            return Ok(0);
        }
        let number = self.flight.next_number();
        let flags = if probing { Flags::ACK_REQUEST | Flags::PROBE } else { Flags::ACK_REQUEST };
        let length = (count - 1) * self.datagram + gaps[count - 1].length + OVERHEAD;
        let taken = outlet.send(self.datagram, length, |index, datagram| {
            let offset = gaps[index].offset;
            envelope.write(flags, number + index as u64, offset, datagram, |to| {
                self.stream.copy_out(pool, offset, to)
            });
        });
        for gap in &gaps[..taken] {
            self.flight.on_filled(pool, gap.number, gap.offset + gap.length as u64);
            self.flight.on_sent(pool, gap.offset, gap.length, now).ok_or(Stop::PoolEmpty)?;
            self.probing = false;
        }
        if taken == 0 { Err(Stop::LinkFull) } else { Ok(taken) }
    }

    pub fn send_bare_ack(&self, outlet: &mut impl Outlet, envelope: &Envelope<'_>) -> Result<(), Stop> {
        let (flags, sack_len) = envelope.sack_flag_and_len();
        let number = self.flight.next_number() - 1;
        let write = |_, datagram: &mut [u8]| envelope.write(flags, number, self.cut, datagram, |_| ());
        if outlet.send(self.datagram, OVERHEAD + sack_len, write) == 0 { Err(Stop::LinkFull) } else { Ok(()) }
    }

    /// Returns whether the stream has advanced.
    #[inline]
    pub fn on_ack(&mut self, pool: &mut Pool, ack: &Ack, sack: Option<&Sack>, now: Instant) -> bool {
        let (before, least) = (self.flight.acked(), self.flight.rtt.least);
        let acked = before + u64::from(ack.offset.wrapping_sub(before as u32));
        // An ACK that was overtaken wraps to far ahead, and tells nothing new.
        if acked > self.cut {
            return false;
        }
        self.flight.on_ack(pool, acked, ack, sack, now);
        self.stream.release(pool, before, acked, acked == self.written);
        if (ack.grant, least) != (self.grant, self.flight.rtt.least) || before == 0 {
            let buffers = 1 + self.flight.rtt.least.as_nanos() / DRAIN_TIME.as_nanos();
            let granted = (u64::from(ack.grant) * u64::from(GRANT_UNIT)).saturating_mul(buffers);
            (self.grant, self.granted) = (ack.grant, granted.min(MAX_UNACKED) as u32);
        }
        acked > before
    }

    /// Returns true if a silence calls for a probe.
    pub fn expire(&mut self, pool: &mut Pool, now: Instant) -> bool {
        let is_silent = self.flight.expire(pool, now);
        self.probing |= is_silent;
        is_silent
    }
}
