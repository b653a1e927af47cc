//! A node's NIC and clock.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use adverb::Counters;
use adverb::engine::Host;
use adverb::link::{Arrived, Batch, Link, NextHop, Origin, Route};
use adverb::time::Instant;
use adverb::wire::channel::DATAGRAM;
use adverb::wire::icrc::{self, Seed};
use fastrand::Rng;

/// Ethernet with its preamble and gap, IPv4 and UDP.
pub const FRAMING: usize = 66;
/// A NIC takes packets while it has less than this many nanoseconds of them.
const NIC_QUEUE: u64 = 50_000;
/// Receive offload merges no more.
const MERGED: usize = 65_400;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub bytes: Vec<u8>,
    pub congested: bool,
    /// It comes back from `from`, where no program has the port.
    pub refused: bool,
}

#[derive(Clone)]
pub struct Clock(pub Arc<AtomicU64>, pub Rng);

impl Host for Clock {
    fn now(&self) -> Instant {
        Instant::from_nanos(self.0.load(Relaxed))
    }

    fn random(&mut self) -> u64 {
        self.1.u64(1..)
    }
}

pub struct Nic {
    pub local: SocketAddr,
    pub clock: Arc<AtomicU64>,
    pub bytes_per_ns: f64,
    pub free_at: u64,
    /// Each with the time at which it has left.
    pub outbox: Vec<(u64, Packet)>,
    pub inbox: VecDeque<Packet>,
    pub counters: Counters,
    /// It stands for rings in shared memory, so every packet is a frame.
    pub is_ring: bool,
}

impl Nic {
    pub fn next_hop(&self, peer: SocketAddr) -> NextHop {
        let IpAddr::V4(ip) = peer.ip() else { unreachable!() };
        NextHop(if self.is_ring { ip.to_bits().into() } else { 0 })
    }

    fn has_room(&self) -> bool {
        self.free_at < self.clock.load(Relaxed) + NIC_QUEUE
    }

    fn transmit(&mut self, to: SocketAddr, bytes: Vec<u8>) {
        self.free_at = self.free_at.max(self.clock.load(Relaxed))
            + ((bytes.len() + FRAMING) as f64 / self.bytes_per_ns) as u64;
        self.outbox
            .push((self.free_at, Packet { from: self.local, to, bytes, congested: false, refused: false }));
    }
}

impl Link for Nic {
    fn send(&mut self, route: &Route, _: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        if !self.has_room() && length > 100 {
            return false;
        }
        let mut bytes = vec![0; length];
        fill(&mut bytes);
        icrc::seal(Seed::default(), &mut bytes);
        self.transmit(route.peer, bytes);
        true
    }

    fn send_batch(&mut self, batch: &Batch<'_>, mut fill: impl FnMut(usize, &mut [u8])) -> usize {
        let lengths =
            (0..batch.length).step_by(batch.segment).map(|start| batch.segment.min(batch.length - start));
        let has_room = self.has_room();
        let send = |(index, length)| {
            let mut bytes = vec![0; length];
            fill(index, &mut bytes);
            self.transmit(batch.route.peer, bytes);
        };
        lengths.enumerate().filter(|_| has_room).map(send).count()
    }

    fn send_frame(&mut self, route: &Route, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let has_room = self.has_room();
        if has_room {
            let mut bytes = vec![0; length];
            fill(&mut bytes);
            self.transmit(route.peer, bytes);
        }
        has_room
    }

    fn hears(&mut self, _: &Route) -> bool {
        true
    }

    fn flush(&mut self) -> bool {
        true
    }

    fn receive(&mut self, mut deliver: impl FnMut(&Origin, Arrived<'_>)) -> bool {
        let Some(mut packet) = self.inbox.pop_front() else { return false };
        let traffic_class = if packet.congested { 3 } else { 2 };
        let origin = Origin {
            source: packet.from,
            traffic_class,
            hop_limit: 64,
            next_hop: self.next_hop(packet.from),
            destination: None,
        };
        if packet.refused {
            deliver(&origin, Arrived::Refused(&packet.bytes));
        } else if self.is_ring {
            deliver(&origin, Arrived::Frame(packet.bytes[..].into()));
        } else if packet.bytes[0] == DATAGRAM {
            while let Some(next) = self.inbox.front().filter(|next| {
                (next.from, next.congested, next.refused, next.bytes[0])
                    == (packet.from, packet.congested, false, DATAGRAM)
                    && packet.bytes.len() + next.bytes.len() <= MERGED
            }) {
                packet.bytes.extend_from_slice(&next.bytes);
                self.inbox.pop_front();
            }
            deliver(&origin, Arrived::Datagrams(&packet.bytes));
        } else if icrc::mismatch(Seed::default(), &packet.bytes) == Some(0) {
            deliver(&origin, Arrived::Packet(packet.bytes[..].into()));
        } else {
            self.counters.dropped_bad_icrc += 1;
        }
        true
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
