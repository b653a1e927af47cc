//! Sending requests: segmentation, the limits on what is in flight, and when to ask for an ACK.

use super::{Cursor, Requester};
use crate::transport::common::Common;
use crate::transport::host::{Outbound, Queues, Source, Unsent, Work};
use crate::transport::{Blocked, Load, MILLISECOND, Parameters};
use crate::types::{Op, QpState, QpType, SendFlags, Status};
use crate::wire::{Deth, Headers, Opcode, Position, Reth};

/// UC and UD have no window to end a turn, so it ends after this many packets.
const UNRELIABLE_TURN: u32 = 256;
/// However slowly packets go, an ACK is asked for this often: not every peer sends one unasked.
const ASK_INTERVAL: u64 = MILLISECOND;
/// In a request, a Q_Key with this bit stands for the queue pair's own.
const CONTROLLED_QKEY: u32 = 1 << 31;

impl Requester {
    #[inline]
    pub fn has_unsent(&self, common: &Common, host: &mut impl Queues) -> bool {
        common.state == QpState::ReadyToSend
            && self.paused_until.is_none()
            && (host.work(self.next.index).is_some() || self.probes.iter().any(Option::is_some))
    }

    #[inline]
    pub fn transmit(
        &mut self,
        common: &mut Common,
        host: &mut impl Outbound,
        allowance: Load,
        now: u64,
    ) -> Blocked {
        if common.state != QpState::ReadyToSend || self.paused_until.is_some() {
            Blocked::Idle
        } else if common.parameters.qp_type != QpType::Rc {
            self.transmit_unreliably(common, host, now)
        } else if self.probes.iter().any(Option::is_some) && !self.send_probes(common, host, now) {
            Blocked::Link
        } else {
            self.transmit_reliably(common, host, allowance, now)
        }
    }

    #[inline]
    fn transmit_reliably(
        &mut self,
        common: &mut Common,
        host: &mut impl Outbound,
        mut allowance: Load,
        now: u64,
    ) -> Blocked {
        let window = if self.cautious { 1 } else { self.window.packets() };
        while let Some(work) = host.work(self.next.index) {
            let (parameters, at) = (&common.parameters, self.next);
            let in_flight = self.in_flight().packets;
            let fenced = work.flags.contains(SendFlags::FENCE) && at.offset == 0 && self.fetches > 0;
            if in_flight >= window || fenced || common.pacer.ready_at() > now {
                break;
            }
            let fetches = work.op.fetches();
            if fetches && self.fetches >= parameters.initiator_depth {
                if parameters.initiator_depth == 0 {
                    self.refuse(common, Status::LOCAL_OPERATION);
                }
                break;
            }
            if allowance.packets == 0 || allowance.bytes == 0 {
                return Blocked::Allowance;
            }

            let (mut headers, source, after) = packet(parameters, &work, at);
            allowance = allowance - after.since(&at);
            let repeats = at.psn != self.frontier;
            // Asking at every stop would cut the window into ever smaller bursts, so one ACK on its way is enough.
            let must_stop = in_flight + 1 >= window || allowance.packets == 0 || allowance.bytes == 0;
            let would_stall = must_stop && !self.acked.psn.is_before(self.asked.0.psn);
            let awaited = after.index != at.index && work.flags.contains(SendFlags::SIGNALED);
            let asks = fetches
                || awaited
                || would_stall
                || repeats && after.psn == self.frontier
                || self.is_time_to_ask(parameters, &after, window, now);
            headers.bth.ack_request = asks;
            match common.send(host, &headers, source, now) {
                Ok(()) => {}
                Err(Unsent::Busy) => return Blocked::Link,
                Err(Unsent::Denied) => {
                    self.refuse(common, Status::LOCAL_PROTECTION);
                    break;
                }
            }

            self.retry.on_send(self.acked.psn == self.frontier, now);
            self.fetches += u8::from(fetches);
            self.next = after;
            if asks {
                self.asked = (after, now);
            }
            if repeats {
                common.counters.retransmissions += 1;
            } else {
                self.frontier = after.psn;
                if asks {
                    self.retry.time(at.psn, now);
                }
            }
        }
        Blocked::Idle
    }

