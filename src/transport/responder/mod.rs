//! The half of a queue pair that takes the peer's requests in sequence, and acknowledges or refuses them.

mod answers;
mod execute;

use answers::{Answers, Content};
use execute::{Executor, Refusal};

use super::common::{Common, Failure};
use super::host::{Inbound, Outbound, Queues, Source};
use super::{Arrival, Blocked, Parameters};
use crate::time::{Instant, Interval};
use crate::types::{Access, EventKind, QpState, QpType};
use crate::wire::{Aeth, Headers, Nak, Opcode, Operation, Psn, Syndrome};

/// Packets that ask for no ACK get one after this much quiet, well before any requester would repeat them.
const LAZY_ACK_DELAY: Interval = Interval::micros(100);

/// The acknowledgement that the peer has coming. One ACK covers everything before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Owed {
    Nothing,
    AckAt(Instant),
    Ack,
    /// For the expected PSN.
    Nak(Syndrome),
}

#[derive(Debug)]
pub struct Responder {
    expected: Psn,
    /// The latest packet of a SEND or WRITE, which is what an ACK names. Soft-RoCE takes an ACK that names a READ or
    /// an atomic for its answer, and completes it with no data.
    delivered: Psn,
    /// Messages completed.
    msn: u32,
    owed: Owed,
    acked_at: Instant,
    /// A receive has completed since the last ACK.
    completed_receive: bool,
    /// Since the last NAK: the latest PSN that was dropped for not being the expected one.
    skipped: Option<Psn>,
    /// The NAK that ends the connection, once the requests before it have their answers.
    refused: Option<Nak>,
    /// What tells the program of it then.
    refusal_event: Option<EventKind>,
    executor: Executor,
    answers: Answers,
}

impl Responder {
    pub fn new(parameters: &Parameters) -> Self {
        Self {
            expected: Psn::new(0),
            delivered: Psn::new(0),
            msn: 0,
            owed: Owed::Nothing,
            acked_at: Instant::ZERO,
            completed_receive: false,
            skipped: None,
            refused: None,
            refusal_event: None,
            executor: Executor::default(),
            answers: Answers::new(parameters),
        }
    }

    pub fn start(&mut self, first: Psn) {
        (self.expected, self.delivered) = (first, first - 1);
    }

    #[inline(always)]
    pub fn on_request(
        &mut self,
        common: &mut Common,
        host: &mut impl Inbound,
        arrival: &Arrival<'_>,
        now: Instant,
    ) {
        let bth = &arrival.headers.bth;
        if common.parameters.qp_type != QpType::Rc {
            return self.on_unreliable(common, host, arrival);
        }
        if bth.psn != self.expected || self.refused.is_some() {
            return self.on_out_of_sequence(common, host, arrival);
        }
        let outcome = if bth.opcode.has_payload() {
            self.executor.deliver(&common.parameters, host, arrival).map(
                #[inline(always)]
                |()| self.on_delivered(arrival, now),
            )
        } else {
            self.on_fetch(&common.parameters, host, arrival.headers)
        };
        match outcome {
            Ok(()) => self.on_taken(bth.opcode),
            Err(refusal) => {
                if refusal == Refusal::Access && bth.opcode.has_immediate() {
                    self.executor.fail_receive(&common.parameters, host);
                }
                self.refuse(common, host, refusal);
            }
        }
    }

    /// As [`Self::on_request`] for a whole SEND on RC, if all is well with it. Otherwise it changes nothing.
    #[inline(always)]
    pub fn take_plain(
        &mut self,
        common: &Common,
        host: &mut impl Inbound,
        arrival: &Arrival<'_>,
        now: Instant,
    ) -> bool {
        let is_taken = arrival.headers.bth.psn == self.expected
            && self.refused.is_none()
            && self.executor.deliver_plain(&common.parameters, host, arrival);
        if is_taken {
            self.on_delivered(arrival, now);
            self.on_taken(arrival.headers.bth.opcode);
        }
        is_taken
    }

    #[inline(always)]
    pub fn is_reported(&self) -> bool {
        self.executor.is_reported()
    }

    #[inline(always)]
    fn on_delivered(&mut self, arrival: &Arrival<'_>, now: Instant) {
        let bth = &arrival.headers.bth;
        (self.expected, self.delivered) = (bth.psn + arrival.packets, bth.psn + (arrival.packets - 1));
        self.completed_receive |= bth.opcode.position().ends()
            && (bth.opcode.operation() == Operation::Send || bth.opcode.has_immediate());
        let asked = bth.ack_request || self.owed == Owed::Ack;
        self.owed = if asked { Owed::Ack } else { Owed::AckAt(now + LAZY_ACK_DELAY) };
    }

    #[inline(always)]
    fn on_taken(&mut self, opcode: Opcode) {
        (self.skipped, self.msn) = (None, self.msn.wrapping_add(opcode.position().ends().into()));
    }

