//! Queue pairs whose frames go straight into a ring in shared memory, which is all the channel that they need.

use alloc::vec::Vec;
use core::mem::{replace, take};

use super::Scheduler;
use super::context::{Context, Ring};
use super::pair::{Pair, Waiting};
use super::peers::BULK_BYTES;
use crate::link::{Carrier, Link, Origin, Route};
use crate::memory::Span;
use crate::time::{Instant, Interval};
use crate::transport::{Blocked, InFlight};
use crate::wire::channel::{Frame, SEND_ONLY, Stamp};
use crate::wire::{BTH_LEN, MAX_HEADERS_LEN, Opcode};

const ACKNOWLEDGE: u8 = Opcode::ACKNOWLEDGE.code();
const WRITE_ONLY: u8 = Opcode::WRITE_ONLY.code();

/// What one queue pair may put into a ring before others get their turn.
const TURN_BYTES: usize = 64 * 1024;
/// Turns for one peer in a round: as much as the default ring holds.
const MOST_TURNS: usize = 16;
/// `Closed` frames that can wait for room in a ring.
const MAX_BOUNCES: usize = 1024;
/// Nothing tells a writer that a full ring has room again, so a sleeping one looks. A reader that is running
/// empties a ring in about the first of these times, and one that is stopped should cost little.
const FIRST_LOOK: Interval = Interval::micros(20);
const MOST_DOUBLINGS: u8 = 7;

/// What waits for room in a device's rings.
pub struct RingBacklog {
    /// Peers with queue pairs in line. It has room for all of them.
    peers: Vec<u32>,
    /// Where to say that which queue pair takes no requests.
    bounces: Vec<(Route, u32)>,
    /// When a ring last took something of it.
    moved_at: Instant,
}

impl Default for RingBacklog {
    fn default() -> Self {
        Self { peers: Vec::new(), bounces: Vec::with_capacity(MAX_BOUNCES), moved_at: Instant::ZERO }
    }
}

impl RingBacklog {
    pub fn reserve(&mut self, peers: usize) {
        self.peers.reserve(peers.saturating_sub(self.peers.len()));
    }

    pub fn unlist(&mut self, key: u32) {
        self.peers.retain(|&other| other != key);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.peers.is_empty() && self.bounces.is_empty()
    }

    /// When to try again: the longer nothing has moved, the later.
    pub fn next_look(&self, now: Instant) -> Instant {
        now + ((now - self.moved_at) / 2).clamp(FIRST_LOOK, FIRST_LOOK << MOST_DOUBLINGS)
    }

    #[cold]
    pub fn bounce(&mut self, route: Route, qpn: u32) {
        if self.bounces.last() != Some(&(route, qpn)) && self.bounces.len() < MAX_BOUNCES {
            self.bounces.push((route, qpn));
        }
    }
}

/// Whether a queue pair is connected to the device that a frame came from.
#[inline(always)]
fn is_across(pair: &Pair, origin: &Origin) -> bool {
    pair.ends.path.as_ref().is_some_and(|path| path.route.next_hop == origin.next_hop)
}

/// The way back to where a frame came from.
fn way_back(origin: &Origin) -> Route {
    let Origin { source: peer, destination: source, next_hop, .. } = *origin;
    Route { peer, source, mtu: 0, datagram: 0, carrier: Carrier::FramedRing, next_hop }
}

impl Scheduler {
    /// Puts the only new request of the queue pair at `index` into its ring, with no turn. Nothing else may be
    /// waiting for a ring. Returns false if it takes a turn after all.
    #[inline(always)]
    pub(super) fn send_lone(&mut self, index: u32, link: &mut impl Link, now: Instant) -> bool {
        let Some(pair) = self.pairs[index as usize].as_deref_mut() else { return false };
        let Some(membership) = pair.membership.as_mut().filter(|it| it.is_heard) else { return false };
        membership.was_bulk = false;
        let stamp = Stamp::new(pair.ends.qpn, pair.transport.parameters().mtu);
        let io = Ring { link, stamp, room: TURN_BYTES, is_full: false };
        pair.transport
            .transmit_lone(&mut Context { ends: &mut pair.ends, resources: &mut self.resources, io }, now)
    }

