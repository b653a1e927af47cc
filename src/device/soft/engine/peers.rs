//! Sharing one peer's receive buffer among the queue pairs that send to it.
//!
//! A UDP socket or an AF_XDP ring cannot push back, so everything in flight to a device together stays within what
//! it holds. Queue pairs that find no room wait in line, and get a quantum each.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;

use slab::Slab;

use super::pair::Share;
use crate::transport::Load;

/// One full segmentation batch.
const QUANTUM: Load = Load { packets: 128, bytes: 60 * 1024 };

struct Peer {
    address: SocketAddr,
    users: usize,
    in_flight: Load,
    line: VecDeque<u32>,
    /// Someone has been called out of the line and has not had its turn yet.
    called: bool,
}

pub struct Peers {
    capacity: Load,
    quantum: Load,
    peers: Slab<Peer>,
    by_address: HashMap<SocketAddr, usize>,
}

impl Peers {
    pub fn new(capacity: Load) -> Self {
        let quantum = Load {
            packets: QUANTUM.packets.min(capacity.packets.div_ceil(4)),
            bytes: QUANTUM.bytes.min(capacity.bytes.div_ceil(4)),
        };
        Self { capacity, quantum, peers: Slab::new(), by_address: HashMap::new() }
    }

    pub fn join(&mut self, address: SocketAddr) -> Share {
        let new =
            || Peer { address, users: 0, in_flight: Load::default(), line: VecDeque::new(), called: false };
        let key = *self.by_address.entry(address).or_insert_with(|| self.peers.insert(new()));
        let peer = &mut self.peers[key];
        peer.users += 1;
        // So that waiting never allocates.
        peer.line.reserve(peer.users - peer.line.len());
        Share { peer: key, counted: Load::default(), waiting: false, granted: false }
    }

    /// Returns the queue pair whose turn has now come, if any.
    pub fn leave(&mut self, index: u32, mut share: Share) -> Option<u32> {
        let peer = &mut self.peers[share.peer];
        peer.users -= 1;
        if peer.users == 0 {
            self.by_address.remove(&self.peers.remove(share.peer).address);
            return None;
        }
        if share.waiting {
            peer.line.retain(|&waiting| waiting != index);
        }
        peer.called &= !share.granted;
        self.update(&mut share, Load::default())
    }

    /// What a queue pair may add in the turn that it is starting.
    #[inline]
    pub fn begin_turn(&mut self, share: &mut Share) -> Load {
        let peer = &mut self.peers[share.peer];
        let granted = std::mem::take(&mut share.granted);
        peer.called &= !granted;
        match (peer.line.is_empty() && !peer.called, granted) {
            (true, _) => self.capacity - peer.in_flight,
            (false, true) => self.quantum,
            (false, false) => Load::default(),
        }
    }

    #[inline]
    pub fn wait(&mut self, index: u32, share: &mut Share) {
        if !std::mem::replace(&mut share.waiting, true) {
            self.peers[share.peer].line.push_back(index);
        }
    }

    /// Books what a queue pair has in flight now. Returns the one whose turn has come, if any.
    #[inline]
    pub fn update(&mut self, share: &mut Share, in_flight: Load) -> Option<u32> {
        let peer = &mut self.peers[share.peer];
        peer.in_flight = peer.in_flight - std::mem::replace(&mut share.counted, in_flight) + in_flight;
        let room = self.capacity - peer.in_flight;
        if peer.line.is_empty()
            || peer.called
            || room.packets < self.quantum.packets
            || room.bytes < self.quantum.bytes
        {
            return None;
        }
        peer.called = true;
        peer.line.pop_front()
    }
}
