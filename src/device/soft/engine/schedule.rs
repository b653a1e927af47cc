//! Bringing packets, turns and timers to the queue pairs that they concern.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::context::{Context, Incoming};
use super::pair::Pair;
use super::peers::Peers;
use super::resources::Resources;
use crate::device::signal::Signal;
use crate::device::soft::numbering::{self, TABLE_LEN};
use crate::device::soft::summons::Summons;
use crate::link::{Link, Origin};
use crate::memory::Span;
use crate::transport::{Arrival, Blocked, Load, Wheel};
use crate::types::{Counters, QpState};
use crate::wire::ip::ECN_MASK;
use crate::wire::{BTH_LEN, Headers, MAX_HEADERS_LEN, Opcode, ROCE_PORT};

pub struct Core {
    pub resources: Resources,
    pub summons: Arc<Summons>,
    pub(super) pairs: Box<[Option<Box<Pair>>]>,
    pub(super) peers: Peers,
    pub(super) timers: Wheel,
    /// Queue pairs that are due a turn. Like `stalled`, it has room for all of them.
    pub(super) active: VecDeque<u32>,
    /// Queue pairs that wait for room in a completion queue.
    pub(super) stalled: VecDeque<u32>,
    /// What belongs to no queue pair, or to one that is gone.
    pub(super) counters: Counters,
    pub(super) local: SocketAddr,
    /// Indices are given out in turn, so that a number is not reused soon.
    pub(super) last_index: u32,
    /// Some active queue pair has more than an ACK to send.
    urgent: bool,
    link_full: bool,
    /// The queue pair that the current run of packets is for.
    receiving: Option<u32>,
}

impl Core {
    pub fn new(local: SocketAddr, capacity: Load, event_signal: Arc<Signal>) -> Self {
        Self {
            resources: Resources::new(event_signal),
            summons: Arc::default(),
            pairs: (0..TABLE_LEN).map(|_| None).collect(),
            peers: Peers::new(capacity),
            timers: Wheel::new(TABLE_LEN),
            active: VecDeque::with_capacity(TABLE_LEN as usize),
            stalled: VecDeque::with_capacity(TABLE_LEN as usize),
            counters: Counters::default(),
            local,
            // A restarted process then does not get the packets that were meant for its predecessor.
            last_index: std::process::id() % TABLE_LEN,
            urgent: false,
            link_full: false,
            receiving: None,
        }
    }

    #[inline]
    pub fn has_active(&self) -> bool {
        !self.active.is_empty()
    }

    #[inline]
    pub fn is_urgent(&self) -> bool {
        self.urgent
    }

    #[inline]
    pub fn is_link_full(&self) -> bool {
        self.link_full
    }

    #[inline]
    pub fn next_timer(&self) -> u64 {
        self.timers.next_deadline()
    }

    /// Puts a queue pair in line for a turn. It may have been destroyed since it was marked.
    #[inline]
    pub fn activate(&mut self, index: u32) {
        if self.pairs[index as usize]
            .as_mut()
            .is_some_and(|pair| !std::mem::replace(&mut pair.standing.active, true))
        {
            self.active.push_back(index);
        }
    }

    /// Lets the queue pairs that found a completion queue full try again.
    #[inline]
    pub fn wake_stalled(&mut self) {
        while let Some(index) = self.stalled.pop_front() {
            if let Some(pair) = &mut self.pairs[index as usize] {
                pair.standing.stalled = false;
            }
            self.activate(index);
        }
    }

    /// Gives one turn to each active queue pair, and to those that their turns make room for.
    #[inline]
    pub fn take_turns(&mut self, link: &mut impl Link, now: u64) {
        let mut come_back = 0;
        self.link_full = false;
        while self.active.len() > come_back && !self.link_full {
            let Some(index) = self.active.pop_front() else { break };
            let Some(pair) = self.pairs[index as usize].as_deref_mut() else { continue };
            pair.standing.active = false;
            let allowance =
                pair.standing.share.as_mut().map_or(Load::default(), |share| self.peers.begin_turn(share));
            let mut host = Context { ends: &mut pair.ends, resources: &mut self.resources, io: &mut *link };
            match (pair.transport.transmit(&mut host, allowance, now), &mut pair.standing.share) {
                (Blocked::Allowance, Some(share)) => self.peers.wait(index, share),
                (Blocked::Idle | Blocked::Allowance, _) => {}
                (blocked @ (Blocked::Turn | Blocked::Link), _) => {
                    (come_back, self.link_full) = (come_back + 1, blocked == Blocked::Link);
                    self.activate(index);
                }
            }
            self.settle(index, now);
        }
        self.urgent = false;
    }

