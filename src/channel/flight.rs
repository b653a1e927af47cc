//! The datagrams that are on their way, and which of them are lost: RACK and its probes (RFC 8985).

use super::congestion::Congestion;
use super::pages::{PagedRing, Pool};
use super::rtt::Rtt;
use crate::time::{Instant, Interval};
use crate::wire::channel::{Ack, NUMBER_MASK, Sack};

const RECORD_LEN: u64 = 16;
/// A receiver's kernel spends at least this much of its buffer on a datagram, so none counts as less.
const LEAST_CHARGE: u16 = 512;
/// A peer that is computing answers only when its progress thread takes over, which takes about this long.
const PATIENT_PROBE: Interval = Interval::millis(2);
/// Once the path has lost datagrams, silence more likely means loss. Twice the receiver's ACK delay.
const EAGER_PROBE: Interval = Interval::micros(200);
const LOSSY_TIME: Interval = Interval::millis(1000);
/// Linux sends one ICMP error a second to a host, so probes at this pace learn of a dead peer within two.
const LONGEST_PROBE_WAIT: Interval = Interval::millis(400);
/// Rounds with losses and no needless retransmission after which the reordering window narrows (RFC 8985, 6.2).
const REORDERING_MEMORY: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    InFlight,
    Lost,
    /// Delivered, or sent again.
    Settled,
}

#[derive(Clone, Copy, Debug)]
struct Record {
    /// The low bits of its stream offset.
    offset: u32,
    length: u16,
    fate: Fate,
    sent_at: Instant,
}

impl Record {
    #[inline(always)]
    fn charge(&self) -> u32 {
        self.length.max(LEAST_CHARGE).into()
    }

    #[inline(always)]
    fn ends_by(&self, offset: u64) -> bool {
        (offset as u32).wrapping_sub(self.offset).wrapping_sub(self.length.into()) as i32 >= 0
    }
}

/// Bytes of the stream that a lost datagram had.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gap {
    pub number: u64,
    pub offset: u64,
    pub length: usize,
}

pub struct Flight {
    pub rtt: Rtt,
    pub congestion: Congestion,
    /// By datagram number, from `oldest` up to `next`.
    records: PagedRing<16>,
    oldest: u64,
    next: u64,
    /// Every byte of the stream before this has arrived.
    acked: u64,
    /// The highest number that has arrived, and the time that it and its ACK took.
    highest: (u64, Interval),
    /// No record before this is in flight.
    unjudged: u64,
    /// No record outside these is lost.
    first_lost: u64,
    last_lost: u64,
    lost: u32,
    bytes: u32,
    /// When a datagram that was overtaken will count as lost.
    loss_at: Instant,
    /// The last send, or news of an arrival.
    active_at: Instant,
    backoff: u8,
    /// The latest probe, until it is answered.
    probe: Option<u64>,
    lossy_until: Instant,
    reordering: Reordering,
    marks: u8,
}

/// How long an overtaken datagram is waited for.
#[derive(Default)]
struct Reordering {
    doublings: u8,
    needless: u8,
    quiet_rounds: u8,
    /// The window changes once a round, and next when this number is reached.
    round_end: u64,
}

impl Flight {
    pub fn new(datagram: u32, rtt: Rtt) -> Self {
        Self {
            rtt,
            congestion: Congestion::new(datagram),
            records: PagedRing::default(),
            oldest: 1,
            next: 1,
            acked: 0,
            highest: (0, Interval::ZERO),
            unjudged: 1,
            first_lost: 1,
            last_lost: 0,
            lost: 0,
            bytes: 0,
            loss_at: Instant::NEVER,
            active_at: Instant::ZERO,
            backoff: 0,
            probe: None,
            lossy_until: Instant::ZERO,
            reordering: Reordering::default(),
            marks: 0,
        }
    }

    pub fn clear(&mut self, pool: &mut Pool) {
        self.records.clear(pool);
    }

    #[inline]
    pub fn next_number(&self) -> u64 {
        self.next
    }

    #[inline]
    pub fn acked(&self) -> u64 {
        self.acked
    }

    #[inline]
    pub fn bytes(&self) -> u32 {
        self.bytes
    }

    #[inline]
    pub fn has_gaps(&self) -> bool {
        self.lost > 0
    }

    /// How many more datagrams it can keep track of.
    #[inline]
    pub fn room(&self) -> u64 {
        PagedRing::<16>::SPAN / RECORD_LEN - (self.next - self.oldest)
    }

