//! Links move bursts of packets between devices. They know nothing of queue pairs.
//!
//! A packet here runs from the BTH to the end of the ICRC. The link adds what goes in front, and writes and
//! checks the ICRC, because that depends on its IP header.

pub mod ports;
pub mod shm;
pub mod tap;
pub mod udp;
pub mod xdp;

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use crate::error::Result;
use crate::memory::Span;
use crate::types::{Counters, DeviceKind};

/// The way to a peer's device, found once and then used for every packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Where the peer receives.
    pub peer: SocketAddr,
    /// The largest path MTU that reaches it.
    pub mtu: u32,
    /// The link's own note on the next hop, such as a MAC address.
    pub next_hop: u64,
}

/// Where a packet came from, and what the network did to it.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    /// The sender. Its port is arbitrary unless it is an adverb device.
    pub source: SocketAddr,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// What remains of the time to live. It may be 0 until [`Link::report_hop_limits`].
    pub hop_limit: u8,
}

/// What does not change while a link is open.
#[derive(Clone, Debug)]
pub struct Properties {
    pub kind: DeviceKind,
    /// The device's name in full.
    pub name: String,
    /// The mode and offloads in use, in words.
    pub description: String,
    pub interface: String,
    /// Where it receives.
    pub local: SocketAddr,
    /// Its largest path MTU.
    pub mtu: u32,
    /// What it can hold between two calls of `receive`. A peer is assumed to hold as much.
    pub capacity: Capacity,
}

/// How much may be in flight to one peer.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub packets: u32,
    pub bytes: u32,
}

/// The data path. Only the holder of the device's claim calls it. No method blocks, locks or allocates.
pub trait Link: Send {
    /// Queues a packet of `length` bytes, whose all but last four `fill` writes.
    ///
    /// Returns false, without calling `fill`, if there is no room yet. It may transmit earlier packets.
    fn send(&mut self, route: &Route, traffic_class: u8, length: usize, fill: impl FnOnce(&mut [u8]))
    -> bool;

    /// Transmits what is queued. Returns false if some of it must wait for another call.
    fn flush(&mut self) -> bool;

    /// Passes one burst of packets with a right ICRC to `deliver`. Returns false if nothing at all had arrived.
    ///
    /// The span is valid during the call.
    fn receive(&mut self, deliver: impl FnMut(&Origin, Span<'_>)) -> bool;

    /// Called before the progress thread sleeps on [`Control::wakeup`]. Returns false if packets are waiting.
    fn prepare_to_sleep(&mut self) -> bool {
        true
    }

    /// Asks for [`Origin::hop_limit`] from now on. Few need it, and a socket takes time to tell it.
    fn report_hop_limits(&mut self) {}

    /// The link's own drops and send errors so far. Not on the data path.
    fn counters(&self) -> Counters;
}

/// The part of a link that any thread may use at any time, and that may block.
pub trait Control: Send + Sync {
    /// Finds the way to `peer`, or says why there is none.
    fn route(&self, peer: SocketAddr) -> Result<Route>;

    /// Becomes readable when packets arrive.
    fn wakeup(&self) -> BorrowedFd<'_>;
}

/// A link that has just been opened.
pub struct Opened<L> {
    pub link: L,
    pub control: Box<dyn Control>,
    pub properties: Properties,
}
