//! One queue pair's transport: its state, and the routing of packets and time to its two halves.

use super::common::{Arrival, Blocked, Common, Failure, Holdup, InFlight, Parameters};
use super::host::{Inbound, Outbound, Queues, Source};
use super::pacer::{CNP_INTERVAL, Ceiling, Pacer};
use super::requester::Requester;
use super::responder::Responder;
use crate::time::{Instant, Interval};
use crate::types::{Counters, EventKind, QpState, QpType};
use crate::wire::{DEFAULT_PKEY, Headers, Opcode, Operation, Psn, Service};

/// UC and UD send no more than the peer's capacity in this time, since nothing tells them to slow down.
const UNRELIABLE_DRAIN_TIME: Interval = Interval::micros(500);

/// The transport of one RC, UC or UD queue pair.
///
/// After a post, [`Self::receive`] or [`Self::expire`], call [`Self::transmit`] if it [`Self::wants_to_send`], then
/// [`Self::complete`], and note its [`Self::deadline`].
#[derive(Debug)]
pub struct QueuePair {
    common: Common,
    requester: Requester,
    responder: Responder,
    cnp_due: bool,
    next_cnp_at: Instant,
    heard_from_peer: bool,
    paced: bool,
    /// Its answers filled the last turn, so its requests go first in the next.
    requests_first: bool,
}

impl QueuePair {
    /// A queue pair in Reset, whose next send request will have the index `first_work`.
    pub fn new(parameters: Parameters, first_work: u32) -> Self {
        let capacity = parameters.capacity;
        let ceiling = (parameters.qp_type != QpType::Rc).then(|| Ceiling {
            rate: capacity.bytes as f32 / UNRELIABLE_DRAIN_TIME.as_nanos() as f32,
            burst_time: UNRELIABLE_DRAIN_TIME,
            least_charge: capacity.bytes / capacity.packets,
        });
        Self {
            common: Common {
                parameters,
                state: QpState::Reset,
                failure: None,
                counters: Counters::default(),
                pacer: Pacer::new(ceiling),
                framed: false,
            },
            requester: Requester::new(&parameters, first_work),
            responder: Responder::new(&parameters),
            cnp_due: false,
            next_cnp_at: Instant::ZERO,
            heard_from_peer: false,
            paced: false,
            requests_first: false,
        }
    }

    #[inline]
    pub fn parameters(&self) -> &Parameters {
        &self.common.parameters
    }

    /// The MTU may change only before ReadyToReceive.
    pub fn parameters_mut(&mut self) -> &mut Parameters {
        &mut self.common.parameters
    }

    #[inline]
    pub fn state(&self) -> QpState {
        self.common.state
    }

    #[inline]
    pub fn counters(&mut self) -> &mut Counters {
        &mut self.common.counters
    }

    /// The rate in bytes per nanosecond that congestion notifications have left it, while they limit it.
    pub fn congested_rate(&self) -> Option<f32> {
        self.common.pacer.congested_rate()
    }

    pub fn failure(&self) -> Option<Failure> {
        self.common.failure
    }

    /// What a request in the send queue is waiting for, if it is ReadyToSend.
    pub fn holdup(&self) -> Option<Holdup> {
        (self.common.state == QpState::ReadyToSend).then(|| self.requester.holdup())
    }

    /// Whether the peer is held up by a message that found no receive.
    pub fn has_refused_message(&self) -> bool {
        self.common.counters.rnr_naks_sent > 0 && self.responder.is_skipping()
    }

    /// As its own timer measured it, which is zero before the first answer.
    pub fn round_trip(&self) -> Interval {
        self.requester.round_trip()
    }

    /// Changes whenever a request in either direction gets further.
    pub fn progress(&self) -> u32 {
        self.requester.acknowledged().get().wrapping_add(self.responder.expected().get())
    }

    /// Moves to Init.
    pub fn initialise(&mut self) {
        self.common.state = QpState::Init;
    }

    /// Moves to ReadyToReceive.
    pub fn start_receiving(&mut self, first: Psn) {
        self.responder.start(first);
        self.common.state = QpState::ReadyToReceive;
    }

    /// Moves to ReadyToSend. From SendQueueError it keeps its sequence.
    pub fn start_sending(&mut self, first: Psn) {
        match self.common.state {
            QpState::SendQueueError => {
                self.common.failure = None;
                self.requester.resume();
            }
            _ => self.requester.start(first),
        }
        self.common.state = QpState::ReadyToSend;
    }

