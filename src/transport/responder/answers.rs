//! The answers that a responder still has to send to READs and atomics, and the results that it may need again.

use alloc::collections::VecDeque;

use crate::time::Instant;
use crate::transport::common::Common;
use crate::transport::host::{Outbound, Source, Unsent};
use crate::transport::{Blocked, MAX_READ_DEPTH, Parameters};
use crate::types::QpType;
use crate::wire::{Headers, Opcode, Position, Psn, Reth};

const DEPTH: usize = MAX_READ_DEPTH as usize;
/// A NIC asks for a whole READ at once, so a turn ends after this many packets.
const TURN: u32 = 256;
const NO_PSN: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub enum Content {
    /// What remains to be read.
    Read(Reth),
    /// What the word held.
    Atomic(u64),
}

/// A [`Content`] and its progress, packed because every RC queue pair has room for sixteen.
#[derive(Clone, Copy, Debug)]
struct Answer {
    /// For an atomic, only its address, which holds the result.
    rest: Reth,
    is_atomic: bool,
    /// Nothing of it has been sent yet.
    starts: bool,
    /// Of its next packet.
    psn: Psn,
    repeated: bool,
}

#[derive(Debug)]
pub struct Answers {
    /// In PSN order. It never grows past its first capacity.
    queue: VecDeque<Answer>,
    /// The latest atomics, so that a repeated one is answered and not executed again.
    result_psns: [u32; DEPTH],
    results: [u64; DEPTH],
    next_result: usize,
}

impl Answers {
    pub fn new(parameters: &Parameters) -> Self {
        let queue = VecDeque::with_capacity(if parameters.qp_type == QpType::Rc { DEPTH } else { 0 });
        Self { queue, result_psns: [NO_PSN; DEPTH], results: [0; DEPTH], next_result: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn clear(&mut self) {
        self.queue.clear();
    }

    /// Whether the requester stays within the agreed depth by asking for one more.
    pub fn has_room(&self, parameters: &Parameters) -> bool {
        let depth = usize::from(parameters.responder_depth).min(DEPTH);
        // The requester may have had the first copy of a repeated answer after all.
        self.queue.len() < depth || self.queue.iter().filter(|answer| !answer.repeated).count() < depth
    }

    /// Queues the answer to a new request.
    pub fn push(&mut self, psn: Psn, content: Content) {
        if let Content::Atomic(result) = content {
            (self.result_psns[self.next_result], self.results[self.next_result]) = (psn.get(), result);
            self.next_result = (self.next_result + 1) % DEPTH;
        }
        self.enqueue(psn, content, false);
    }

    /// Queues the answer to a repeated request. The requester has gone back, and will ask for the later ones again.
    pub fn repeat(&mut self, parameters: &Parameters, psn: Psn, content: Content) {
        self.queue.retain(|answer| !psn.is_before(answer.psn + parameters.packets_in(answer.rest.length)));
        self.enqueue(psn, content, true);
    }

    fn enqueue(&mut self, psn: Psn, content: Content, repeated: bool) {
        if self.queue.len() == DEPTH {
            self.queue.pop_front();
        }
        let (rest, is_atomic) = match content {
            Content::Read(range) => (range, false),
            Content::Atomic(result) => (Reth { address: result, ..Reth::default() }, true),
        };
        self.queue.push_back(Answer { rest, is_atomic, starts: true, psn, repeated });
    }

    /// What the atomic with this PSN returned. The newest counts, since PSNs come round again.
    pub fn result_of(&self, psn: Psn) -> Option<u64> {
        let mut newest_first = (1..=DEPTH).map(|age| (self.next_result + DEPTH - age) % DEPTH);
        newest_first.find(|&slot| self.result_psns[slot] == psn.get()).map(|slot| self.results[slot])
    }

    /// Sends what it can. If a region has gone since its READ was accepted, it gives up and returns the PSN.
    pub fn send(
        &mut self,
        common: &mut Common,
        host: &mut impl Outbound,
        msn: u32,
        now: Instant,
    ) -> Result<Blocked, Psn> {
        for _ in 0..TURN {
            let Some(answer) = self.queue.front_mut().filter(|_| common.pacer.ready_at() <= now) else {
                return Ok(Blocked::Idle);
            };
            let mut headers =
                Headers::new(Opcode::ATOMIC_ACKNOWLEDGE, common.parameters.remote_qpn, answer.psn);
            headers.aeth.msn = msn;
            let (rest, mut source) = (answer.rest, Source::Nothing);
            let length = rest.length.min(host.payload_limit(common.parameters.mtu));
            if answer.is_atomic {
                headers.atomic = rest.address;
            } else {
                headers.bth.opcode =
                    Opcode::read_response(Position::new(answer.starts, length == rest.length));
                source = Source::Region(Reth { length, ..rest });
            }
            match common.send(host, &headers, source, now) {
                Ok(()) if length < rest.length => {
                    answer.rest = Reth {
                        address: rest.address.wrapping_add(length.into()),
                        length: rest.length - length,
                        ..rest
                    };
                    (answer.starts, answer.psn) = (false, answer.psn + common.parameters.packets_in(length));
                }
                Ok(()) => drop(self.queue.pop_front()),
                Err(Unsent::Busy) => return Ok(Blocked::Link),
                // The request may be a stray copy of one that completed, after which the region was free to go.
                Err(Unsent::Denied) if answer.repeated => drop(self.queue.pop_front()),
                Err(Unsent::Denied) => {
                    self.queue.clear();
                    return Err(headers.bth.psn);
                }
            }
        }
        Ok(Blocked::Turn)
    }
}