    /// Gives a turn to a queue pair that has something to send, unless others to its peer are waiting for one.
    #[inline(always)]
    pub(super) fn join_ring(&mut self, index: u32, link: &mut impl Link, now: Instant) {
        if !self.ring_backlog.peers.is_empty()
            && let Some(membership) =
                self.pairs[index as usize].as_mut().and_then(|pair| pair.membership.as_mut())
            && let peer = &mut self.peers.table[membership.peer as usize]
            && peer.has_waiting()
        {
            return peer.wait(&mut self.peers.neighbours, index, membership, Waiting::Fresh);
        }
        self.take_ring_turn(index, link, now);
    }

    /// Returns false if the ring is full. The queue pair is then, or if it has more to send, in its peer's line.
    #[inline(always)]
    pub(super) fn take_ring_turn(&mut self, index: u32, link: &mut impl Link, now: Instant) -> bool {
        let Some(pair) = self.pairs[index as usize].as_deref_mut() else { return true };
        let (Some(membership), Some(path)) = (&mut pair.membership, &pair.ends.path) else { return true };
        if !membership.is_heard {
            membership.is_heard = link.hears(&path.route);
            if !membership.is_heard {
                // The peer has connected nothing to us, and has no ring in which to say so.
                self.on_ignored(index, now);
                return true;
            }
        }
        let stamp = Stamp::new(pair.ends.qpn, pair.transport.parameters().mtu);
        let io = Ring { link, stamp, room: TURN_BYTES, is_full: false };
        let mut host = Context { ends: &mut pair.ends, resources: &mut self.resources, io };
        let blocked = pair.transport.transmit(&mut host, InFlight::UNLIMITED, now);
        let Ring { room, is_full, .. } = host.io;
        membership.was_bulk = TURN_BYTES - room >= BULK_BYTES;
        if blocked != Blocked::Idle {
            let (key, peer) = (membership.peer, &mut self.peers.table[membership.peer as usize]);
            if is_full && room > TURN_BYTES / 2 {
                peer.wait_first(&mut self.peers.neighbours, index, membership);
            } else {
                peer.wait(&mut self.peers.neighbours, index, membership, Waiting::Backlogged);
            }
            if !replace(&mut peer.is_listed, true) {
                self.ring_backlog.peers.push(key);
            }
            if room < TURN_BYTES {
                self.ring_backlog.moved_at = now;
            }
        } else if take(&mut membership.must_tell_closed) {
            pair.ends.path.iter().for_each(|path| self.ring_backlog.bounce(path.route, pair.ends.qpn));
        }
        !is_full
    }

    /// Gives turns to those who wait, until their rings are full.
    pub(super) fn serve_rings(&mut self, link: &mut impl Link, now: Instant) {
        self.ring_backlog.bounces.retain(|(route, qpn)| {
            !link.send_frame(route, BTH_LEN, |frame| _ = Frame::Closed(*qpn).write(frame))
        });
        for at in (0..self.ring_backlog.peers.len()).rev() {
            let key = self.ring_backlog.peers[at];
            // A reader that keeps up must not keep this round from ending.
            for _ in 0..MOST_TURNS {
                let peer = &mut self.peers.table[key as usize];
                let Some(index) = peer.call_next(&mut self.peers.neighbours, false) else { break };
                let membership =
                    self.pairs[index as usize].as_mut().and_then(|pair| pair.membership.as_mut());
                membership.into_iter().for_each(|membership| membership.waiting = None);
                let has_room = self.take_ring_turn(index, link, now);
                self.settle(index, now);
                if !has_room {
                    break;
                }
            }
            let peer = &mut self.peers.table[key as usize];
            peer.is_listed = peer.has_waiting();
            if !peer.is_listed {
                self.ring_backlog.peers.swap_remove(at);
            }
        }
    }

