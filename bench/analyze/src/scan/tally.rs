//! The statistics that flows of every protocol keep, each in bounded memory.

use std::collections::{BTreeMap, VecDeque};

use super::framing::Carried;
use super::layers::Sighting;
use crate::summary::{Counts, Flow, Spread};

/// Requests per flow whose answer is being timed. Later ones go unsampled until there is room.
const MAX_TIMED: usize = 256;
/// The leading bits that a distribution keeps of each value.
const PRECISION: u32 = 7;

/// What a checksum said.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Right,
    Wrong,
    /// The capture lacks some of the bytes, or there is no checksum.
    NotMade,
}

impl Check {
    pub fn of(is_right: bool) -> Self {
        if is_right { Self::Right } else { Self::Wrong }
    }
}

impl Counts {
    pub(super) fn add_packet(&mut self, check: Check) {
        self.packets += 1;
        *match check {
            Check::Right => &mut self.icrc_ok,
            Check::Wrong => &mut self.icrc_bad,
            Check::NotMade => &mut self.icrc_not_checked,
        } += 1;
    }

    pub(super) fn add_carried(&mut self, carried: &Carried<'_>) {
        self.add_packet(carried.icrc);
        if let Some(traffic_class) = carried.traffic_class {
            self.add_ecn(traffic_class);
        }
    }

    pub(super) fn add_ecn(&mut self, traffic_class: u8) {
        *match traffic_class & adverb::wire::ip::ECN_MASK {
            0 => &mut self.ecn.not_ect,
            1 => &mut self.ecn.ect1,
            2 => &mut self.ecn.ect0,
            _ => &mut self.ecn.ce,
        } += 1;
    }
}

/// A sparse logarithmic histogram. Most flows have a few distinct values, and there may be very many flows.
#[derive(Default)]
pub struct Distribution {
    /// How many values each has, and the first of them, which keeps recurring message sizes exact.
    buckets: BTreeMap<u64, (u64, u64)>,
    range: Option<(u64, u64)>,
    sum: u128,
}

impl Distribution {
    pub fn add(&mut self, value: u64) {
        let dropped = (u64::BITS - value.leading_zeros()).saturating_sub(PRECISION);
        self.buckets.entry(value >> dropped << dropped).or_insert((0, value)).0 += 1;
        let (min, max) = self.range.unwrap_or((value, value));
        self.range = Some((min.min(value), max.max(value)));
        self.sum += u128::from(value);
    }

    fn spread(&self) -> Option<Spread> {
        let (min, max) = self.range?;
        let count: u64 = self.buckets.values().map(|bucket| bucket.0).sum();
        let percentile = |percent: u64| {
            let (rank, mut below) = ((count * percent).div_ceil(100), 0);
            let bucket = self.buckets.values().find(|&&(within, _)| {
                below += within;
                below >= rank
            });
            bucket.map_or(max, |&(_, first)| first)
        };
        let mean = self.sum as f64 / count as f64;
        Some(Spread { count, min, p50: percentile(50), p99: percentile(99), max, mean })
    }
}

#[derive(Default)]
pub struct Tally {
    pub counts: Counts,
    pub payload_bytes: u64,
    pub sizes: Distribution,
    operations: Vec<(&'static str, u64)>,
    sampled: bool,
    span_ns: Option<(u64, u64)>,
    /// Sequence numbers and times.
    awaiting_ack: VecDeque<(i64, u64)>,
    ack_latency: Distribution,
}

impl Tally {
    pub fn seen(&mut self, Sighting { time_ns, sampled, .. }: Sighting) {
        self.sampled |= sampled;
        let (first, last) = self.span_ns.unwrap_or((time_ns, time_ns));
        self.span_ns = Some((first.min(time_ns), last.max(time_ns)));
    }

    pub fn add_operation(&mut self, name: &'static str) {
        match self.operations.iter_mut().find(|(known, _)| *known == name) {
            Some((_, count)) => *count += 1,
            None => self.operations.push((name, 1)),
        }
    }

    pub fn await_ack(&mut self, sequence: i64, time_ns: u64) {
        if self.awaiting_ack.len() < MAX_TIMED {
            self.awaiting_ack.push_back((sequence, time_ns));
        }
    }

    /// After a retransmission nobody can tell which copy an ACK answers (Karn's rule).
    pub fn stop_timing(&mut self) {
        self.awaiting_ack.clear();
    }

    /// Times the request that an ACK names. Those that it only implies did not cause it.
    pub fn acknowledge(&mut self, sequence: i64, time_ns: u64) {
        while let Some(&(awaited, sent_ns)) = self.awaiting_ack.front().filter(|entry| entry.0 <= sequence) {
            self.awaiting_ack.pop_front();
            if awaited == sequence && time_ns >= sent_ns {
                self.ack_latency.add(time_ns - sent_ns);
            }
        }
    }

    /// A flow with all but its names filled in.
    pub fn flow(&self) -> Flow {
        let duration_ns = self.span_ns.map_or(0, |(first, last)| last - first);
        Flow {
            counts: self.counts.clone(),
            operations: self.operations.iter().map(|&(name, count)| (name.into(), count)).collect(),
            message_bytes: self.sizes.spread(),
            payload_bytes: self.payload_bytes,
            duration_ns,
            goodput_gbit_per_s: (!self.sampled && duration_ns > 0 && self.payload_bytes > 0)
                .then(|| self.payload_bytes as f64 * 8.0 / duration_ns as f64),
            ack_latency_ns: self.ack_latency.spread(),
            ..Flow::default()
        }
    }
}
