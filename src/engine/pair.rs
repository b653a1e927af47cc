//! The engine's record of one queue pair.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec;
use core::net::{IpAddr, Ipv4Addr, SocketAddr};
use core::sync::atomic::AtomicU8;

use slab::Slab;

use super::credit::Share;
use super::resources::Receives;
use super::slots::{PostedSend, SGE_LEN};
use crate::link::{Carrier, NextHop, Route};
use crate::queue::Consumer;
use crate::time::Instant;
use crate::transport;
use crate::types::Address;
use crate::wire::channel::Stamp;

/// Where packets go, and in which class.
#[derive(Clone, Copy)]
pub struct Path {
    pub route: Route,
    pub traffic_class: u8,
}

impl Path {
    /// For a request that sends nothing.
    pub const NOWHERE: Self = {
        let peer = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);
        Self {
            route: Route {
                peer,
                mtu: 0,
                datagram: 0,
                carrier: Carrier::Network,
                next_hop: NextHop(0),
                source: None,
            },
            traffic_class: 0,
        }
    };
}

pub enum ReceiveSource {
    Own(Receives),
    Shared(usize),
}

impl ReceiveSource {
    #[inline(always)]
    pub(super) fn queue<'a>(&'a mut self, shared: &'a mut Slab<Receives>) -> &'a mut Receives {
        match self {
            Self::Own(queue) => queue,
            Self::Shared(key) => &mut shared[*key],
        }
    }
}

/// The list of the receive that is being filled. It is copied out, because a shared ring moves on meanwhile.
pub struct TakenList {
    pub tail: Box<[u8]>,
    pub sge_count: u32,
    pub domain: u64,
}

/// The engine's ends of a queue pair's rings, and what it is tied to.
pub struct QueueEnds {
    pub(super) sends: Consumer<PostedSend>,
    /// UD only: each request's path, at the same index.
    pub(super) paths: Option<Box<Consumer<Path>>>,
    pub(super) receives: ReceiveSource,
    pub(super) taken: TakenList,
    pub(super) send_cq: usize,
    pub(super) recv_cq: usize,
    pub(super) domain: u64,
    pub(super) context: u64,
    pub(super) qpn: u32,
    /// Once RC or UC is connected.
    pub(super) path: Option<Path>,
}

impl QueueEnds {
    pub fn new(
        sends: Consumer<PostedSend>,
        paths: Option<Consumer<Path>>,
        receives: ReceiveSource,
        max_recv_sges: u32,
        [send_cq, recv_cq]: [usize; 2],
        domain: u64,
        context: u64,
    ) -> Self {
        let taken =
            TakenList { tail: vec![0; max_recv_sges as usize * SGE_LEN].into(), sge_count: 0, domain };
        Self {
            sends,
            paths: paths.map(Box::new),
            receives,
            taken,
            send_cq,
            recv_cq,
            domain,
            context,
            qpn: 0,
            path: None,
        }
    }

    /// Frees the slots of the oldest send requests.
    #[inline]
    pub(super) fn free_sends(&mut self, count: u32) {
        if let Some(paths) = &mut self.paths {
            paths.skip(count);
        }
        self.sends.skip(count);
    }
}

/// Which of the scheduler's lists a queue pair is on.
#[derive(Default)]
pub struct Listed {
    pub active: bool,
    pub owing: bool,
    pub stalled: bool,
}

/// Which of its peer's lines a queue pair waits in.
#[derive(Clone, Copy)]
pub enum Waiting {
    Fresh,
    Backlogged,
}

/// A connected RC queue pair's place among those to its peer.
pub struct Membership {
    pub peer: u32,
    pub since: Instant,
    /// What it has taken of the peer's credit.
    pub share: Share,
    pub waiting: Option<Waiting>,
    /// Its last turn carried a large message.
    pub was_bulk: bool,
    /// It has failed, and the peer has yet to be told.
    pub must_tell_closed: bool,
    /// Its frames go into a ring, and the peer is known to have one back.
    pub is_on_ring: bool,
    pub is_heard: bool,
}

impl Membership {
    pub fn new(peer: u32, since: Instant, is_on_ring: bool) -> Self {
        Self {
            peer,
            since,
            share: Share::default(),
            waiting: None,
            was_bulk: false,
            must_tell_closed: false,
            is_on_ring,
            is_heard: false,
        }
    }
}

pub struct Pair {
    pub transport: transport::QueuePair,
    pub ends: QueueEnds,
    pub listed: Listed,
    pub membership: Option<Membership>,
    /// The handle's copy of the state.
    pub published_state: Arc<AtomicU8>,
    /// The peer's address and first PSN, as they were given.
    pub connected_to: Option<(Address, u32)>,
}

impl Pair {
    /// Whether a frame for `qpn` with this stamp may be its peer's.
    #[inline(always)]
    pub(super) fn takes_frames(&self, qpn: u32, stamp: Stamp) -> bool {
        self.ends.qpn == qpn
            && self.transport.is_framed()
            && stamp.is_from(self.transport.parameters().remote_qpn)
    }
}