    /// Takes in a packet whose ICRC is right. [`Self::end_burst`] must follow the last one.
    #[inline(never)]
    pub fn receive(&mut self, origin: &Origin, packet: Span<'_>, now: u64) {
        let Some((headers, payload_len)) = parse(packet) else {
            self.counters.dropped_malformed += 1;
            return;
        };
        let index = numbering::index_of(headers.bth.dest_qp);
        if self.receiving != Some(index) {
            self.end_burst(now);
        }
        let Some(pair) =
            self.pairs[index as usize].as_deref_mut().filter(|pair| pair.ends.qpn == headers.bth.dest_qp)
        else {
            self.counters.dropped_unknown_qp += 1;
            if headers.bth.dest_qp == numbering::MANAGEMENT {
                self.summons.call();
            }
            return;
        };
        if pair.ends.path.as_ref().is_some_and(|path| !comes_from(&path.route.peer, &origin.source)) {
            pair.transport.counters().dropped_wrong_source += 1;
            return;
        }
        let payload = packet.part(headers.bth.opcode.headers_len(), payload_len);
        let io = Incoming { payload, origin, local: &self.local, packet_len: packet.len() };
        let congested = origin.traffic_class & ECN_MASK == ECN_MASK;
        let arrival = Arrival { headers: &headers, payload_len: payload_len as u32, congested };
        pair.transport.receive(
            &mut Context { ends: &mut pair.ends, resources: &mut self.resources, io },
            arrival,
            now,
        );
        self.receiving = Some(index);
    }

    #[inline]
    pub fn end_burst(&mut self, now: u64) {
        if let Some(index) = self.receiving.take() {
            self.review(index, now);
        }
    }

    #[inline]
    pub fn fire_timers(&mut self, now: u64) {
        while let Some(index) = self.timers.pop_due(now) {
            if let Some(pair) = self.pairs[index as usize].as_deref_mut() {
                pair.transport.expire(
                    &mut Context { ends: &mut pair.ends, resources: &mut self.resources, io: () },
                    now,
                );
                self.review(index, now);
            }
        }
    }

    /// Settles a queue pair that a packet or a timer has changed, and gives it a turn if it needs one.
    fn review(&mut self, index: u32, now: u64) {
        self.settle(index, now);
        let Some(pair) = self.pairs[index as usize].as_deref_mut() else { return };
        let urgent = pair.transport.wants_to_send(&mut Context {
            ends: &mut pair.ends,
            resources: &mut self.resources,
            io: (),
        });
        if urgent || pair.transport.owes_ack() {
            self.urgent |= urgent;
            self.activate(index);
        }
    }

    /// Draws the consequences of whatever a queue pair has just done: completions, timer and room at its peer.
    fn settle(&mut self, index: u32, now: u64) {
        let Some(pair) = self.pairs[index as usize].as_deref_mut() else { return };
        if pair.transport.state() == QpState::Error {
            // See `post_recv`.
            pair.published_state.store(QpState::Error as u8, Ordering::Relaxed);
            fence(Ordering::SeqCst);
        }
        let mut host = Context { ends: &mut pair.ends, resources: &mut self.resources, io: () };
        if !pair.transport.complete(&mut host) && !std::mem::replace(&mut pair.standing.stalled, true) {
            self.stalled.push_back(index);
        }
        self.timers.fire_by(index, pair.transport.deadline(), now);
        let in_flight = pair.transport.in_flight();
        let called = pair.standing.share.as_mut().and_then(|share| self.peers.update(share, in_flight));
        self.grant(called);
    }

    /// Gives its turn to a queue pair that has been waiting for room at its peer.
    #[inline]
    pub(super) fn grant(&mut self, called: Option<u32>) {
        let Some(index) = called else { return };
        if let Some(share) = self.pairs[index as usize].as_mut().and_then(|pair| pair.standing.share.as_mut())
        {
            (share.waiting, share.granted, self.urgent) = (false, true, true);
        }
        self.activate(index);
    }
}

/// The headers are copied before they are read, because a peer can change a shared ring at any time.
#[inline(always)]
fn parse(packet: Span<'_>) -> Option<(Headers, usize)> {
    let bth = packet.first_words::<{ BTH_LEN / 4 }>()?;
    if Opcode::new(bth[0][0])?.headers_len() == BTH_LEN {
        return Headers::parse(bth.as_flattened(), packet.len()).ok();
    }
    Headers::parse(packet.copy_start(&mut [0; MAX_HEADERS_LEN]), packet.len()).ok()
}

/// NICs send from any port, to spread flows over paths. Only an adverb device on a later port sends from its own.
#[inline]
fn comes_from(peer: &SocketAddr, source: &SocketAddr) -> bool {
    let same_host = match (peer, source) {
        (SocketAddr::V4(peer), SocketAddr::V4(source)) => peer.ip() == source.ip(),
        (SocketAddr::V6(peer), SocketAddr::V6(source)) => peer.ip() == source.ip(),
        _ => false,
    };
    same_host && (peer.port() == ROCE_PORT || peer.port() == source.port())
}