    fn on_fetch(
        &mut self,
        parameters: &Parameters,
        host: &mut impl Inbound,
        headers: &Headers,
    ) -> Result<(), Refusal> {
        if !self.answers.has_room(parameters) {
            return Err(Refusal::Invalid);
        }
        let content = self.executor.fetch(parameters, host, headers)?;
        self.answers.push(self.expected, content);
        self.expected += parameters.packets_in(headers.reth.length);
        // The answer acknowledges all before it.
        self.owed = Owed::Nothing;
        Ok(())
    }

    #[cold]
    fn refuse(&mut self, common: &mut Common, host: &mut impl Queues, refusal: Refusal) {
        let (nak, event) = match refusal {
            Refusal::NotReady => {
                self.owed = Owed::Nak(Syndrome::ReceiverNotReady(common.parameters.min_rnr_timer));
                self.skipped = Some(self.expected);
                return;
            }
            Refusal::Invalid => (Nak::InvalidRequest, Some(EventKind::QP_INVALID_REQUEST)),
            Refusal::Access => (Nak::RemoteAccess, Some(EventKind::QP_ACCESS)),
            // The receive's completion tells the program.
            Refusal::ShortReceive => (Nak::InvalidRequest, None),
            Refusal::BadReceive => (Nak::RemoteOperation, None),
        };
        common.counters.dropped_access += u64::from(refusal == Refusal::Access);
        common.counters.dropped_malformed += u64::from(refusal == Refusal::Invalid);
        (self.owed, self.refused, self.refusal_event) = (Owed::Nak(Syndrome::Nak(nak)), Some(nak), event);
        common.failure.get_or_insert(Failure::Refusal(nak));
        self.fail_once_answered(common, host);
    }

    /// In the error state no byte may be read, so a refusal leads there only after the READs before it.
    fn fail_once_answered(&mut self, common: &mut Common, host: &mut impl Queues) {
        if self.refused.is_some() && self.answers.is_empty() {
            common.state = QpState::Error;
            self.refusal_event.take().into_iter().for_each(|event| host.raise(event));
        }
    }

    /// If the NAK that ended the connection was lost, the peer still learns the cause and not just of a timeout.
    pub fn repeat_refusal(&mut self, psn: Psn) {
        if let Some(nak) = self.refused.filter(|_| !self.expected.is_before(psn)) {
            self.owed = Owed::Nak(Syndrome::Nak(nak));
        }
    }

    #[cold]
    fn on_out_of_sequence(&mut self, common: &mut Common, host: &mut impl Inbound, arrival: &Arrival<'_>) {
        let psn = arrival.headers.bth.psn;
        if self.refused.is_some() && !psn.is_before(self.expected) {
            common.counters.dropped_out_of_sequence += 1;
            self.repeat_refusal(self.expected);
            return self.fail_once_answered(common, host);
        }
        if psn.is_before(self.expected) {
            common.counters.duplicates += 1;
            if self.expected.since(psn) >= arrival.packets {
                return self.on_duplicate(common, host, arrival.headers);
            }
            // Only the start of this frame has come before, so the requester must cut it again.
            self.skipped = None;
        }
        common.counters.dropped_out_of_sequence += 1;
        // One NAK per burst. PSNs that stop rising are a new burst, which lacks the same packet or missed the NAK.
        let new_burst = self.skipped.replace(psn).is_none_or(|latest| !latest.is_before(psn));
        if new_burst && !matches!(self.owed, Owed::Nak(_)) {
            self.owed = Owed::Nak(Syndrome::Nak(Nak::Sequence));
        }
    }

    fn on_duplicate(&mut self, common: &mut Common, host: &mut impl Inbound, headers: &Headers) {
        let (parameters, psn, range) = (&common.parameters, headers.bth.psn, headers.reth);
        let is_answered = match headers.bth.opcode.operation() {
            Operation::ReadRequest => {
                let has_right = execute::authorise(parameters, host, &range, Access::REMOTE_READ);
                // In a channel a region that has gone is reported when the answer's turn comes.
                let allowed = (has_right.is_ok() || common.framed && has_right == Err(Refusal::Access))
                    && self.answers.repeat(parameters, psn, Some(range));
                common.counters.dropped_access += u64::from(!allowed);
                allowed
            }
            Operation::AtomicWrite => self.answers.repeat(parameters, psn, Some(Default::default())),
            Operation::CompareSwap | Operation::FetchAdd => self.answers.repeat(parameters, psn, None),
            _ => {
                if !matches!(self.owed, Owed::Nak(_)) {
                    self.owed = Owed::Ack;
                }
                return;
            }
        };
        if !is_answered && common.framed {
            // A requester in a channel has no timer that would end its wait.
            self.owed = Owed::Nak(Syndrome::Nak(Nak::Sequence));
        }
    }