    /// Asks four times per window or capacity, so that one lost ACK stalls nothing, and twice per send queue.
    #[inline]
    fn is_time_to_ask(&self, parameters: &Parameters, after: &Cursor, window: u32, now: u64) -> bool {
        let (asked, asked_at) = &self.asked;
        let unasked = after.since(asked);
        unasked.packets >= window / 4
            || unasked.bytes >= parameters.capacity.bytes / 4
            || after.index.wrapping_sub(asked.index) >= parameters.send_depth.div_ceil(2)
            || now >= asked_at + ASK_INTERVAL
    }

    /// Fails the next request, but only once the earlier ones have completed as they deserve.
    #[cold]
    fn refuse(&mut self, common: &mut Common, status: Status) {
        if self.acked.index == self.next.index {
            self.fail(common, self.next.index, status);
        }
    }

    /// Returns false if the link has no room.
    #[cold]
    fn send_probes(&mut self, common: &mut Common, host: &mut impl Outbound, now: u64) -> bool {
        for probe in &mut self.probes {
            if let Some((at, work)) = probe.and_then(|at| Some((at, host.work(at.index)?))) {
                let (mut headers, source, _) = packet(&common.parameters, &work, at);
                headers.bth.ack_request = true;
                match common.send(host, &headers, source, now) {
                    Ok(()) => common.counters.retransmissions += 1,
                    Err(Unsent::Busy) => return false,
                    // Going back, which follows unanswered probes, reports it.
                    Err(Unsent::Denied) => {}
                }
            }
            *probe = None;
        }
        true
    }

    fn transmit_unreliably(&mut self, common: &mut Common, host: &mut impl Outbound, now: u64) -> Blocked {
        for _ in 0..UNRELIABLE_TURN {
            let Some(work) = host.work(self.next.index).filter(|_| common.pacer.ready_at() <= now) else {
                return Blocked::Idle;
            };
            let (headers, source, after) = packet(&common.parameters, &work, self.next);
            match common.send(host, &headers, source, now) {
                Ok(()) => (self.acked, self.next, self.frontier) = (after, after, after.psn),
                Err(Unsent::Busy) => return Blocked::Link,
                Err(Unsent::Denied) => {
                    self.refuse(common, Status::LOCAL_PROTECTION);
                    return Blocked::Idle;
                }
            }
        }
        Blocked::Turn
    }
}

/// The packet of `work` at `at`, and the position after it. A READ request covers the PSNs of its responses.
#[inline(always)]
fn packet(parameters: &Parameters, work: &Work, at: Cursor) -> (Headers, Source, Cursor) {
    let mut reth = Reth { address: work.remote_address, rkey: work.remote_key, length: work.length };
    let (opcode, length, source) = match work.op {
        Op::READ => {
            reth.address = reth.address.wrapping_add(at.offset.into());
            reth.length = at.rest_of_piece(parameters, work);
            (Opcode::READ_REQUEST, reth.length, Source::Nothing)
        }
        Op::COMPARE_SWAP => (Opcode::COMPARE_SWAP, work.length, Source::Nothing),
        Op::FETCH_ADD => (Opcode::FETCH_ADD, work.length, Source::Nothing),
        op => {
            let length = at.length_of(parameters, work, 1);
            let position = Position::new(at.offset == 0, at.offset + length == work.length);
            let opcode = if op.is_send() { Opcode::send } else { Opcode::write };
            let opcode = opcode(parameters.service(), position, op.has_immediate());
            let source = Source::Work { index: at.index, offset: at.offset, length };
            (opcode.expect("posting checks the operation against the service"), length, source)
        }
    };
    let after = at.after(parameters, work, length);
    let is_datagram = parameters.qp_type == QpType::Ud;
    let mut headers =
        Headers::new(opcode, if is_datagram { work.remote_qpn } else { parameters.remote_qpn }, at.psn);
    let completes_receive = after.index != at.index && (work.op.is_send() || work.op.has_immediate());
    headers.bth.solicited = completes_receive && work.flags.contains(SendFlags::SOLICITED);
    let qkey = if work.remote_key & CONTROLLED_QKEY == 0 || parameters.qpn == 1 {
        work.remote_key
    } else {
        parameters.qkey
    };
    headers.deth = Deth { qkey, source_qp: parameters.qpn };
    (headers.reth, headers.immediate) = (reth, work.immediate);
    (headers.atomic, headers.compare) = (work.operand, work.compare);
    (headers, source, after)
}
