//! Sending requests: segmentation, the limits on what is in flight, and when to ask for an ACK.

use core::ops::ControlFlow::{self, Break, Continue};

use super::{Cursor, Requester};
use crate::time::{Instant, Interval};
use crate::transport::common::Common;
use crate::transport::host::{Outbound, Queues, Source, Unsent, Work};
use crate::transport::{Blocked, InFlight, Parameters};
use crate::types::{Op, QpState, QpType, SendFlags, Status};
use crate::wire::{Deth, Headers, Opcode, Position, Reth, Service};

/// UC and UD have no window to end a turn, so it ends after this many packets.
const UNRELIABLE_TURN: u32 = 256;
/// In a channel only the PSN space limits what is in flight, and this is a quarter of it.
const FRAMED_WINDOW: u32 = 1 << 22;
/// However slowly packets go, an ACK is asked for this often: not every peer sends one unasked.
const ASK_INTERVAL: Interval = Interval::millis(1);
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
        allowance: InFlight,
        now: Instant,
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

    /// See [`crate::transport::QueuePair::transmit_lone`].
    #[inline(always)]
    pub fn transmit_lone(&mut self, common: &mut Common, host: &mut impl Outbound, now: Instant) -> bool {
        let (parameters, at) = (&common.parameters, Cursor { offset: 0, ..self.next });
        let is_clear = common.state == QpState::ReadyToSend
            && self.paused_until.is_none()
            && !self.cautious
            && (self.next.offset, at.psn) == (0, self.frontier)
            && self.in_flight().packets < FRAMED_WINDOW;
        let Some(work) = is_clear.then(|| host.last_work(at.index)).flatten() else { return false };
        let limit = host.payload_limit(parameters.mtu);
        if work.flags.contains(SendFlags::FENCE) || work.length > limit {
            return false;
        }
        // Each arm has what it knows folded in.
        match work.op {
            Op::SEND => self.send_whole(common, host, Work { op: Op::SEND, ..work }, at, now),
            Op::WRITE => self.send_whole(common, host, Work { op: Op::WRITE, ..work }, at, now),
            _ => false,
        }
    }

    #[inline(always)]
    fn send_whole(
        &mut self,
        common: &mut Common,
        host: &mut impl Outbound,
        work: Work,
        at: Cursor,
        now: Instant,
    ) -> bool {
        let (mut headers, source, after) =
            packet(&common.parameters, Service::Reliable, &work, at, work.length);
        let asks =
            work.flags.contains(SendFlags::SIGNALED) || self.fills_half_the_queue(&common.parameters, &after);
        headers.bth.ack_request = asks;
        let is_sent = common.send(host, &headers, source, now).is_ok();
        if is_sent {
            (self.next, self.frontier) = (after, after.psn);
            if asks {
                self.asked = (after, now);
            }
        }
        is_sent
    }

    #[inline]
    fn transmit_reliably<H: Outbound>(
        &mut self,
        common: &mut Common,
        host: &mut H,
        mut allowance: InFlight,
        now: Instant,
    ) -> Blocked {
        let window = match (self.cautious, H::FRAMED) {
            (true, _) => 1,
            (false, true) => FRAMED_WINDOW,
            (false, false) => self.window.packets(),
        };
        while let Some(work) = host.work(self.next.index) {
            let mtu = common.parameters.mtu;
            let limit = if self.cautious { mtu } else { host.payload_limit(mtu) };
            // The first arm is the second with what it knows folded in, for the commonest request.
            let step = if work.op == Op::SEND && self.next.offset == 0 && work.length <= limit {
                self.send_next(
                    common,
                    host,
                    Work { op: Op::SEND, ..work },
                    (window, work.length),
                    &mut allowance,
                    now,
                )
            } else {
                self.send_next(common, host, work, (window, limit), &mut allowance, now)
            };
            if let Break(blocked) = step {
                return blocked;
            }
        }
        Blocked::Idle
    }

    /// Sends the next packet of `work`, with up to `limit` bytes, if fewer than `window` are in flight.
    #[inline(always)]
    fn send_next<H: Outbound>(
        &mut self,
        common: &mut Common,
        host: &mut H,
        work: Work,
        (window, limit): (u32, u32),
        allowance: &mut InFlight,
        now: Instant,
    ) -> ControlFlow<Blocked> {
        let (parameters, at) = (&common.parameters, self.next);
        let in_flight = self.in_flight().packets;
        let fenced = work.flags.contains(SendFlags::FENCE) && at.offset == 0 && self.fetches > 0;
        if in_flight >= window || fenced || !H::FRAMED && common.pacer.ready_at() > now {
            return Break(Blocked::Idle);
        }
        if work.op.is_local() {
            return if self.pass_local(common, host, &work) { Continue(()) } else { Break(Blocked::Idle) };
        }
        let fetches = work.op.needs_response();
        if fetches && self.fetches >= parameters.initiator_depth {
            if parameters.initiator_depth == 0 {
                self.refuse(common, Status::LOCAL_OPERATION);
            }
            return Break(Blocked::Idle);
        }
        if !H::FRAMED && (allowance.packets == 0 || allowance.bytes == 0) {
            return Break(Blocked::Allowance);
        }

        let (mut headers, source, after) = packet(parameters, Service::Reliable, &work, at, limit);
        *allowance = *allowance - after.since(&at);
        let repeats = at.psn != self.frontier;
        // Asking at every stop would cut the window into ever smaller bursts, so one ACK on its way is enough.
        let must_stop =
            in_flight + 1 >= window || !H::FRAMED && (allowance.packets == 0 || allowance.bytes == 0);
        let would_stall = must_stop && !self.acked.psn.is_before(self.asked.0.psn);
        let awaited = after.index != at.index && work.flags.contains(SendFlags::SIGNALED);
        let asks = fetches
            || awaited
            || would_stall
            || repeats && !after.psn.is_before(self.frontier)
            || !H::FRAMED && after.since(&self.asked.0).bytes >= parameters.capacity.bytes / 4
            || self.is_time_to_ask(parameters, &after, window, now);
        headers.bth.ack_request = asks;
        match common.send(host, &headers, source, now) {
            Ok(()) => {}
            Err(Unsent::Busy) => return Break(Blocked::Link),
            Err(Unsent::Denied) => {
                self.refuse(common, Status::LOCAL_PROTECTION);
                return Break(Blocked::Idle);
            }
        }

        if !H::FRAMED {
            self.retry.on_send(self.acked.psn == self.frontier, now);
        }
        self.fetches += u8::from(fetches);
        self.next = after;
        if asks {
            self.asked = (after, now);
        }
        if repeats {
            common.counters.retransmissions += 1;
            // A frame may reach past the one that it repeats.
            if H::FRAMED && self.frontier.is_before(after.psn) {
                self.frontier = after.psn;
            }
        } else {
            self.frontier = after.psn;
            if asks && !H::FRAMED {
                self.retry.time(at.psn, now);
            }
        }
        Continue(())
    }

    /// Asks four times per window, so that one lost ACK stalls nothing, and twice per send queue.
    #[inline]
    fn is_time_to_ask(&self, parameters: &Parameters, after: &Cursor, window: u32, now: Instant) -> bool {
        let (asked, asked_at) = &self.asked;
        after.since(asked).packets >= window / 4
            || self.fills_half_the_queue(parameters, after)
            || now >= *asked_at + ASK_INTERVAL
    }

    /// Whether half a send queue of requests has gone since it last asked for an ACK.
    #[inline(always)]
    fn fills_half_the_queue(&self, parameters: &Parameters, after: &Cursor) -> bool {
        2 * after.index.wrapping_sub(self.asked.0.index) >= parameters.send_depth
    }

    /// Fails the next request, but only once the earlier ones have completed as they deserve.
    #[cold]
    pub(super) fn refuse(&mut self, common: &mut Common, status: Status) {
        if self.acked.index == self.next.index {
            self.fail(common, self.next.index, status);
        }
    }

    /// Returns false if the link has no room.
    #[cold]
    fn send_probes(&mut self, common: &mut Common, host: &mut impl Outbound, now: Instant) -> bool {
        for probe in &mut self.probes {
            if let Some((at, work)) = probe.and_then(|at| Some((at, host.work(at.index)?))) {
                let (mut headers, source, _) =
                    packet(&common.parameters, Service::Reliable, &work, at, common.parameters.mtu);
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

    fn transmit_unreliably(
        &mut self,
        common: &mut Common,
        host: &mut impl Outbound,
        now: Instant,
    ) -> Blocked {
        for _ in 0..UNRELIABLE_TURN {
            let Some(work) = host.work(self.next.index).filter(|_| common.pacer.ready_at() <= now) else {
                return Blocked::Idle;
            };
            if work.op.is_local() {
                if self.pass_local(common, host, &work) {
                    continue;
                }
                return Blocked::Idle;
            }
            let (headers, source, after) = packet(
                &common.parameters,
                common.parameters.service(),
                &work,
                self.next,
                common.parameters.mtu,
            );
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

/// The packet of `work` at `at`, with up to `limit` bytes, and the position after it. A READ request covers the PSNs of its responses.
#[inline(always)]
fn packet(
    parameters: &Parameters,
    service: Service,
    work: &Work,
    at: Cursor,
    limit: u32,
) -> (Headers, Source, Cursor) {
    let mut reth = Reth { address: work.remote_address, rkey: work.remote_key, length: work.length };
    let (mut immediate, mut operand) = (work.immediate, work.operand);
    let (opcode, length, source) = match work.op {
        Op::READ => {
            reth.address = reth.address.wrapping_add(at.offset.into());
            reth.length = at.rest_of_piece(parameters, work);
            (Opcode::READ_REQUEST, reth.length, Source::Nothing)
        }
        Op::COMPARE_SWAP => (Opcode::COMPARE_SWAP, work.length, Source::Nothing),
        Op::FETCH_ADD => (Opcode::FETCH_ADD, work.length, Source::Nothing),
        Op::ATOMIC_WRITE => {
            (reth.length, operand) = (8, u64::from_be_bytes(work.operand.to_ne_bytes()));
            (Opcode::ATOMIC_WRITE, 0, Source::Nothing)
        }
        op => {
            let length = (work.length - at.offset).min(limit);
            let position = Position::new(at.offset == 0, at.offset + length == work.length);
            let opcode = if op.is_send() { Opcode::send } else { Opcode::write };
            let mut opcode = opcode(service, position, op.has_immediate());
            if op == Op::SEND_WITH_INVALIDATE {
                (opcode, immediate) = (Some(Opcode::send_with_invalidate(position)), work.remote_key);
            }
            let source = Source::Work { index: at.index, offset: at.offset, length };
            (opcode.expect("posting checks the operation against the service"), length, source)
        }
    };
    let after = at.after(parameters, work, length);
    let is_datagram = service == Service::Datagram;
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
    (headers.reth, headers.immediate) = (reth, immediate);
    (headers.atomic, headers.compare) = (operand, work.compare);
    (headers, source, after)
}