    #[inline(always)]
    fn get(&self, pool: &Pool, number: u64) -> Record {
        let bytes =
            self.records.read(pool, number * RECORD_LEN).first_chunk().expect("pages hold whole records");
        let bits = u128::from_ne_bytes(*bytes);
        let fate = match (bits >> 48) as u8 {
            0 => Fate::InFlight,
            1 => Fate::Lost,
            _ => Fate::Settled,
        };
        let sent_at = Instant::from_nanos((bits >> 64) as u64);
        Record { offset: bits as u32, length: (bits >> 32) as u16, fate, sent_at }
    }

    #[inline(always)]
    fn set(&mut self, pool: &mut Pool, number: u64, record: Record) -> Option<()> {
        let low = u64::from(record.offset) | u64::from(record.length) << 32 | (record.fate as u64) << 48;
        *self.records.place(pool, number * RECORD_LEN)?.first_chunk_mut()? =
            (u128::from(low) | u128::from(record.sent_at.as_nanos()) << 64).to_ne_bytes();
        Some(())
    }

    /// Books the datagram with the next number. `None` if the pool is empty.
    #[inline(always)]
    pub fn on_sent(&mut self, pool: &mut Pool, offset: u64, length: usize, now: Instant) -> Option<()> {
        let record =
            Record { offset: offset as u32, length: length as u16, fate: Fate::InFlight, sent_at: now };
        self.set(pool, self.next, record)?;
        (self.next, self.bytes, self.active_at) = (self.next + 1, self.bytes + record.charge(), now);
        Some(())
    }

    /// Takes a record off the books. Returns what it had in flight.
    #[inline(always)]
    fn forget(&mut self, record: &Record) -> u32 {
        let charge = if record.fate == Fate::InFlight { record.charge() } else { 0 };
        self.bytes -= charge;
        self.lost -= u32::from(record.fate == Fate::Lost);
        charge
    }

    fn change(&mut self, pool: &mut Pool, number: u64, record: Record, fate: Fate) -> u32 {
        self.set(pool, number, Record { fate, ..record });
        if fate == Fate::Lost {
            (self.lost, self.first_lost) = (self.lost + 1, self.first_lost.min(number));
            self.last_lost = self.last_lost.max(number);
        }
        self.forget(&record)
    }

    /// Takes an acknowledgement that says `acked`, extended and checked.
    #[inline]
    pub fn on_ack(&mut self, pool: &mut Pool, acked: u64, ack: &Ack, sack: Option<&Sack>, now: Instant) {
        let behind = (self.next as u32).wrapping_sub(1).wrapping_sub(ack.number) & NUMBER_MASK;
        let number = (self.next - 1).saturating_sub(behind.into()) * u64::from(ack.number != 0);
        if number > self.highest.0 {
            self.on_newest(pool, number, ack, now);
        }
        let (mut datagrams, mut bytes) = (0, 0);
        if let Some(sack) = sack {
            let bits = 8 * size_of::<Sack>() as u64;
            for listed in self.unjudged.max((number + 1).saturating_sub(bits))..=number {
                let (age, record) = ((number - listed) as usize, self.get(pool, listed));
                if record.fate == Fate::InFlight && sack[age / 64] >> (age % 64) & 1 == 1 {
                    (datagrams, bytes) =
                        (datagrams + 1, bytes + self.change(pool, listed, record, Fate::Settled));
                }
            }
        }
        self.acked = self.acked.max(acked);
        let from = self.oldest;
        while self.oldest < self.next {
            let record = self.get(pool, self.oldest);
            if record.fate != Fate::Settled && !record.ends_by(self.acked) {
                break;
            }
            let charge = self.forget(&record);
            (datagrams, bytes, self.oldest) =
                (datagrams + u32::from(charge != 0), bytes + charge, self.oldest + 1);
        }
        self.records.release(pool, from * RECORD_LEN, self.oldest * RECORD_LEN, self.oldest == self.next);
        self.unjudged = self.unjudged.max(self.oldest);
        self.congestion.on_delivered(datagrams, bytes);
        self.find_losses(pool, now);
    }

    #[inline]
    fn on_newest(&mut self, pool: &Pool, number: u64, ack: &Ack, now: Instant) {
        (self.highest.0, self.backoff, self.active_at) = (number, 0, now);
        if number >= self.oldest {
            self.highest.1 = now - self.get(pool, number).sent_at;
            let sample = self.rtt.update(self.highest.1, Interval::micros(ack.delay.into()));
            self.congestion.on_round_trip(number, sample, self.rtt.least, self.next);
        }
        if core::mem::replace(&mut self.marks, ack.marks) != ack.marks {
            self.congestion.on_marked(number, self.next);
        }
        let was_needless = core::mem::replace(&mut self.reordering.needless, ack.needless) != ack.needless;
        if self.probe.take_if(|probe| *probe <= number).is_some() {
            if !was_needless {
                self.lossy_until = now + LOSSY_TIME;
            }
        } else if was_needless && number >= self.reordering.round_end {
            let doublings =
                self.reordering.doublings + u8::from(self.reordering_window() < self.rtt.smoothed * 2);
            self.reordering =
                Reordering { doublings, quiet_rounds: 0, round_end: self.next, ..self.reordering };
        }
    }