    /// Moves to Error, so that [`Self::complete`] flushes every request.
    pub fn fail(&mut self) {
        self.common.state = QpState::Error;
    }

    #[inline]
    pub fn is_framed(&self) -> bool {
        self.common.framed
    }

    /// Moves an RC queue pair to a channel, or off one. Whatever was on its way is lost, and the peer does the same.
    pub fn rewire(&mut self, framed: bool, now: Instant) {
        (self.common.framed, self.common.pacer, self.cnp_due) = (framed, Pacer::default(), false);
        self.requester.rewire(now);
        self.responder.rewire();
    }

    /// The peer's queue pair takes no requests. In a channel this stands in for silence.
    pub fn on_ignored(&mut self, host: &mut impl Queues, now: Instant) {
        self.requester.on_ignored(&mut self.common, host, now);
    }

    /// The peer is busy with what others sent first, so the silence until now means nothing.
    pub fn excuse_silence(&mut self, now: Instant) {
        self.requester.excuse_silence(now);
    }

    /// While it is patient it repeats its requests as ever, but spends no retries.
    pub fn set_patient(&mut self, is_patient: bool) {
        self.requester.set_patient(is_patient);
    }

    /// The peer's device has gone.
    pub fn on_peer_lost(&mut self, host: &mut impl Queues) {
        if self.common.state != QpState::Error {
            self.requester.give_up(&mut self.common, host);
        }
    }

    /// Whether a request has been sent and not answered.
    pub fn awaits_answer(&self) -> bool {
        self.common.state == QpState::ReadyToSend && self.requester.awaits_answer()
    }

    /// Whether a delayed ACK covers a message that the program can see, and so may take as its cue to exit.
    #[inline]
    pub fn delays_ack_of_receive(&self) -> bool {
        self.responder.delays_ack_of_receive()
    }

    /// Makes a delayed ACK due now.
    pub fn hurry(&mut self) {
        self.responder.expire(Instant::NEVER);
    }

    /// Takes in one packet.
    #[inline(always)]
    pub fn receive(&mut self, host: &mut impl Inbound, arrival: Arrival<'_>, now: Instant) {
        let (common, bth) = (&mut self.common, &arrival.headers.bth);
        if common.state != QpState::ReadyToSend && !self.accepts_early_or_late(host, &arrival) {
            return;
        }
        let common = &mut self.common;
        common.count(&arrival);
        // The top bit tells full from limited membership, and a full member may talk to both.
        if bth.pkey | 0x8000 != DEFAULT_PKEY {
            common.counters.dropped_wrong_key += 1;
        } else if bth.opcode.service() == common.parameters.service() {
            if arrival.congested {
                self.on_congestion_mark(bth.opcode, now);
            }
            if bth.opcode.is_response() {
                self.requester.on_response(&mut self.common, host, &arrival, now);
            } else {
                self.responder.on_request(&mut self.common, host, &arrival, now);
            }
        } else if bth.opcode == Opcode::CNP && common.parameters.qp_type != QpType::Ud {
            common.counters.cnps_received += 1;
            common.pacer.on_cnp(now);
        } else {
            common.counters.dropped_malformed += 1;
        }
    }

    /// Takes in a frame that is a whole SEND, if that needs only a copy and a completion. It then has nothing new
    /// to send but an ACK. Otherwise it changes nothing, and the frame is for [`Self::receive`].
    #[inline(always)]
    pub fn receive_plain(&mut self, host: &mut impl Inbound, arrival: Arrival<'_>, now: Instant) -> bool {
        let is_taken = self.common.state == QpState::ReadyToSend
            && self.responder.take_plain(&self.common, host, &arrival, now);
        if is_taken {
            self.common.count(&arrival);
        }
        is_taken
    }

    /// Whether no receive's completion is waiting for room.
    #[inline(always)]
    pub fn has_reported_receives(&self) -> bool {
        self.responder.is_reported()
    }

    /// When the ACK that it is delaying is due.
    #[inline(always)]
    pub fn ack_deadline(&self) -> Instant {
        self.responder.deadline()
    }

    /// Sends the one request that has not been sent, as one frame, unless anything stands in its way. It then has
    /// nothing new to complete or to wait for. Otherwise the request is for [`Self::transmit`].
    #[inline(always)]
    pub fn transmit_lone(&mut self, host: &mut impl Outbound, now: Instant) -> bool {
        self.requester.transmit_lone(&mut self.common, host, now)
    }

