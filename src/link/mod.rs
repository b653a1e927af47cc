//! Links move bursts of packets between devices. They know nothing of queue pairs.
//!
//! A RoCEv2 packet here runs from the BTH to the end of the ICRC. The link adds what goes in front, and writes and
//! checks the ICRC, because that depends on its IP header. A channel's datagrams bring their own check.

#[cfg(feature = "std")]
mod control;
#[cfg(feature = "std")]
mod erased;
#[cfg(feature = "std")]
pub(crate) mod faults;
#[cfg(feature = "std")]
pub(crate) mod shm;
#[cfg(feature = "std")]
pub(crate) mod tap;
#[cfg(feature = "std")]
pub(crate) mod udp;
#[cfg(feature = "std")]
pub(crate) mod xdp;

use core::net::{IpAddr, SocketAddr};

#[cfg(feature = "std")]
pub(crate) use control::{Control, GroupMembership, Opened, Properties, not_ours};
#[cfg(feature = "std")]
pub use shm::ring;
#[cfg(feature = "std")]
pub use xdp::Unpacker;

use crate::memory::Span;
use crate::types::Counters;

/// The way to a peer's device, found once and then used for every packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Where the peer receives.
    pub peer: SocketAddr,
    /// The address that packets leave from, unless it is the device's main one.
    pub source: Option<IpAddr>,
    /// The largest path MTU that reaches it.
    pub mtu: u32,
    /// The longest datagram that does, as far as this host knows. 0 if the link carries no channel.
    pub datagram: u16,
    pub carrier: Carrier,
    pub next_hop: NextHop,
}

/// What a route leads over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    Network,
    /// A ring in shared memory that takes RoCEv2 packets.
    Ring,
    /// One that takes frames too.
    FramedRing,
}

/// What a link needs to know besides the peer's address: a socket on `udp`, a MAC address on `xdp`, and a ring on `shm`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NextHop(pub u64);

/// Where a packet came from, and what the network did to it.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    /// The sender. Its port is arbitrary unless it is an adverb device that sends RoCEv2.
    pub source: SocketAddr,
    /// The address or group that it was sent to, unless it is the device's main address.
    pub destination: Option<IpAddr>,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// What remains of the time to live. It may be 0 until [`Link::report_hop_limits`].
    pub hop_limit: u8,
    /// Leads back to the sender.
    pub next_hop: NextHop,
}

/// What a link hands up. It is valid during the call.
#[derive(Clone, Copy, Debug)]
pub enum Arrived<'a> {
    /// A RoCEv2 packet with a right ICRC.
    Packet(Span<'a>),
    /// One or more datagrams of a channel, unchecked.
    Datagrams(&'a [u8]),
    /// One frame from a ring.
    Frame(Span<'a>),
    /// The device that our ring in the origin's next hop led to has gone, and all that it wrote has been delivered.
    Gone { is_orderly: bool },
    /// The start of a packet of ours, for which the origin's host says that no program has that port.
    Refused(&'a [u8]),
}

/// A source port for a channel's datagrams. Networks choose paths and receive queues by it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lane(pub u16);

impl Lane {
    /// The port that the device receives on.
    pub const SHARED: Self = Self(0);
}

/// Datagrams of one channel that leave together.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    pub route: &'a Route,
    pub lane: Lane,
    pub traffic_class: u8,
    /// Bytes in each datagram but the last, which may be shorter.
    pub segment: usize,
    /// Bytes in all, up to 65,400.
    pub length: usize,
}

/// How much may be in flight to one peer.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub packets: u32,
    pub bytes: u32,
}

/// The data path. Only the holder of the engine's lock calls it. No method blocks or takes another lock.
pub trait Link: Send {
    /// Queues a RoCEv2 packet of `length` bytes, whose all but last four `fill` writes.
    ///
    /// Returns false, without calling `fill`, if there is no room yet. It may transmit earlier packets.
    fn send(&mut self, route: &Route, traffic_class: u8, length: usize, fill: impl FnOnce(&mut [u8]))
    -> bool;

    /// Sends datagrams, each written whole by `fill(index, datagram)`. Returns how many it took, from the first on.
    ///
    /// `fill` may have been called for more. A datagram that can never be sent counts as taken.
    fn send_batch(&mut self, batch: &Batch<'_>, fill: impl FnMut(usize, &mut [u8])) -> usize;

    /// Queues a frame on a [`Carrier::FramedRing`]. Returns false, without calling `fill`, if the ring is full.
    fn send_frame(&mut self, _route: &Route, _length: usize, _fill: impl FnOnce(&mut [u8])) -> bool {
        true
    }

    /// Whether the peer at the end of a ring has one back to this device.
    fn hears(&mut self, _route: &Route) -> bool {
        false
    }

    /// Looks, once a period, for rings that have been scribbled over or left unread for `patience` periods. Frames
    /// have no timer that would notice.
    fn audit(&mut self, _patience: u32, _lost: &mut dyn FnMut(&Origin)) {}

    /// Tells the peers on rings that this device is about to close.
    fn announce_closing(&mut self) {}

    /// Transmits what is queued. Returns false if some of it must wait for another call.
    fn flush(&mut self) -> bool;

    /// Passes one burst to `deliver`. Returns false if nothing at all had arrived.
    fn receive(&mut self, deliver: impl FnMut(&Origin, Arrived<'_>)) -> bool;

    /// Whether something has arrived, if all that may arrive is in memory, where a look costs next to nothing.
    fn peek(&self) -> Option<bool> {
        None
    }

    /// Called before the progress thread sleeps. Returns false if packets are waiting.
    fn prepare_to_sleep(&mut self) -> bool {
        true
    }

    /// Asks for [`Origin::hop_limit`] from now on. Few need it, and a socket takes time to tell it.
    fn report_hop_limits(&mut self) {}

    /// Another source port toward a peer that has `held` already, if one can be spared. Not on the data path.
    fn open_lane(&mut self, _route: &Route, _held: usize) -> Option<Lane> {
        None
    }

    fn close_lane(&mut self, _lane: Lane) {}

    /// The link's own drops and send errors so far. Not on the data path.
    fn counters(&self) -> Counters;
}
