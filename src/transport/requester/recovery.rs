//! What a requester makes of answers and of silence.

use super::{Cursor, Requester};
use crate::time::Instant;
use crate::transport::common::Common;
use crate::transport::host::{Inbound, Queues, Sink};
use crate::transport::retry::Verdict;
use crate::transport::{Arrival, Parameters};
use crate::types::{EventKind, Op, QpState, Status};
use crate::wire::{Nak, Operation, Psn, Syndrome};

/// After this many unanswered probes, what is in flight is written off, so that it stops taking up the room that
/// other queue pairs to the same peer need.
const PROBES_BEFORE_GOING_BACK: u8 = 3;

impl Requester {
    #[inline]
    pub fn on_response(
        &mut self,
        common: &mut Common,
        host: &mut impl Inbound,
        arrival: &Arrival<'_>,
        now: Instant,
    ) {
        let (headers, oldest) = (arrival.headers, self.acked.psn);
        let (psn, operation) = (headers.bth.psn, headers.bth.opcode.operation());
        if psn.since(oldest) >= self.frontier.since(oldest) {
            let counters = &mut common.counters;
            *if psn.is_before(oldest) {
                &mut counters.duplicates
            } else {
                &mut counters.dropped_out_of_sequence
            } += 1;
            if common.framed {
                self.on_stray_frame(common, host, arrival, now);
            }
            return self.retry.on_stale_answer(now);
        }
        let syndrome = headers.aeth.syndrome;
        let is_ack = matches!(syndrome, Syndrome::Ack(_));
        if operation != Operation::Acknowledge && !is_ack || matches!(syndrome, Syndrome::Reserved(_)) {
            common.counters.dropped_malformed += 1;
            return;
        }

        // Every response acknowledges all that came before it, and an ACK its own PSN too.
        let through = psn + u32::from(operation == Operation::Acknowledge && is_ack);
        let covers_all = through == self.next.psn && self.fetches == 0 && self.next.locals == self.locals;
        debug_assert!(!covers_all || self.next == self.walk(&common.parameters, host, self.acked, through));
        self.acked =
            if covers_all { self.next } else { self.walk(&common.parameters, host, self.acked, through) };
        let in_order = self.acked.psn == through;
        self.catch_up(oldest, now);
        match syndrome {
            _ if !in_order => self.on_lost_response(common, psn, now),
            Syndrome::Ack(_) if operation != Operation::Acknowledge => {
                self.on_fetched(common, host, arrival, now)
            }
            Syndrome::ReceiverNotReady(timer_code) => self.on_not_ready(common, timer_code, now),
            Syndrome::Nak(nak) => self.on_nak(common, nak),
            _ => {}
        }
    }

    /// A channel keeps order, so an answer to nothing in flight is no late copy, and no other may follow it.
    #[cold]
    fn on_stray_frame(
        &mut self,
        common: &mut Common,
        host: &mut impl Queues,
        arrival: &Arrival<'_>,
        now: Instant,
    ) {
        let (psn, oldest) = (arrival.headers.bth.psn, self.acked.psn);
        if !psn.is_before(oldest) || matches!(arrival.headers.aeth.syndrome, Syndrome::Nak(_)) {
            // The two sides disagree about the PSN.
            self.on_ignored(common, host, now);
        } else if oldest.since(psn) < arrival.packets {
            // A repeated answer that was cut elsewhere than the first.
            self.go_back(false);
        }
    }

    #[cold]
    pub fn on_ignored(&mut self, common: &mut Common, host: &mut impl Queues, now: Instant) {
        let has_work = host.work(self.acked.index).is_some();
        if common.state != QpState::ReadyToSend || self.paused_until.is_some() || !has_work {
            return;
        }
        self.paused_until = self.retry.on_ignored(&common.parameters, now);
        match self.paused_until {
            Some(_) => self.go_back(true),
            None => {
                common.counters.timeouts += 1;
                self.give_up(common, host);
            }
        }
    }

    /// Fails the oldest request. With none, only an event can tell the program.
    #[cold]
    pub fn give_up(&mut self, common: &mut Common, host: &mut impl Queues) {
        if host.work(self.acked.index).is_none() {
            host.raise(EventKind::QP_FATAL);
        }
        self.fail(common, self.acked.index, Status::RETRY_EXCEEDED);
    }

    pub fn rewire(&mut self, now: Instant) {
        self.go_back(false);
        (self.paused_until, self.overtaken_by) = (None, None);
        self.retry.on_send(true, now);
    }

    pub fn excuse_silence(&mut self, now: Instant) {
        self.retry.on_send(true, now);
    }

    pub fn set_patient(&mut self, is_patient: bool) {
        self.retry.is_patient = is_patient;
    }

    pub fn awaits_answer(&self) -> bool {
        self.acked.psn != self.frontier
    }

    /// The position of `to`, or of the first READ or atomic before it: only its own answer gets past one. It is
    /// never at a local request that has been carried out.
    #[inline]
    fn walk(&self, parameters: &Parameters, host: &mut impl Queues, mut at: Cursor, to: Psn) -> Cursor {
        while at.psn != to || at.locals != self.locals {
            let Some(work) = host.work(at.index) else { break };
            at = match work.op {
                op if op.is_local() => at.after_local(),
                op if op.needs_response() || at.psn == to => break,
                _ => at.after(parameters, &work, at.length_of(parameters, &work, to.since(at.psn))),
            };
        }
        at
    }

    /// Books the progress that `acked` has made since it stood at `oldest`.
    #[inline]
    fn catch_up(&mut self, oldest: Psn, now: Instant) {
        let count = self.acked.psn.since(oldest);
        if count == 0 {
            return;
        }
        // After going back, the answers to the first copies can still come.
        if self.next.psn.since(oldest) <= count {
            (self.next, self.fetches) = (self.acked, 0);
        }
        (self.cautious, self.paused_until, self.overtaken_by, self.probes) = (false, None, None, [None; 2]);
        self.window.on_progress(count, self.acked.psn);
        self.retry.on_progress(self.acked.psn, now);
    }