    /// The headers are copied before they are read, because the peer can change the ring at any time.
    #[inline(always)]
    pub(super) fn on_ring_frame(&mut self, origin: &Origin, bytes: Span<'_>, now: Instant) {
        let is_taken = match bytes.first_words::<{ BTH_LEN / 4 }>() {
            Some([[SEND_ONLY, flags, high, low], destination, sequence]) => {
                let bth = [[SEND_ONLY, flags, high, low], destination, sequence];
                let head = bth.as_flattened();
                match Frame::parse(head) {
                    Some(Frame::Packets(headers, length)) if BTH_LEN + length == bytes.len() => {
                        let (stamp, payload) = (Stamp::read(head), bytes.part(BTH_LEN, length));
                        self.on_plain_frame(
                            origin,
                            &headers,
                            stamp,
                            payload,
                            |pair| is_across(pair, origin),
                            now,
                        )
                    }
                    _ => false,
                }
            }
            _ => false,
        };
        if !is_taken {
            self.on_other_ring_frame(origin, bytes, now);
        }
    }

    #[inline(never)]
    fn on_other_ring_frame(&mut self, origin: &Origin, bytes: Span<'_>, now: Instant) {
        // These two are the rest of this function with what it knows folded in.
        if let Some(words @ [[ACKNOWLEDGE, ..], ..]) =
            bytes.first_words::<{ Opcode::ACKNOWLEDGE.headers_len() / 4 }>()
        {
            return self.take_ring_frame(origin, words.as_flattened(), bytes, now);
        }
        if let Some(words @ [[WRITE_ONLY, ..], ..]) =
            bytes.first_words::<{ Opcode::WRITE_ONLY.headers_len() / 4 }>()
        {
            return self.take_ring_frame(origin, words.as_flattened(), bytes, now);
        }
        let mut buffer = [0; MAX_HEADERS_LEN];
        let start = bytes.copy_start(&mut buffer);
        match start.first().and_then(|&opcode| start.get(..Frame::headers_len(opcode)?)) {
            Some(head) => self.take_ring_frame(origin, head, bytes, now),
            None => self.on_damaged_ring(origin, now),
        }
    }

    #[inline(always)]
    fn take_ring_frame(&mut self, origin: &Origin, head: &[u8], bytes: Span<'_>, now: Instant) {
        let length = head.len();
        match Frame::parse(head) {
            Some(Frame::Packets(headers, payload_len)) if length + payload_len == bytes.len() => {
                if !self.on_frame(
                    origin,
                    &headers,
                    Stamp::read(head),
                    bytes.part(length, payload_len),
                    |pair| is_across(pair, origin),
                    now,
                ) {
                    self.ring_backlog.bounce(way_back(origin), headers.bth.dest_qp);
                }
            }
            Some(Frame::Closed(qpn)) => self
                .peers
                .find_by(&way_back(origin))
                .into_iter()
                .for_each(|key| self.on_closed(key, qpn, now)),
            _ => self.on_damaged_ring(origin, now),
        }
    }

    /// Nothing would send again what the frame should have been.
    #[cold]
    fn on_damaged_ring(&mut self, origin: &Origin, now: Instant) {
        self.counters.dropped_malformed += 1;
        self.on_ring_gone(origin, false, now);
    }

    #[cold]
    pub(super) fn on_ring_gone(&mut self, origin: &Origin, is_orderly: bool, now: Instant) {
        let Some(key) = self.peers.find_by(&way_back(origin)) else { return };
        if !is_orderly {
            return self.fail_members(key, Instant::NEVER, now);
        }
        self.end_burst(now);
        let mut cursor = (0, 0);
        while let Some((_, index)) = self.peers.next_member(key, &mut cursor) {
            let membership = self.pairs[index as usize].as_mut().and_then(|pair| pair.membership.as_mut());
            membership.into_iter().for_each(|membership| membership.is_heard = false);
            self.on_ignored(index, now);
        }
    }
}