    /// UC and UD: whatever is wrong with a packet, its message is dropped and the next one starts afresh.
    fn on_unreliable(&mut self, common: &mut Common, host: &mut impl Inbound, arrival: &Arrival<'_>) {
        let (parameters, counters, bth) = (&common.parameters, &mut common.counters, &arrival.headers.bth);
        if parameters.qp_type == QpType::Ud && arrival.headers.deth.qkey != parameters.qkey {
            counters.dropped_wrong_key += 1;
            return;
        }
        let in_sequence = core::mem::replace(&mut self.expected, bth.psn + 1) == bth.psn;
        let starts = bth.opcode.position().starts();
        if starts || !in_sequence {
            self.executor.abandon();
        }
        if !starts && !self.executor.is_mid_message() {
            counters.dropped_out_of_sequence += 1;
            return;
        }
        let Err(refusal) = self.executor.deliver(parameters, host, arrival) else { return };
        self.executor.abandon();
        match refusal {
            Refusal::NotReady => counters.dropped_no_receive += 1,
            Refusal::Invalid => counters.dropped_malformed += 1,
            Refusal::Access => counters.dropped_access += 1,
            Refusal::ShortReceive | Refusal::BadReceive => {
                let nak =
                    if refusal == Refusal::ShortReceive { Nak::InvalidRequest } else { Nak::RemoteOperation };
                (common.state, common.failure) = (QpState::Error, Some(Failure::Refusal(nak)));
            }
        }
    }

    /// The requester is going back, and will ask again for whatever it lacks.
    pub fn rewire(&mut self) {
        self.answers.clear();
        (self.owed, self.skipped) = (Owed::Nothing, None);
    }

    #[inline]
    pub fn delays_ack_of_receive(&self) -> bool {
        self.completed_receive && matches!(self.owed, Owed::AckAt(_))
    }

    pub fn expected(&self) -> Psn {
        self.expected
    }

    /// Whether it has turned packets away since it last took one.
    pub fn is_skipping(&self) -> bool {
        self.skipped.is_some()
    }

    #[inline]
    pub fn is_urgent(&self) -> bool {
        !self.answers.is_empty() || matches!(self.owed, Owed::Nak(_))
    }

    #[inline]
    pub fn owes_ack(&self) -> bool {
        self.owed == Owed::Ack
    }

    #[inline]
    pub fn send_answers(&mut self, common: &mut Common, host: &mut impl Outbound, now: Instant) -> Blocked {
        if self.answers.is_empty() {
            return Blocked::Idle;
        }
        if common.state == QpState::Error {
            self.answers.clear();
            // An ACK for a later request would pass the READs off as lost.
            self.owed = Owed::Nothing;
            return Blocked::Idle;
        }
        let blocked = self.answers.send(common, host, self.msn, now).unwrap_or_else(|psn| {
            self.expected = psn;
            self.refuse(common, host, Refusal::Access);
            Blocked::Idle
        });
        self.fail_once_answered(common, host);
        blocked
    }

    #[inline]
    pub fn send_acknowledgement<H: Outbound>(
        &mut self,
        common: &mut Common,
        host: &mut H,
        now: Instant,
    ) -> Blocked {
        let (syndrome, psn) = match self.owed {
            Owed::Nothing => return Blocked::Idle,
            // In a datagram that goes anyway it saves a later one, but in a ping-pong the next will do as well.
            Owed::AckAt(_) if !H::SHARES_DATAGRAMS || now < self.acked_at + LAZY_ACK_DELAY => {
                return Blocked::Idle;
            }
            // Ahead of the answers, it would tell the requester that they were lost.
            _ if !self.answers.is_empty() => return Blocked::Idle,
            Owed::Ack | Owed::AckAt(_) => (Syndrome::ACK, self.delivered),
            Owed::Nak(syndrome) => (syndrome, self.expected),
        };
        let mut headers = Headers::new(Opcode::ACKNOWLEDGE, common.parameters.remote_qpn, psn);
        headers.aeth = Aeth { syndrome, msn: self.msn };
        if common.send(host, &headers, Source::Nothing, now).is_err() {
            return Blocked::Link;
        }
        (self.owed, self.completed_receive, self.acked_at) = (Owed::Nothing, false, now);
        common.counters.naks_sent += u64::from(matches!(syndrome, Syndrome::Nak(_)));
        common.counters.rnr_naks_sent += u64::from(matches!(syndrome, Syndrome::ReceiverNotReady(_)));
        Blocked::Idle
    }

    #[inline]
    pub fn complete(&mut self, common: &Common, host: &mut impl Queues) -> bool {
        self.executor.report(host)
            && (common.state != QpState::Error || self.executor.flush(&common.parameters, host))
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        if let Owed::AckAt(deadline) = self.owed { deadline } else { Instant::NEVER }
    }

    pub fn expire(&mut self, now: Instant) {
        if matches!(self.owed, Owed::AckAt(deadline) if deadline <= now) {
            self.owed = Owed::Ack;
        }
    }
}
