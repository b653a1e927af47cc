//! The answers that a responder still has to send to READs and atomics, and the results that it may need again.

use alloc::collections::VecDeque;

use crate::time::Instant;
use crate::transport::common::Common;
use crate::transport::host::{Outbound, Source, Unsent};
use crate::transport::{Blocked, MAX_READ_DEPTH, Parameters};
use crate::types::QpType;
use crate::wire::{Aeth, Headers, Nak, Opcode, Position, Psn, Reth, Syndrome};

const DEPTH: usize = MAX_READ_DEPTH as usize;
/// A NIC asks for a whole READ at once, so a turn ends after this many packets.
const TURN: u32 = 256;
static_assertions::const_assert!(DEPTH <= u16::BITS as usize);
const NO_PSN: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub enum Content {
    /// What to read.
    Read(Reth),
    /// What the word held.
    Atomic(u64),
}

/// A request that was accepted, packed because every queue pair has room for sixteen.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed(4))]
struct Accepted {
    /// For an atomic, only its address, which holds the result.
    range: Reth,
    /// Its first, or `NO_PSN`.
    psn: u32,
}

/// What remains to be sent for the accepted request in `slot`.
#[derive(Clone, Copy, Debug)]
struct Answer {
    slot: u8,
    /// Of its next packet.
    psn: Psn,
    length: u32,
    /// Nothing of it has been sent yet.
    starts: bool,
    repeated: bool,
}

#[derive(Debug)]
pub struct Answers {
    /// In PSN order. It never grows past its first capacity.
    queue: VecDeque<Answer>,
    /// The latest requests. Only these are answered again, and an atomic without being executed again.
    accepted: [Accepted; DEPTH],
    /// A bit for each slot that holds an atomic.
    atomics: u16,
    next_slot: u8,
}

impl Answers {
    pub fn new(parameters: &Parameters) -> Self {
        let queue = VecDeque::with_capacity(if parameters.qp_type == QpType::Rc { DEPTH } else { 0 });
        let unused = Accepted { range: Reth::default(), psn: NO_PSN };
        Self { queue, accepted: [unused; DEPTH], atomics: 0, next_slot: 0 }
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
        // NICs round the depth that they were given up to a power of two.
        let depth = match parameters.responder_depth {
            0 => 0,
            agreed => usize::from(agreed).next_power_of_two().min(DEPTH),
        };
        // The requester may have had the first copy of a repeated answer after all.
        self.queue.len() < depth || self.queue.iter().filter(|answer| !answer.repeated).count() < depth
    }

    /// Queues the answer to a new request.
    pub fn push(&mut self, psn: Psn, content: Content) {
        let (range, is_atomic) = match content {
            Content::Read(range) => (range, false),
            Content::Atomic(result) => (Reth { address: result, ..Reth::default() }, true),
        };
        let slot = usize::from(self.next_slot);
        while self.queue.front().is_some_and(|oldest| usize::from(oldest.slot) == slot) {
            self.queue.pop_front();
        }
        (self.accepted[slot], self.next_slot) =
            (Accepted { range, psn: psn.get() }, ((slot + 1) % DEPTH) as u8);
        self.atomics = self.atomics & !(1 << slot) | u16::from(is_atomic) << slot;
        self.enqueue(Answer { slot: slot as u8, psn, length: range.length, starts: true, repeated: false });
    }

    /// Queues the answer again, if `psn` and `read` repeat some of an accepted READ, or without `read` an atomic.
    ///
    /// A wrong repeat does not end the connection, so serving any other would let the peer try key after key.
    pub fn repeat(&mut self, parameters: &Parameters, psn: Psn, read: Option<Reth>) -> bool {
        let is_repeated = |&slot: &usize| {
            let (Accepted { range: whole, psn: first }, is_atomic) =
                (self.accepted[slot], self.atomics >> slot & 1 == 1);
            let Some(part) = read else { return is_atomic && first == psn.get() };
            let packets = psn.since(Psn::new(first));
            let skipped = u64::from(packets) * u64::from(parameters.mtu);
            (first != NO_PSN && !is_atomic && packets < parameters.packets_in(whole.length))
                && (part.rkey, part.address) == (whole.rkey, whole.address.wrapping_add(skipped))
                && skipped + u64::from(part.length) <= u64::from(whole.length)
        };
        // The newest counts, since PSNs come round again.
        let Some(slot) =
            (1..=DEPTH).map(|age| (usize::from(self.next_slot) + DEPTH - age) % DEPTH).find(is_repeated)
        else {
            return false;
        };
        // The requester has gone back, and will ask for the later ones again.
        self.queue.retain(|answer| !psn.is_before(answer.psn + parameters.packets_in(answer.length)));
        let length = read.map_or(0, |part| part.length);
        self.enqueue(Answer { slot: slot as u8, psn, length, starts: true, repeated: true });
        true
    }

    fn enqueue(&mut self, answer: Answer) {
        if self.queue.len() == DEPTH {
            self.queue.pop_front();
        }
        self.queue.push_back(answer);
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
            let (Accepted { range, psn: first }, mut source) =
                (self.accepted[usize::from(answer.slot)], Source::Nothing);
            let length = answer.length.min(host.payload_limit(common.parameters.mtu));
            if self.atomics >> answer.slot & 1 == 1 {
                headers.atomic = range.address;
            } else {
                headers.bth.opcode =
                    Opcode::read_response(Position::new(answer.starts, length == answer.length));
                let skipped = answer.psn.since(Psn::new(first)) * common.parameters.mtu;
                source = Source::Region(Reth {
                    address: range.address.wrapping_add(skipped.into()),
                    length,
                    ..range
                });
            }
            match common.send(host, &headers, source, now) {
                Ok(()) if length < answer.length => {
                    answer.length -= length;
                    (answer.starts, answer.psn) = (false, answer.psn + common.parameters.packets_in(length));
                }
                Ok(()) => drop(self.queue.pop_front()),
                Err(Unsent::Busy) => return Ok(Blocked::Link),
                // The request may be a stray copy of one that completed, after which the region was free to go.
                Err(Unsent::Denied) if answer.repeated => {
                    let mut nak = Headers::new(Opcode::ACKNOWLEDGE, headers.bth.dest_qp, headers.bth.psn);
                    nak.aeth = Aeth { syndrome: Syndrome::Nak(Nak::RemoteAccess), msn };
                    // If it is still awaited, a requester in a channel has no timer that would end its wait.
                    if common.framed && common.send(host, &nak, Source::Nothing, now).is_err() {
                        return Ok(Blocked::Link);
                    }
                    self.queue.pop_front();
                }
                Err(Unsent::Denied) => {
                    self.queue.clear();
                    return Err(headers.bth.psn);
                }
            }
        }
        Ok(Blocked::Turn)
    }
}
