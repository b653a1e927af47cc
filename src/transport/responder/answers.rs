//! The answers that a responder still has to send to READs and atomics, and the results that it may need again.

use alloc::collections::VecDeque;

use crate::transport::host::{Outbound, Source, Unsent};
use crate::transport::queue_pair::Common;
use crate::transport::{Blocked, MAX_READ_DEPTH, Parameters};
use crate::types::QpType;
use crate::wire::{Headers, Opcode, Position, Psn, Reth};

const DEPTH: usize = MAX_READ_DEPTH as usize;
/// A NIC asks for a whole READ at once, so a turn ends after this many packets.
const TURN: u32 = 256;

#[derive(Clone, Copy, Debug)]
pub enum Content {
    /// What remains to be read, and whether nothing has been sent yet.
    Read { rest: Reth, starts: bool },
    /// What the word held.
    Atomic(u64),
}

#[derive(Clone, Copy, Debug)]
struct Answer {
    content: Content,
    /// Of its next packet.
    psn: Psn,
    repeated: bool,
}

#[derive(Debug)]
pub struct Answers {
    /// In PSN order. It never grows past its first capacity.
    queue: VecDeque<Answer>,
    /// The latest atomics, so that a repeated one is answered and not executed again.
    result_psns: [Option<Psn>; DEPTH],
    results: [u64; DEPTH],
    next_result: usize,
}

impl Answers {
    pub fn new(parameters: &Parameters) -> Self {
        let queue = VecDeque::with_capacity(if parameters.qp_type == QpType::Rc { DEPTH } else { 0 });
        Self { queue, result_psns: [None; DEPTH], results: [0; DEPTH], next_result: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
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
            (self.result_psns[self.next_result], self.results[self.next_result]) = (Some(psn), result);
            self.next_result = (self.next_result + 1) % DEPTH;
        }
        self.enqueue(Answer { content, psn, repeated: false });
    }

    /// Queues the answer to a repeated request. The requester has gone back, and will ask for the later ones again.
    pub fn repeat(&mut self, parameters: &Parameters, psn: Psn, content: Content) {
        self.queue.retain(|answer| match answer.content {
            Content::Read { rest, .. } => !psn.is_before(answer.psn + parameters.packets_in(rest.length)),
            Content::Atomic(_) => answer.psn.is_before(psn),
        });
        self.enqueue(Answer { content, psn, repeated: true });
    }

    fn enqueue(&mut self, answer: Answer) {
        if self.queue.len() == DEPTH {
            self.queue.pop_front();
        }
        self.queue.push_back(answer);
    }

    /// What the atomic with this PSN returned. The newest counts, since PSNs come round again.
    pub fn result_of(&self, psn: Psn) -> Option<u64> {
        let mut newest_first = (1..=DEPTH).map(|age| (self.next_result + DEPTH - age) % DEPTH);
        newest_first.find(|&slot| self.result_psns[slot] == Some(psn)).map(|slot| self.results[slot])
    }

    /// Sends what it can. If a region has gone since its READ was accepted, it gives up and returns the PSN.
    pub fn send(
        &mut self,
        common: &mut Common,
        host: &mut impl Outbound,
        msn: u32,
        now: u64,
    ) -> Result<Blocked, Psn> {
        for _ in 0..TURN {
            let Some(answer) = self.queue.front_mut().filter(|_| common.pacer.ready_at() <= now) else {
                return Ok(Blocked::Idle);
            };
            let mut headers =
                Headers::new(Opcode::ATOMIC_ACKNOWLEDGE, common.parameters.remote_qpn, answer.psn);
            headers.aeth.msn = msn;
            let (source, rest) = match answer.content {
                Content::Atomic(result) => {
                    headers.atomic = result;
                    (Source::Nothing, None)
                }
                Content::Read { rest, starts } => {
                    let length = rest.length.min(common.parameters.mtu);
                    headers.bth.opcode = Opcode::read_response(Position::new(starts, length == rest.length));
                    let address = rest.address.wrapping_add(length.into());
                    let after = Reth { address, length: rest.length - length, ..rest };
                    (Source::Region(Reth { length, ..rest }), Some(after).filter(|after| after.length > 0))
                }
            };
            match (common.send(host, &headers, source, now), rest) {
                (Ok(()), Some(rest)) => {
                    (answer.content, answer.psn) = (Content::Read { rest, starts: false }, answer.psn + 1)
                }
                (Ok(()), None) => drop(self.queue.pop_front()),
                (Err(Unsent::Busy), _) => return Ok(Blocked::Link),
                // The request may be a stray copy of one that completed, after which the region was free to go.
                (Err(Unsent::Denied), _) if answer.repeated => drop(self.queue.pop_front()),
                (Err(Unsent::Denied), _) => {
                    self.queue.clear();
                    return Err(headers.bth.psn);
                }
            }
        }
        Ok(Blocked::Turn)
    }
}
