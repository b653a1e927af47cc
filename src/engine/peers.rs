//! The devices that RC queue pairs are connected to, each with its route, its wire and its waiting queue pairs.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use core::net::{IpAddr, SocketAddr};

use slab::Slab;

use super::credit::PeerCredit;
use super::line::{Line, Neighbours};
use super::pair::{Membership, Path, Waiting};
use crate::channel::Channel;
use crate::link::{Carrier, Lane, Route};
use crate::transport::InFlight;
use crate::wire::{ROCE_PORT, ports};

/// Source ports toward one peer. Switches seldom have more equal paths between two hosts.
pub const MAX_LANES: usize = 4;
/// A turn with this many bytes is no request or reply, but part of a transfer.
pub const BULK_BYTES: usize = 16 * 1024;

pub struct Peer {
    /// Its traffic class is that of the queue pair that sent last.
    pub path: Path,
    /// If it may be an adverb device.
    pub channel: Option<Box<Channel>>,
    pub members: u32,
    pub credit: PeerCredit,
    /// Queue pairs that have just been posted to, and those that have more to send after a turn.
    fresh: Line,
    backlogged: Line,
    fresh_went_last: bool,
    pub lanes: [Lane; MAX_LANES],
    pub lane_count: u8,
    pub next_lane: u8,
    /// The queue pair that sent last. Lanes take turns only while queue pairs do.
    pub last_sender: u32,
    /// It is on the scheduler's list of channels to serve, or of full rings.
    pub is_listed: bool,
    /// Keepalive periods in which it was not heard.
    pub silent_periods: u32,
    /// The last period in which it was counted among those that share our buffer.
    pub counted_in: u32,
}

impl Peer {
    pub fn new(path: Path, capacity: InFlight) -> Self {
        Self {
            path,
            channel: None,
            members: 0,
            credit: PeerCredit::new(capacity),
            fresh: Line::default(),
            backlogged: Line::default(),
            fresh_went_last: false,
            lanes: [Lane::SHARED; MAX_LANES],
            lane_count: 0,
            next_lane: 0,
            last_sender: 0,
            is_listed: false,
            silent_periods: 0,
            counted_in: u32::MAX,
        }
    }

    #[inline]
    pub fn has_waiting(&self) -> bool {
        !self.fresh.is_empty() || !self.backlogged.is_empty()
    }

    #[inline]
    pub fn has_fresh(&self) -> bool {
        !self.fresh.is_empty()
    }

    #[inline]
    pub fn wait(
        &mut self,
        neighbours: &mut Neighbours,
        index: u32,
        membership: &mut Membership,
        how: Waiting,
    ) {
        if membership.waiting.is_none() {
            // Or a few that post one large message at a time would get half of the link, beside any number.
            let how =
                if membership.was_bulk && !self.backlogged.is_empty() { Waiting::Backlogged } else { how };
            membership.waiting = Some(how);
            self.line(how).push(neighbours, index);
        }
    }

    /// For a queue pair whose turn was cut short.
    pub fn wait_first(&mut self, neighbours: &mut Neighbours, index: u32, membership: &mut Membership) {
        if membership.waiting.is_none() {
            membership.waiting = Some(Waiting::Backlogged);
            self.backlogged.push_front(neighbours, index);
        }
    }

    pub fn stop_waiting(&mut self, neighbours: &mut Neighbours, index: u32, membership: &mut Membership) {
        if let Some(how) = membership.waiting.take() {
            self.line(how).remove(neighbours, index);
        }
        self.credit.called.take_if(|called| *called == index);
    }

    /// The two lines take turns, as in FQ-CoDel, so that a small message waits for no more than one large one.
    #[inline]
    pub fn call_next(&mut self, neighbours: &mut Neighbours, only_fresh: bool) -> Option<u32> {
        self.fresh_went_last =
            only_fresh || self.backlogged.is_empty() || self.has_fresh() && !self.fresh_went_last;
        self.line(if self.fresh_went_last { Waiting::Fresh } else { Waiting::Backlogged }).pop(neighbours)
    }

    #[inline]
    fn line(&mut self, how: Waiting) -> &mut Line {
        match how {
            Waiting::Fresh => &mut self.fresh,
            Waiting::Backlogged => &mut self.backlogged,
        }
    }
}

/// The way to the same device at its other port, if `alternate` and it has one.
#[inline]
pub fn by_port(mut route: Route, alternate: bool) -> Route {
    if alternate && route.peer.port() == ROCE_PORT {
        route.peer.set_port(ports::ALTERNATE);
    }
    route
}

/// Our address, the peer's, its port and, in shared memory, the ring to it: a successor there has another.
type Name = (Option<IpAddr>, IpAddr, u16, u64);

fn name_of(route: &Route) -> Name {
    let ring = if route.carrier == Carrier::Network { 0 } else { route.next_hop.0 };
    (route.source, route.peer.ip(), route.peer.port(), ring)
}

#[derive(Default)]
pub struct Peers {
    pub table: Slab<Peer>,
    pub neighbours: Neighbours,
    /// A device that is reached from two of our addresses takes those for two peers, so it is two for us as well.
    by_address: BTreeMap<Name, u32>,
    /// Each peer's key, the number of a queue pair there, and the index of ours that is connected to it.
    members: BTreeSet<(u32, u32, u32)>,
}

impl Peers {
    /// The peer on the network at `address`, as reached from `source`.
    pub fn find(&self, source: Option<IpAddr>, address: SocketAddr) -> Option<u32> {
        self.by_address.get(&(source, address.ip(), address.port(), 0)).copied()
    }

    pub fn find_by(&self, route: &Route) -> Option<u32> {
        self.by_address.get(&name_of(route)).copied()
    }

    pub fn insert(&mut self, peer: Peer) -> u32 {
        self.by_address.insert(name_of(&peer.path.route), self.table.vacant_key() as u32);
        self.table.insert(peer) as u32
    }

    pub fn remove(&mut self, key: u32) -> Peer {
        let peer = self.table.remove(key as usize);
        self.by_address.remove(&name_of(&peer.path.route));
        peer
    }

    pub fn join(&mut self, key: u32, remote_qpn: u32, index: u32) {
        self.table[key as usize].members += 1;
        self.members.insert((key, remote_qpn, index));
    }

    pub fn leave(&mut self, key: u32, remote_qpn: u32, index: u32) {
        self.table[key as usize].members -= 1;
        self.members.remove(&(key, remote_qpn, index));
    }

    /// The remote number and the index of the peer's first queue pair after `cursor`, which moves on.
    pub fn next_member(&self, key: u32, cursor: &mut (u32, u32)) -> Option<(u32, u32)> {
        let &(_, remote_qpn, index) =
            self.members.range((key, cursor.0, cursor.1 + 1)..(key + 1, 0, 0)).next()?;
        *cursor = (remote_qpn, index);
        Some(*cursor)
    }
}