    fn reordering_window(&self) -> Interval {
        (self.rtt.least / 4 + Interval::micros(1)) << self.reordering.doublings
    }

    #[inline]
    fn find_losses(&mut self, pool: &mut Pool, now: Instant) {
        self.loss_at = Instant::NEVER;
        while self.unjudged < self.highest.0 {
            let (number, record) = (self.unjudged, self.get(pool, self.unjudged));
            if record.fate == Fate::InFlight && record.ends_by(self.acked) {
                self.change(pool, number, record, Fate::Settled);
            } else if record.fate == Fate::InFlight {
                let due = record.sent_at + self.highest.1 + self.reordering_window();
                if now < due {
                    self.loss_at = due;
                    return;
                }
                self.change(pool, number, record, Fate::Lost);
                self.on_lost(number, now);
            }
            self.unjudged += 1;
        }
    }

    fn on_lost(&mut self, number: u64, now: Instant) {
        self.lossy_until = now + LOSSY_TIME;
        self.congestion.on_lost(number, self.rtt.least, self.next);
        let reordering = &mut self.reordering;
        if reordering.doublings > 0 && number >= reordering.round_end {
            reordering.quiet_rounds = (reordering.quiet_rounds + 1) % REORDERING_MEMORY;
            reordering.doublings -= u8::from(reordering.quiet_rounds == 0);
            reordering.round_end = self.next;
        }
    }

    /// The first gap from the datagram `from` on.
    pub fn gap(&mut self, pool: &mut Pool, from: u64) -> Option<Gap> {
        self.first_lost = self.first_lost.max(self.oldest);
        for number in from.max(self.first_lost)..self.next.min(self.last_lost + 1) {
            let record = self.get(pool, number);
            if record.fate == Fate::Lost && record.ends_by(self.acked) {
                self.change(pool, number, record, Fate::Settled);
            } else if record.fate == Fate::Lost {
                // A smaller copy may have brought its start.
                let ahead = record.offset.wrapping_sub(self.acked as u32) as i32;
                let length = (i32::from(record.length) + ahead.min(0)) as usize;
                return Some(Gap { number, offset: self.acked + ahead.max(0) as u64, length });
            }
            self.first_lost += u64::from(number == self.first_lost);
        }
        None
    }

    /// The datagram `number` need not be sent again up to `end`.
    pub fn on_filled(&mut self, pool: &mut Pool, number: u64, end: u64) {
        let record = self.get(pool, number);
        if record.ends_by(end) {
            self.change(pool, number, record, Fate::Settled);
        } else {
            let length = record.length - (end as u32).wrapping_sub(record.offset) as u16;
            self.set(pool, number, Record { offset: end as u32, length, ..record });
        }
    }

    /// What is in flight was too long for the path, which says nothing of congestion.
    pub fn forgive(&mut self) {
        self.congestion.restart(self.next);
    }

    /// The peer answers hellos, so the next probe need not wait long.
    pub fn on_sign_of_life(&mut self) {
        self.backoff = self.backoff.min(3);
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        if self.bytes == 0 { Instant::NEVER } else { self.loss_at.min(self.probe_at()) }
    }

    #[inline]
    fn probe_at(&self) -> Instant {
        let grace = if self.active_at < self.lossy_until { EAGER_PROBE } else { PATIENT_PROBE };
        let first = self.rtt.upper() + grace;
        self.active_at + (first << self.backoff).min(LONGEST_PROBE_WAIT.max(self.rtt.smoothed * 2))
    }

    /// Acts on the deadline. Returns true after a silence, when the newest datagram has become a gap to probe with.
    pub fn expire(&mut self, pool: &mut Pool, now: Instant) -> bool {
        self.find_losses(pool, now);
        if self.bytes == 0 || now < self.probe_at() {
            return false;
        }
        (self.active_at, self.backoff) = (now, (self.backoff + 1).min(20));
        let mut records = (self.unjudged..self.next).rev().map(|number| (number, self.get(pool, number)));
        if let Some((number, record)) = records.find(|(_, record)| record.fate == Fate::InFlight) {
            self.change(pool, number, record, Fate::Lost);
        }
        self.probe = Some(self.next);
        true
    }
}