    /// Takes the READ response or atomic result that is next in line.
    #[inline]
    fn on_fetched(
        &mut self,
        common: &mut Common,
        host: &mut impl Inbound,
        arrival: &Arrival<'_>,
        now: Instant,
    ) {
        let (parameters, at) = (&common.parameters, self.acked);
        let Some(work) = host.work(at.index) else { return };
        let (length, sink) = (
            at.length_of(parameters, &work, arrival.packets),
            Sink::Work { index: at.index, offset: at.offset },
        );
        let stored = match arrival.headers.bth.opcode.operation() {
            Operation::ReadResponse
                if work.op == Op::READ
                    && arrival.payload_len == length
                    && parameters.packets_in(length) == arrival.packets =>
            {
                host.store_payload(sink)
            }
            Operation::AtomicAcknowledge if work.op.is_atomic() => {
                host.store_word(sink, arrival.headers.atomic)
            }
            Operation::ReadResponse if work.op == Op::ATOMIC_WRITE && arrival.payload_len == 0 => Ok(()),
            _ => return self.fail(common, at.index, Status::BAD_RESPONSE),
        };
        if stored.is_err() {
            return self.fail(common, at.index, Status::LOCAL_PROTECTION);
        }
        if length == at.rest_of_piece(parameters, &work) {
            self.fetches = self.fetches.saturating_sub(1);
        }
        let after = at.after(parameters, &work, length);
        self.acked = self.walk(parameters, host, after, after.psn);
        self.catch_up(at.psn, now);
    }

    /// The responder is past a READ or atomic whose answer has not come.
    #[cold]
    fn on_lost_response(&mut self, common: &mut Common, psn: Psn, now: Instant) {
        common.counters.dropped_out_of_sequence += 1;
        self.retry.on_stale_answer(now);
        // Rising PSNs are the rest of the same burst. A falling one means that the repeat has a gap too.
        if self.overtaken_by.replace(psn).is_none_or(|latest| psn.is_before(latest)) {
            self.retry.on_proof_of_loss();
            self.on_loss();
        }
    }

    #[cold]
    fn on_nak(&mut self, common: &mut Common, nak: Nak) {
        common.counters.naks_received += 1;
        let status = match nak {
            Nak::Sequence => {
                self.retry.on_proof_of_loss();
                return self.on_loss();
            }
            Nak::InvalidRequest => Status::REMOTE_INVALID_REQUEST,
            Nak::RemoteAccess => Status::REMOTE_ACCESS,
            Nak::RemoteOperation => Status::REMOTE_OPERATION,
            Nak::Other(_) => Status::BAD_RESPONSE,
        };
        self.fail(common, self.acked.index, status);
    }

    #[cold]
    fn on_not_ready(&mut self, common: &mut Common, timer_code: u8, now: Instant) {
        common.counters.rnr_naks_received += 1;
        if self.paused_until.is_some() {
            return;
        }
        self.paused_until = self.retry.on_refusal(&common.parameters, timer_code, now);
        match self.paused_until {
            Some(_) => self.go_back(true),
            None => self.fail(common, self.acked.index, Status::RNR_RETRY_EXCEEDED),
        }
    }

    fn on_loss(&mut self) {
        self.window.on_loss(self.frontier.since(self.acked.psn), self.frontier);
        self.go_back(self.cautious);
    }

    fn go_back(&mut self, cautious: bool) {
        (self.next, self.asked.0, self.fetches) = (self.acked, self.acked, 0);
        (self.cautious, self.probes) = (cautious, [None; 2]);
        self.retry.on_retransmit();
    }

    #[inline]
    pub fn deadline(&self, common: &Common) -> Instant {
        if common.state != QpState::ReadyToSend {
            return Instant::NEVER;
        }
        if common.framed || !self.awaits_answer() {
            return self.paused_until.unwrap_or(Instant::NEVER);
        }
        self.paused_until.unwrap_or_else(|| self.retry.deadline(&common.parameters, self.window.is_shrunk()))
    }

    pub fn expire(&mut self, common: &mut Common, host: &mut impl Queues, now: Instant) {
        if now < self.deadline(common) || self.paused_until.take().is_some() {
            return;
        }
        match self.retry.judge(&common.parameters, self.window.is_shrunk(), now) {
            Verdict::Wait => {}
            Verdict::Probe(count) => {
                common.counters.probes += 1;
                self.probe(&common.parameters, host, count);
            }
            Verdict::Retry => {
                common.counters.timeouts += 1;
                self.cautious = true;
                self.on_loss();
            }
            Verdict::GiveUp => {
                common.counters.timeouts += 1;
                self.fail(common, self.acked.index, Status::RETRY_EXCEEDED);
            }
        }
    }

    /// Repeats the oldest and the newest packet in flight. The oldest frees a responder whose NAK was lost; the
    /// newest draws an ACK for everything, or a NAK for the gap. Neither slows a sender whose peer is merely late.
    fn probe(&mut self, parameters: &Parameters, host: &mut impl Queues, count: u8) {
        self.overtaken_by = None;
        if self.fetches > 0 || self.in_flight().packets == 0 || count >= PROBES_BEFORE_GOING_BACK {
            // Only asking again brings back a lost answer.
            return self.go_back(true);
        }
        let newest = self.walk(parameters, host, self.acked, self.next.psn - 1);
        self.probes = [Some(self.acked), Some(newest).filter(|newest| newest.psn != self.acked.psn)];
        self.retry.on_retransmit();
    }
}
