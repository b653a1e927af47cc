//! Packets from a device to itself. A NIC does not receive what it sends, so these wait here, and need no ICRC.

use std::net::SocketAddr;

use crate::link::{Arrived, Origin};
use crate::wire::channel::DATAGRAM;

const MAX_BYTES: usize = 128 * 1024;
const MAX_PACKETS: usize = 256;
const HOP_LIMIT: u8 = 64;

pub struct Loopback {
    local: SocketAddr,
    bytes: Box<[u8]>,
    used: usize,
    /// Each packet's length and traffic class.
    packets: Vec<(usize, u8)>,
}

impl Loopback {
    pub fn new(local: SocketAddr) -> Self {
        Self { local, bytes: vec![0; MAX_BYTES].into(), used: 0, packets: Vec::with_capacity(MAX_PACKETS) }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    /// Returns false if there is no room until the next `receive`.
    pub fn send(&mut self, traffic_class: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let room = self.bytes[self.used..].get_mut(..length).filter(|_| self.packets.len() < MAX_PACKETS);
        let Some(packet) = room else { return false };
        fill(packet);
        self.packets.push((length, traffic_class));
        self.used += length;
        true
    }

    /// Delivers all that wait. Returns false if there were none.
    #[inline]
    pub fn receive(&mut self, deliver: &mut impl FnMut(&Origin, Arrived<'_>)) -> bool {
        if self.is_empty() {
            return false;
        }
        let mut rest = &self.bytes[..std::mem::take(&mut self.used)];
        for (length, traffic_class) in self.packets.drain(..) {
            let packet;
            (packet, rest) = rest.split_at(length);
            let origin = Origin {
                source: self.local,
                traffic_class,
                hop_limit: HOP_LIMIT,
                next_hop: super::OURSELVES,
                destination: None,
            };
            deliver(
                &origin,
                if packet[0] == DATAGRAM {
                    Arrived::Datagrams(packet)
                } else {
                    Arrived::Packet(packet.into())
                },
            );
        }
        true
    }
}
