//! Bringing turns and timers to the queue pairs that they concern, and drawing the consequences.

use alloc::boxed::Box;
use alloc::collections::{BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::mem::{replace, take};
use core::net::IpAddr;
use core::sync::atomic::{Ordering, fence};

use super::Settings;
use super::context::Context;
use super::framing::Channels;
use super::liveness::Liveness;
use super::management::Management;
use super::numbering::TABLE_LEN;
use super::pair::{Pair, Waiting};
use super::peers::Peers;
use super::resources::Resources;
use super::rings::RingBacklog;
use super::wheel::Wheel;
use crate::link::Link;
use crate::time::Instant;
use crate::transport::{Blocked, InFlight};
use crate::types::{Counters, QpState};

pub struct Scheduler {
    pub resources: Resources,
    pub(super) settings: Settings,
    pub(super) pairs: Box<[Option<Box<Pair>>; TABLE_LEN as usize]>,
    pub(super) peers: Peers,
    /// Peers that have lost their last queue pair.
    pub(super) idle_peers: BTreeSet<u32>,
    /// Multicast groups, each with the index of a queue pair that is attached to it.
    pub(super) groups: BTreeSet<(IpAddr, u32)>,
    pub(super) channels: Channels,
    pub(super) ring_backlog: RingBacklog,
    pub(super) liveness: Liveness,
    pub(super) management: Option<Management>,
    /// For each queue pair, and after those for each peer.
    pub(super) timers: Wheel,
    /// Queue pairs that are due a turn. Like the next two, it has room for all of them.
    pub(super) active: VecDeque<u32>,
    /// Queue pairs that have only an ACK to send.
    pub(super) owing: Vec<u32>,
    /// Queue pairs that wait for room in a completion queue.
    pub(super) stalled: VecDeque<u32>,
    /// What belongs to no queue pair, or to one that is gone.
    pub(super) counters: Counters,
    /// Indices are given out in turn, so that a number is not reused soon.
    pub(super) last_index: u32,
    /// The queue pair that the current run of packets is for.
    pub(super) receiving: Option<u32>,
    link_full: bool,
}

impl Scheduler {
    pub(super) fn new(settings: Settings, resources: Resources, [device, first_index]: [u64; 2]) -> Self {
        Self {
            resources,
            settings,
            pairs: (0..TABLE_LEN)
                .map(|_| None)
                .collect::<Box<[_]>>()
                .try_into()
                .unwrap_or_else(|_| unreachable!()),
            peers: Peers::default(),
            idle_peers: BTreeSet::new(),
            groups: BTreeSet::new(),
            channels: Channels::new(&settings, device),
            liveness: Liveness::new(settings.patience),
            ring_backlog: RingBacklog::default(),
            management: None,
            timers: Wheel::new(TABLE_LEN),
            active: VecDeque::with_capacity(TABLE_LEN as usize),
            owing: Vec::with_capacity(TABLE_LEN as usize),
            stalled: VecDeque::with_capacity(TABLE_LEN as usize),
            counters: Counters::default(),
            // A restarted process then does not get the packets that were meant for its predecessor.
            last_index: first_index as u32 % TABLE_LEN,
            receiving: None,
            link_full: false,
        }
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        !self.active.is_empty() || self.has_channel_work()
    }

    #[inline]
    pub(super) fn owes_acks(&self) -> bool {
        !self.owing.is_empty()
    }

    /// Whether a round has anything to do even if nothing arrives.
    #[inline(always)]
    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.timers.is_due(now) || self.liveness.deadline() <= now || self.owes_acks() || self.has_stalled()
    }

    #[inline(always)]
    pub(super) fn has_stalled(&self) -> bool {
        !self.stalled.is_empty()
    }

    #[inline]
    pub(super) fn is_link_full(&self) -> bool {
        self.link_full
    }

    /// Puts a queue pair in line for a turn. It may have been destroyed since it was marked.
    #[inline]
    pub(super) fn activate(&mut self, index: u32) {
        let Some(pair) = self.pairs[index as usize].as_deref_mut() else { return };
        if let Some(membership) =
            pair.membership.as_mut().filter(|it| pair.transport.is_framed() && !it.is_on_ring)
        {
            let peer = &mut self.peers.table[membership.peer as usize];
            peer.wait(&mut self.peers.neighbours, index, membership, Waiting::Fresh);
            self.channels.list(membership.peer, peer);
            // Its requests are flushed even while the channel has no room.
            if pair.transport.state() != QpState::Error {
                return;
            }
        }
        if !replace(&mut pair.listed.active, true) {
            self.active.push_back(index);
        }
    }

    /// Gives a turn to those that owe an ACK. With `hurry`, that includes ACKs which nobody asked for.
    #[inline]
    pub(super) fn release_acks(&mut self, hurry: bool) {
        while let Some(index) = self.owing.pop() {
            let Some(pair) = self.pairs[index as usize].as_deref_mut() else { continue };
            pair.listed.owing = false;
            if hurry {
                pair.transport.hurry();
            }
            if pair.transport.owes_ack() {
                self.activate(index);
            }
        }
    }

    /// Lets the queue pairs that found a completion queue full try again.
    #[inline]
    pub(super) fn wake_stalled(&mut self, now: Instant) {
        for _ in 0..self.stalled.len() {
            let Some(index) = self.stalled.pop_front() else { break };
            if let Some(pair) = &mut self.pairs[index as usize] {
                pair.listed.stalled = false;
            }
            self.settle(index, now);
        }
    }

    /// Gives one turn on the link to each active queue pair, and to those that their turns make room for.
    #[inline]
    pub(super) fn take_turns(&mut self, link: &mut impl Link, now: Instant) {
        let mut come_back = 0;
        self.link_full = false;
        while self.active.len() > come_back && !self.link_full {
            let Some(index) = self.active.pop_front() else { break };
            let Some(pair) = self.pairs[index as usize].as_deref_mut() else { continue };
            pair.listed.active = false;
            if pair.membership.as_ref().is_some_and(|membership| membership.is_on_ring) {
                self.join_ring(index, link, now);
            } else if !pair.transport.is_framed() {
                let mut member =
                    pair.membership.as_mut().map(|it| (&mut self.peers.table[it.peer as usize], it));
                let allowance = match &mut member {
                    Some((peer, _)) => peer.credit.begin_turn(index, peer.has_waiting()),
                    None => InFlight::default(),
                };
                let mut host =
                    Context { ends: &mut pair.ends, resources: &mut self.resources, io: &mut *link };
                match (pair.transport.transmit(&mut host, allowance, now), member) {
                    (Blocked::Allowance, Some((peer, membership))) => {
                        peer.wait(&mut self.peers.neighbours, index, membership, Waiting::Backlogged)
                    }
                    (Blocked::Idle | Blocked::Allowance, _) => {}
                    (blocked @ (Blocked::Turn | Blocked::Link), _) => {
                        (come_back, self.link_full) = (come_back + 1, blocked == Blocked::Link);
                        self.activate(index);
                    }
                }
            }
            self.settle(index, now);
        }
    }

    #[inline]
    pub(super) fn end_burst(&mut self, now: Instant) {
        if let Some(index) = self.receiving.take() {
            let pair = self.pairs[index as usize].as_ref().filter(|pair| !pair.transport.is_framed());
            if let Some(membership) = pair.and_then(|pair| pair.membership.as_ref()) {
                self.peers.table[membership.peer as usize].credit.on_answer(now);
            }
            self.review(index, now);
        }
    }

    #[inline]
    pub(super) fn fire_timers(&mut self, link: &mut impl Link, now: Instant) {
        while let Some(index) = self.timers.pop_due(now) {
            match index.checked_sub(TABLE_LEN) {
                Some(key) => self.expire_channel(key, now),
                None => self.expire_pair(index, now),
            }
        }
        if self.liveness.deadline() <= now {
            self.check_peers(link, now);
        }
    }

    fn expire_pair(&mut self, index: u32, now: Instant) {
        let Some(pair) = self.pairs[index as usize].as_deref_mut() else { return };
        if let Some(it) = pair.membership.as_ref().filter(|_| !pair.transport.is_framed())
            && self.peers.table[it.peer as usize].credit.is_queued(&it.share, it.waiting.is_some(), now)
        {
            pair.transport.excuse_silence(now);
        }
        // The last of the patience is left for the retries.
        let channel =
            pair.membership.as_ref().and_then(|it| self.peers.table[it.peer as usize].channel.as_ref());
        let interrupted_at = channel.and_then(|channel| channel.interrupted_at());
        pair.transport
            .set_patient(interrupted_at.is_some_and(|at| now - at < self.settings.patience * 7 / 8));
        pair.transport
            .expire(&mut Context { ends: &mut pair.ends, resources: &mut self.resources, io: () }, now);
        let is_unanswered = pair.transport.awaits_answer() && !pair.transport.is_framed();
        if let Some(key) =
            pair.membership.as_ref().map(|membership| membership.peer).filter(|_| is_unanswered)
        {
            self.insist(key, now);
        }
        // An ACK whose delay is over must not wait for a reply as well.
        self.review(index, now);
        self.release_acks(false);
    }

    /// Settles a queue pair that a packet or a timer has changed, and gives it a turn if it needs one.
    pub(super) fn review(&mut self, index: u32, now: Instant) {
        self.settle(index, now);
        let Some(pair) = self.pairs[index as usize].as_deref_mut() else { return };
        let transport = &mut pair.transport;
        if (transport.owes_ack() || transport.delays_ack_of_receive())
            && !replace(&mut pair.listed.owing, true)
        {
            self.owing.push(index);
        }
        if transport.wants_to_send(&mut Context {
            ends: &mut pair.ends,
            resources: &mut self.resources,
            io: (),
        }) {
            self.activate(index);
        }
    }

    /// Draws the consequences of whatever a queue pair has just done: completions, timer and room at its peer.
    pub(super) fn settle(&mut self, index: u32, now: Instant) {
        let Some(pair) = self.pairs[index as usize].as_deref_mut() else { return };
        let mut has_failed = false;
        if pair.transport.state() == QpState::Error {
            // See `post_recv`.
            has_failed =
                pair.published_state.swap(QpState::Error as u8, Ordering::Relaxed) != QpState::Error as u8;
            fence(Ordering::SeqCst);
        }
        let mut host = Context { ends: &mut pair.ends, resources: &mut self.resources, io: () };
        if !pair.transport.complete(&mut host) && !replace(&mut pair.listed.stalled, true) {
            self.stalled.push_back(index);
        }
        self.timers.fire_by(index, pair.transport.deadline(), now);
        let Some(membership) = &mut pair.membership else { return };
        if !pair.transport.is_framed() {
            let (key, peer) = (membership.peer, &mut self.peers.table[membership.peer as usize]);
            peer.credit.update(&mut membership.share, pair.transport.in_flight());
            if peer.has_waiting() {
                self.call_next(key);
            }
        } else if has_failed {
            membership.must_tell_closed = true;
            self.activate(index);
        }
    }

    /// Gives its turn to a queue pair that has been waiting for credit, if there is enough now.
    pub(super) fn call_next(&mut self, key: u32) {
        let peer = &mut self.peers.table[key as usize];
        let next = peer.credit.has_quantum().then(|| peer.call_next(&mut self.peers.neighbours, false));
        let Some(index) = next.flatten() else { return };
        peer.credit.called = Some(index);
        if let Some(membership) =
            self.pairs[index as usize].as_mut().and_then(|pair| pair.membership.as_mut())
        {
            membership.waiting = None;
        }
        self.activate(index);
    }

    /// Takes a queue pair off the lists that are not its peer's. They are empty but for moments, or a stall.
    pub(super) fn unlist(&mut self, index: u32) {
        let Some(pair) = self.pairs[index as usize].as_deref_mut() else { return };
        let listed = take(&mut pair.listed);
        if listed.active {
            self.active.retain(|&other| other != index);
        }
        if listed.owing {
            self.owing.retain(|&other| other != index);
        }
        if listed.stalled {
            self.stalled.retain(|&other| other != index);
        }
        self.timers.cancel(index);
    }
}
