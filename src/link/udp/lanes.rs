//! Sending a channel's datagrams, from connected sockets where there are some to spare.
//!
//! Such a socket has its own source port, remembers its route, and has its own buffer: a neighbour that does not
//! answer ARP fills only that one.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};

use slab::Slab;

use super::socket::{Message, Socket};
use crate::channel::MAX_BATCH;
use crate::link::{Batch, Lane};
use crate::types::Counters;

/// Descriptors that lanes may take. Further peers share the device's socket.
const MAX_LANES: usize = 128;
/// Beyond this many, a peer gets no second one.
const MAX_WITH_SECONDS: usize = 32;

pub struct Lanes {
    /// Each with where it is connected to.
    sockets: Slab<(Socket, SocketAddr)>,
    bytes: Box<[u8]>,
    segments: bool,
    buffer: u32,
}

impl Lanes {
    pub fn new(segments: bool, buffer: u32) -> Self {
        Self { sockets: Slab::new(), bytes: vec![0; MAX_BATCH].into(), segments, buffer }
    }

    pub fn open(&mut self, shared: &Socket, to: SocketAddr, held: usize) -> Option<Lane> {
        if self.sockets.len() >= if held == 0 { MAX_LANES } else { MAX_WITH_SECONDS } {
            return None;
        }
        let mut from = shared.local();
        from.set_port(0);
        let socket = Socket::new(UdpSocket::bind(from).ok()?, shared.traffic_class()).ok()?;
        // The calling thread may have entered another network namespace since the device was opened.
        (socket.namespace() == shared.namespace()).then_some(())?;
        socket.connect(to).and_then(|()| socket.size_send_buffer(self.buffer)).ok()?;
        Some(Lane(self.sockets.insert((socket, to)) as u16 + 1))
    }

    pub fn close(&mut self, lane: Lane) {
        self.sockets.try_remove(usize::from(lane.0).wrapping_sub(1));
    }

    /// As [`Link::send_batch`](crate::link::Link::send_batch).
    #[inline(always)]
    pub fn send(
        &mut self,
        shared: &Socket,
        batch: &Batch<'_>,
        counters: &mut Counters,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> usize {
        let mut count = 0;
        for datagram in self.bytes[..batch.length].chunks_mut(batch.segment) {
            fill(count, datagram);
            count += 1;
        }
        match self.transmit(shared, batch, count) {
            Ok(sent) => sent,
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Err(_) => {
                counters.send_errors += count as u64;
                count
            }
        }
    }

    #[inline]
    fn transmit(&mut self, shared: &Socket, batch: &Batch<'_>, count: usize) -> io::Result<usize> {
        let (socket, to) = match self.sockets.get_mut(usize::from(batch.lane.0).wrapping_sub(1)) {
            Some((socket, connected_to)) => {
                if connected_to.port() != batch.route.peer.port() {
                    socket.connect(batch.route.peer)?;
                    *connected_to = batch.route.peer;
                }
                // With a control message for it, the kernel would look the route up for every datagram.
                if socket.traffic_class() != batch.traffic_class {
                    socket.set_traffic_class(batch.traffic_class)?;
                }
                (&*socket, None)
            }
            None => (shared, Some(batch.route.peer)),
        };
        let whole = Message {
            to,
            traffic_class: batch.traffic_class,
            bytes: &self.bytes[..batch.length],
            segment: batch.segment,
        };
        if self.segments || count == 1 {
            match socket.send_all([whole].into_iter()) {
                Err(error) if count > 1 && super::may_be_segmentation(&error) => {}
                outcome => return outcome.map(|_| count),
            }
        }
        let sent =
            socket.send_all(whole.bytes.chunks(batch.segment).map(|bytes| Message { bytes, ..whole }))?;
        // That worked, so the route cannot segment.
        self.segments = false;
        Ok(sent)
    }
}
