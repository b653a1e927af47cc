//! The half of a queue pair that turns send requests into packets, and answers into completions.
//!
//! Requests stay in the send queue, and three positions move through it in order:
//! retired (reported to the program) ≤ acknowledged ≤ next to send. Going back N is moving `next` to `acked`.

mod cursor;
mod local;
mod recovery;
mod send;

use cursor::Cursor;

use super::Parameters;
use super::common::{Common, Failure, Holdup, InFlight};
use super::host::{Queues, Work};
use super::retry::Retry;
use super::window::Window;
use crate::time::{Instant, Interval};
use crate::types::{Completion, CompletionKind, Op, QpState, QpType, Status};
use crate::wire::Psn;

#[derive(Debug)]
pub struct Requester {
    /// The oldest request still in the send queue.
    retired: u32,
    /// The oldest packet that is not acknowledged.
    acked: Cursor,
    /// The next packet to send.
    next: Cursor,
    /// The first PSN that has never been sent.
    frontier: Psn,
    /// READ and atomic requests between `acked` and `next`.
    fetches: u8,
    /// Local requests that have been carried out, which going back must not repeat. It wraps.
    locals: u32,
    /// The request that failed, and how.
    failure: Option<(u32, Status)>,
    window: Window,
    retry: Retry,
    /// Where and when an ACK was last asked for.
    asked: (Cursor, Instant),
    /// Packets to send once more, out of turn, to make the responder say where it stands.
    probes: [Option<Cursor>; 2],
    /// The peer is silent or has no receive: keep one packet in flight until it takes one.
    cautious: bool,
    /// Send nothing until then, because the peer has no receive.
    paused_until: Option<Instant>,
    /// After going back for a lost response: the latest PSN among the responses that overtook it.
    overtaken_by: Option<Psn>,
}

impl Requester {
    pub fn new(parameters: &Parameters, first_work: u32) -> Self {
        let start = Cursor { index: first_work, ..Cursor::default() };
        Self {
            retired: first_work,
            acked: start,
            next: start,
            frontier: start.psn,
            fetches: 0,
            locals: 0,
            failure: None,
            window: Window::new(parameters.capacity.packets),
            retry: Retry::default(),
            asked: (start, Instant::ZERO),
            probes: [None; 2],
            cautious: false,
            paused_until: None,
            overtaken_by: None,
        }
    }

    pub fn start(&mut self, first: Psn) {
        self.acked.psn = first;
        (self.next, self.asked.0, self.frontier) = (self.acked, self.acked, first);
    }

    /// Goes on after the requests that were flushed, with the next PSN.
    pub fn resume(&mut self) {
        (self.acked.offset, self.failure) = (0, None);
        self.next = self.acked;
    }

    #[inline]
    pub fn in_flight(&self) -> InFlight {
        self.next.since(&self.acked)
    }

    pub fn acknowledged(&self) -> Psn {
        self.acked.psn
    }

    pub fn round_trip(&self) -> Interval {
        self.retry.smoothed_rtt
    }

    pub fn holdup(&self) -> Holdup {
        self.retry.rebuff().unwrap_or(if self.awaits_answer() { Holdup::Unanswered } else { Holdup::Unsent })
    }

    #[cold]
    fn fail(&mut self, common: &mut Common, index: u32, status: Status) {
        self.failure = Some((index, status));
        common.failure.get_or_insert(Failure::Request(status));
        let is_reliable = common.parameters.qp_type == QpType::Rc;
        common.state = if is_reliable { QpState::Error } else { QpState::SendQueueError };
    }

    /// Retires what is acknowledged and, in an error state, all the rest. Returns false if it must wait for room.
    #[inline(always)]
    pub fn complete(&mut self, common: &Common, host: &mut impl Queues) -> bool {
        let has_failed = matches!(common.state, QpState::SendQueueError | QpState::Error);
        while self.retired != self.acked.index || has_failed {
            self.retired = host.retire_unsignaled(self.acked.index);
            if self.retired == self.acked.index && !has_failed {
                break;
            }
            let Some(work) = host.work(self.retired) else { break };
            let succeeded = self.retired != self.acked.index;
            let status = match self.failure {
                _ if succeeded => Status::SUCCESS,
                Some((index, status)) if index == self.retired => status,
                _ => Status::FLUSHED,
            };
            if !host.retire_work(&completion(&work, status, common.parameters.qpn)) {
                return false;
            }
            self.retired = self.retired.wrapping_add(1);
            if !succeeded {
                self.failure.take_if(|(index, _)| *index == self.acked.index);
                self.acked.index = self.retired;
            }
        }
        true
    }
}

#[inline]
fn completion(work: &Work, status: Status, qpn: u32) -> Completion {
    let kind = match work.op {
        Op::WRITE | Op::WRITE_WITH_IMMEDIATE => CompletionKind::WRITE,
        Op::READ => CompletionKind::READ,
        Op::COMPARE_SWAP => CompletionKind::COMPARE_SWAP,
        Op::FETCH_ADD => CompletionKind::FETCH_ADD,
        Op::BIND_WINDOW => CompletionKind::BIND_WINDOW,
        Op::LOCAL_INVALIDATE => CompletionKind::LOCAL_INVALIDATE,
        Op::ATOMIC_WRITE => CompletionKind::ATOMIC_WRITE,
        _ => CompletionKind::SEND,
    };
    let length = if status == Status::SUCCESS { work.length } else { 0 };
    Completion { id: work.id, status, kind, length, qpn, ..Completion::default() }
}
