//! RoCEv2 packets gathered for one system call, in batches that the kernel or the NIC cuts apart again (UDP GSO).

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::ops::Range;

use super::socket::{MAX_MESSAGES, Message, Socket};
use crate::channel::MAX_BATCH;
use crate::types::Counters;
use crate::wire::icrc::{self, Seed, SeedCache};

/// `UDP_MAX_SEGMENTS` since Linux 6.9, and before it.
const MAX_SEGMENTS: u16 = 128;
const OLD_MAX_SEGMENTS: u16 = 64;

/// Packets for one peer and traffic class, all of one length but the last, which may be shorter.
struct Batch {
    peer: SocketAddr,
    traffic_class: u8,
    segment: usize,
    count: u16,
    bytes: Range<usize>,
}

pub struct Queue {
    bytes: Box<[u8]>,
    used: usize,
    /// It never grows past [`MAX_MESSAGES`].
    batches: Vec<Batch>,
    max_count: u16,
    /// The last batch takes no more, because its last packet is short.
    closed: bool,
    local: SocketAddr,
    /// For first packets and for short last ones, which in a ping-pong alternate.
    seeds: [SeedCache; 2],
    /// For the last batch's full packets.
    seed: Seed,
}

impl Queue {
    pub fn new(local: SocketAddr, segments: bool) -> Self {
        Self {
            bytes: vec![0; MAX_BATCH].into(),
            used: 0,
            batches: Vec::with_capacity(MAX_MESSAGES),
            max_count: if segments { MAX_SEGMENTS } else { 1 },
            closed: true,
            local,
            seeds: Default::default(),
            seed: Seed::default(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// The address that later packets leave from. The queue must be empty.
    pub fn set_local(&mut self, local: SocketAddr) {
        (self.local, self.seeds) = (local, Default::default());
    }

    /// Readies the last batch for a packet, or begins one. Returns false if the queue must be transmitted first.
    #[inline]
    pub fn make_room(&mut self, peer: SocketAddr, traffic_class: u8, length: usize) -> bool {
        if self.used + length > MAX_BATCH {
            return false;
        }
        let joins = self.batches.last().is_some_and(|last| {
            let fits = !self.closed && length <= last.segment && last.count < self.max_count;
            fits && traffic_class == last.traffic_class && peer == last.peer
        });
        joins || self.begin(peer, traffic_class, length)
    }

    #[inline]
    fn begin(&mut self, peer: SocketAddr, traffic_class: u8, segment: usize) -> bool {
        if self.batches.len() == MAX_MESSAGES {
            return false;
        }
        self.batches.push(Batch { peer, traffic_class, segment, count: 0, bytes: self.used..self.used });
        self.seed = self.seeds[0].get(peer, segment, || Seed::of_datagram(self.local, peer, segment));
        true
    }

    /// [`Self::make_room`] must have returned true.
    #[inline(always)]
    pub fn append(&mut self, length: usize, fill: impl FnOnce(&mut [u8])) {
        let Some(batch) = self.batches.last_mut() else { return };
        self.closed = length < batch.segment;
        let seed = match self.closed {
            true => {
                self.seeds[1].get(batch.peer, length, || Seed::of_datagram(self.local, batch.peer, length))
            }
            false => self.seed,
        };
        let packet = &mut self.bytes[self.used..][..length];
        fill(packet);
        // Segmentation numbers the IPv4 IDs from 0.
        icrc::seal(if self.local.is_ipv4() { seed.with_id(batch.count) } else { seed }, packet);
        self.used += length;
        (batch.bytes.end, batch.count) = (self.used, batch.count + 1);
    }

    /// Returns false, and keeps the rest, if the socket has no room. Any other failure loses its batch.
    pub fn transmit(&mut self, socket: &Socket, counters: &mut Counters) -> bool {
        while let Some(first) = self.batches.first() {
            let messages = self.batches.iter().map(|batch| Message {
                to: Some(batch.peer),
                traffic_class: batch.traffic_class,
                bytes: &self.bytes[batch.bytes.clone()],
                segment: batch.segment,
            });
            let sent = match socket.send_all(messages) {
                Ok(sent) => sent,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(error) if first.count > 1 && super::may_be_segmentation(&error) => {
                    counters.send_errors += self.transmit_singly(socket);
                    1
                }
                Err(_) => {
                    counters.send_errors += u64::from(first.count);
                    1
                }
            };
            self.batches.drain(..sent);
        }
        self.used = 0;
        true
    }

    /// Sends the first batch's packets one by one, and returns how many could not be sent.
    #[cold]
    fn transmit_singly(&mut self, socket: &Socket) -> u64 {
        let (Batch { peer, traffic_class, segment, count, bytes }, mut failures) = (&self.batches[0], 0);
        for packet in self.bytes[bytes.clone()].chunks_mut(*segment) {
            icrc::seal(Seed::of_datagram(self.local, *peer, packet.len()), packet);
            let message =
                Message { to: Some(*peer), traffic_class: *traffic_class, bytes: packet, segment: *segment };
            failures += u64::from(socket.send_all([message].into_iter()).is_err());
        }
        // If that worked, batching was at fault: the kernel is an older one, or the route cannot segment.
        if failures == 0 {
            self.max_count = if *count > OLD_MAX_SEGMENTS { OLD_MAX_SEGMENTS } else { 1 };
        }
        failures
    }
}
