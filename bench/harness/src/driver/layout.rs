//! Where everything lies in a side's one region. Both sides work out the same layout from the plan.

use anyhow::{Result, ensure};

use super::plan::{MAX_DEPTH, Operation, Plan, Test, Transport};

/// The most memory that one side registers.
const MAX_BYTES: usize = 4 << 30;
const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;
/// The network header that comes before a UD message.
const GRH: usize = 40;
/// With `--verify`, message *n* is a window onto a tape of random bytes that starts at *n* modulo this prime.
/// No ring of buffers is as long, so a buffer's stale contents never pass for the next message.
const TAPE_PERIOD: usize = 2 * MAX_DEPTH as usize + 1;

/// Offsets into the region. A *lane* is a queue pair's index, and a *sequence* counts a lane's messages.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    verify: bool,
    /// Bytes between the start of a receive buffer and the message.
    pub header: usize,
    stride: usize,
    /// Buffers that messages take in turn: for each lane with `--verify`, and otherwise for all.
    slots: usize,
    pub source: usize,
    /// Where a WRITE ping-pong builds its message.
    pub draft: usize,
    sink: usize,
    pub total: usize,
}

impl Layout {
    pub fn new(plan: &Plan) -> Result<Self> {
        let (size, lanes) = (plan.size as usize, plan.qps as usize);
        let header = if plan.transport == Transport::Ud { GRH } else { 0 };
        let stride = (header + size).max(1).next_multiple_of(CACHE_LINE);
        let slots = match (plan.test, plan.op) {
            // A late datagram must not land on one that is being checked.
            (Test::Latency, Operation::Send) if plan.verify && !plan.is_reliable() => {
                plan.rx_depth() as usize
            }
            (Test::Latency, _) => 1,
            // As in perftest, small messages walk over one page, and the rest share a buffer that stays in cache.
            _ if !plan.verify => (PAGE / stride).max(1),
            (_, Operation::Send) => plan.rx_depth() as usize,
            // A WRITE is posted only after the one this far back has been checked, and its receive posted again.
            (_, Operation::Write) => (plan.tx_depth() + plan.rx_depth()) as usize,
            _ => plan.tx_depth() as usize,
        };
        let source = (lanes * CACHE_LINE).next_multiple_of(PAGE);
        let source_end = source + if plan.verify { size + TAPE_PERIOD } else { slots * stride };
        let draft = if plan.verify && plan.spins_on_memory() { source_end } else { source };
        let sink = source_end.max(draft + size).next_multiple_of(PAGE);
        let total = sink + slots * stride * if plan.verify { lanes } else { 1 };
        ensure!(
            total <= MAX_BYTES,
            "the buffers would take {total} bytes, and the limit is {MAX_BYTES}; lower -s, -q, -t or -r"
        );
        Ok(Self { verify: plan.verify, header, stride, slots, source, draft, sink, total })
    }

    /// The word that the peer's atomics work on.
    pub fn counter(lane: usize) -> usize {
        lane * CACHE_LINE
    }

    /// The word in which the peer says how many receives it has posted.
    pub fn credit_in(lane: usize) -> usize {
        Self::counter(lane) + 8
    }

    /// The word that is written to the peer's [`Self::credit_in`].
    pub fn credit_out(lane: usize) -> usize {
        Self::counter(lane) + 16
    }

    /// The bytes that start out random.
    pub fn source_length(&self) -> usize {
        self.sink - self.source
    }

    /// Where a message comes from. Only a sequence's low 32 bits count, since UC and UD carry no more.
    pub fn source_of(&self, lane: usize, sequence: u64) -> usize {
        match self.verify {
            true => self.source + (sequence as u32 as usize + 251 * lane) % TAPE_PERIOD,
            false => self.source + sequence as usize % self.slots * self.stride,
        }
    }

    /// Where a message goes.
    pub fn sink_of(&self, lane: usize, sequence: u64) -> usize {
        let first = if self.verify { lane * self.slots } else { 0 };
        self.sink + (first + sequence as usize % self.slots) * self.stride
    }
}