    /// Whether a queue pair that is not ReadyToSend takes this packet.
    #[cold]
    fn accepts_early_or_late(&mut self, host: &mut impl Queues, arrival: &Arrival<'_>) -> bool {
        let is_response = arrival.headers.bth.opcode.is_response();
        if self.common.state == QpState::SendQueueError {
            return !is_response;
        }
        if self.common.state == QpState::ReadyToReceive && !is_response {
            if !core::mem::replace(&mut self.heard_from_peer, true)
                && self.common.parameters.qp_type != QpType::Ud
            {
                host.raise(EventKind::ESTABLISHED);
            }
            return true;
        }
        if !is_response {
            self.responder.repeat_refusal(arrival.headers.bth.psn);
        }
        self.common.counters.dropped_unknown_qp += 1;
        false
    }

    #[cold]
    fn on_congestion_mark(&mut self, opcode: Opcode, now: Instant) {
        self.common.counters.ecn_marks += 1;
        // Slowing the peer would not thin out its ACKs, and a datagram's sender has no connection to slow.
        let is_data = opcode.operation() != Operation::Acknowledge && opcode.service() != Service::Datagram;
        if is_data && now >= self.next_cnp_at {
            (self.cnp_due, self.next_cnp_at) = (true, now + CNP_INTERVAL);
        }
    }

    /// Whether it has something to send other than a plain ACK.
    #[inline(always)]
    pub fn wants_to_send(&mut self, host: &mut impl Queues) -> bool {
        self.cnp_due || self.responder.is_urgent() || self.requester.has_unsent(&self.common, host)
    }

    /// Whether the peer waits for an ACK. The host may hold it back for a moment, to send it with a reply.
    #[inline]
    pub fn owes_ack(&self) -> bool {
        self.responder.owes_ack()
    }

    /// Sends what it can. Requests may add `allowance` to what is in flight, and pass it by at most one.
    #[inline]
    pub fn transmit(&mut self, host: &mut impl Outbound, allowance: InFlight, now: Instant) -> Blocked {
        if self.cnp_due && !self.send_cnp(host, now) {
            return Blocked::Link;
        }
        let common = &mut self.common;
        let mut answers = Blocked::Idle;
        if !self.requests_first {
            answers = self.responder.send_answers(common, host, now);
        }
        // A NIC's ACK always precedes the program's reply, and `ib_send_lat -e` on a peer hangs if it does not.
        let is_held_up =
            !common.framed && self.responder.send_acknowledgement(common, host, now) == Blocked::Link;
        let requests =
            if is_held_up { Blocked::Link } else { self.requester.transmit(common, host, allowance, now) };
        if self.requests_first {
            (answers, self.requests_first) = (self.responder.send_answers(common, host, now), false);
        } else {
            self.requests_first = answers == Blocked::Link && common.framed;
        }
        // In a channel it arrives together with the requests, and so comes last, where it delays nothing.
        let acknowledgement = self.responder.send_acknowledgement(common, host, now);
        self.paced = common.pacer.ready_at() > now && self.wants_to_send(host);
        answers.max(requests).max(acknowledgement)
    }

    #[cold]
    fn send_cnp(&mut self, host: &mut impl Outbound, now: Instant) -> bool {
        let mut headers = Headers::new(Opcode::CNP, self.common.parameters.remote_qpn, Psn::new(0));
        headers.bth.becn = true;
        self.cnp_due = self.common.send(host, &headers, Source::Nothing, now).is_err();
        self.common.counters.cnps_sent += u64::from(!self.cnp_due);
        !self.cnp_due
    }

    /// Reports the requests that have ended. Returns false if a completion queue is full: call it again later.
    #[inline(always)]
    pub fn complete(&mut self, host: &mut impl Queues) -> bool {
        self.requester.complete(&self.common, host) & self.responder.complete(&self.common, host)
    }

    /// What its requests have put on the way to the peer, or asked the peer to send.
    #[inline]
    pub fn in_flight(&self) -> InFlight {
        if self.common.state == QpState::ReadyToSend {
            self.requester.in_flight()
        } else {
            InFlight::default()
        }
    }

    /// When to call [`Self::expire`].
    #[inline(always)]
    pub fn deadline(&self) -> Instant {
        let paced = if self.paced { self.common.pacer.ready_at() } else { Instant::NEVER };
        self.requester.deadline(&self.common).min(self.responder.deadline()).min(paced)
    }

    /// Acts on the deadlines that have passed. Calling it early does no harm.
    pub fn expire(&mut self, host: &mut impl Queues, now: Instant) {
        self.paced &= self.common.pacer.ready_at() > now;
        self.responder.expire(now);
        self.requester.expire(&mut self.common, host, now);
    }
}
