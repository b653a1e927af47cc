//! Packets gathered for one system call, which the kernel or the NIC cuts apart again (UDP GSO).

use std::io::ErrorKind;
use std::net::SocketAddr;

use super::socket::Socket;
use crate::types::Counters;
use crate::wire::icrc::{self, Seed, SeedCache};

/// With its IP and UDP headers, and any link header, a batch stays below the 64 KiB that a device takes whole.
const MAX_BYTES: usize = 65_400;
/// `UDP_MAX_SEGMENTS` since Linux 6.9, and before it.
const MAX_SEGMENTS: u16 = 128;
const OLD_MAX_SEGMENTS: u16 = 64;

/// Packets for one peer and traffic class, all of one length but the last, which may be shorter.
pub struct Batch {
    bytes: Box<[u8]>,
    used: usize,
    count: u16,
    max_count: u16,
    segment: usize,
    /// Its last packet is short, so no other may follow.
    closed: bool,
    local: SocketAddr,
    peer: SocketAddr,
    traffic_class: u8,
    /// For first packets and for short last ones, which in a ping-pong alternate.
    seeds: [SeedCache; 2],
    /// For packets of `segment` bytes.
    seed: Seed,
}

impl Batch {
    pub fn new(local: SocketAddr, segments: bool) -> Self {
        Self {
            bytes: vec![0; MAX_BYTES].into(),
            used: 0,
            count: 0,
            max_count: if segments { MAX_SEGMENTS } else { 1 },
            segment: 0,
            closed: true,
            local,
            peer: local,
            traffic_class: 0,
            seeds: Default::default(),
            seed: Seed::default(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline]
    pub fn accepts(&self, peer: SocketAddr, traffic_class: u8, length: usize) -> bool {
        let fits = length <= self.segment && self.used + length <= MAX_BYTES && self.count < self.max_count;
        fits && !self.closed && traffic_class == self.traffic_class && peer == self.peer
    }

    /// Starts afresh. The batch must be empty.
    #[inline]
    pub fn begin(&mut self, peer: SocketAddr, traffic_class: u8, segment: usize) {
        (self.peer, self.traffic_class, self.segment, self.closed) = (peer, traffic_class, segment, false);
        self.seed = self.seeds[0].get(peer, segment, || Seed::of_datagram(self.local, peer, segment));
    }

    #[inline(always)]
    pub fn append(&mut self, length: usize, fill: impl FnOnce(&mut [u8])) {
        self.closed = length < self.segment;
        let seed = match self.closed {
            true => self.seeds[1].get(self.peer, length, || Seed::of_datagram(self.local, self.peer, length)),
            false => self.seed,
        };
        let packet = &mut self.bytes[self.used..][..length];
        fill(packet);
        // Segmentation numbers the IPv4 IDs from 0.
        icrc::seal(if self.local.is_ipv4() { seed.with_id(self.count) } else { seed }, packet);
        (self.used, self.count) = (self.used + length, self.count + 1);
    }

    /// Returns false, and keeps the packets, if the socket has no room. Any other failure loses them.
    pub fn transmit(&mut self, socket: &Socket, counters: &mut Counters) -> bool {
        match socket.send(self.peer, self.traffic_class, &self.bytes[..self.used], self.segment) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
            Err(error)
                if self.count > 1 && matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL)) =>
            {
                let failures = self.transmit_singly(socket);
                counters.send_errors += failures;
                // If that worked, batching was at fault: the kernel is an older one, or the route cannot segment.
                if failures == 0 {
                    self.max_count = if self.count > OLD_MAX_SEGMENTS { OLD_MAX_SEGMENTS } else { 1 };
                }
            }
            Err(_) => counters.send_errors += u64::from(self.count),
        }
        (self.used, self.count, self.closed) = (0, 0, true);
        true
    }

    /// Returns how many packets could not be sent.
    #[cold]
    fn transmit_singly(&mut self, socket: &Socket) -> u64 {
        let mut failures = 0;
        for packet in self.bytes[..self.used].chunks_mut(self.segment) {
            icrc::seal(Seed::of_datagram(self.local, self.peer, packet.len()), packet);
            failures += u64::from(socket.send(self.peer, self.traffic_class, packet, packet.len()).is_err());
        }
        failures
    }
}
