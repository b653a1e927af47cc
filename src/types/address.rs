//! How peers name each other.

use core::fmt;
use core::net::{IpAddr, Ipv6Addr};

use static_assertions::const_assert_eq;

/// A global identifier. On RoCEv2 it is an IP address, with IPv4 mapped into IPv6.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The IP address that it stands for.
    #[inline]
    pub const fn ip(self) -> IpAddr {
        Ipv6Addr::from_bits(u128::from_be_bytes(self.0)).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    #[inline]
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.ip(), f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// All that a peer needs to reach a queue pair. Swap it by any means, then call `connect`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Endpoint {
    /// The device's address.
    pub gid: Gid,
    /// The queue pair's number.
    pub qpn: u32,
    /// The first sequence number that it will send.
    pub psn: u32,
    /// The largest path MTU that it can use, in bytes.
    pub mtu: u32,
    /// UD: the Q_Key that datagrams to it must carry.
    pub qkey: u32,
    /// The UDP port that the device receives on. 0 marks a stack that sends only to port 4791, such as a NIC.
    pub udp_port: u16,
    /// The port's LID on InfiniBand, else 0.
    pub lid: u16,
    /// READs and atomics that it serves at once.
    pub read_depth: u8,
    /// Zero.
    pub reserved: [u8; 11],
}

const_assert_eq!(Endpoint::LEN, 48);

impl Endpoint {
    /// Bytes in the struct, and in its portable form.
    pub const LEN: usize = size_of::<Self>();

    /// The portable form: the struct's own layout, with little-endian integers.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..16].copy_from_slice(&self.gid.0);
        for (at, word) in [(16, self.qpn), (20, self.psn), (24, self.mtu), (28, self.qkey)] {
            bytes[at..at + 4].copy_from_slice(&word.to_le_bytes());
        }
        bytes[32..34].copy_from_slice(&self.udp_port.to_le_bytes());
        bytes[34..36].copy_from_slice(&self.lid.to_le_bytes());
        bytes[36] = self.read_depth;
        bytes[37..].copy_from_slice(&self.reserved);
        bytes
    }

    /// The inverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Self {
        fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
            core::array::from_fn(|i| bytes[at + i])
        }
        let word = |at| u32::from_le_bytes(field(bytes, at));
        Self {
            gid: Gid(field(bytes, 0)),
            qpn: word(16),
            psn: word(20),
            mtu: word(24),
            qkey: word(28),
            udp_port: u16::from_le_bytes(field(bytes, 32)),
            lid: u16::from_le_bytes(field(bytes, 34)),
            read_depth: bytes[36],
            reserved: field(bytes, 37),
        }
    }
}

/// The way to a peer's device, for a connection or an address handle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Address {
    /// The peer's address.
    pub gid: Gid,
    /// Its UDP port. With 0, the port follows from the peer's queue pair number.
    pub udp_port: u16,
    /// Its LID, on InfiniBand.
    pub lid: u16,
    /// The IP traffic class (DSCP × 4), if not the device's.
    pub traffic_class: Option<u8>,
    /// Which of a software device's own addresses to send from, if not the one that the route leaves from.
    pub source: Option<Gid>,
}

impl From<Gid> for Address {
    fn from(gid: Gid) -> Self {
        Self { gid, ..Self::default() }
    }
}

impl From<&Endpoint> for Address {
    fn from(endpoint: &Endpoint) -> Self {
        let udp_port = if endpoint.udp_port == 0 { crate::wire::ROCE_PORT } else { endpoint.udp_port };
        Self { gid: endpoint.gid, udp_port, lid: endpoint.lid, traffic_class: None, source: None }
    }
}
