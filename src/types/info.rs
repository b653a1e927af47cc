//! What a device is and what it can do.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use super::Gid;

/// The part of a device's name before the colon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// RoCEv2 over a UDP socket.
    Udp = 1,
    /// RoCEv2 over AF_XDP rings.
    Xdp = 2,
    /// Shared memory within one host.
    Shm = 3,
    /// A kernel RDMA device, through libibverbs.
    Verbs = 4,
}

/// What a device's packets travel as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// RoCE over UDP and IP.
    RoceV2 = 1,
    /// RoCE straight over Ethernet.
    RoceV1 = 2,
    /// Native InfiniBand.
    InfiniBand = 3,
    /// RDMA over TCP.
    Iwarp = 4,
    /// Rings in shared memory.
    SharedMemory = 5,
}

/// How a queue pair's messages reach its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wire {
    /// Standard packets, which any RDMA stack speaks.
    Roce = 1,
    /// The stream of frames between two adverb devices.
    Channel = 2,
    /// Rings in shared memory.
    Shm = 3,
}

impl fmt::Display for Wire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Roce => "roce",
            Self::Channel => "channel",
            Self::Shm => "shm",
        })
    }
}

bitflags::bitflags! {
    /// What a device offers beyond SEND, WRITE and READ on RC queue pairs.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct Capabilities: u32 {
        /// Fetch-and-add and compare-and-swap.
        const ATOMICS = 1;
        /// SEND and WRITE with immediate data.
        const IMMEDIATE = 2;
        /// UC queue pairs.
        const UC = 4;
        /// UD queue pairs.
        const UD = 8;
        /// Shared receive queues.
        const SRQ = 16;
        /// Connecting by swapping endpoints.
        const ENDPOINTS = 32;
        /// Connecting by IP address and port.
        const CONNECTION_MANAGER = 64;
        /// Counters for the device and for each queue pair.
        const COUNTERS = 128;
        /// Memory windows of both types, and their invalidation.
        const WINDOWS = 256;
        /// ATOMIC WRITE.
        const ATOMIC_WRITE = 512;
    }
}

/// The most multicast groups that a `udp` device joins. Each takes a socket.
pub const MAX_MULTICAST_GROUPS: u32 = 128;

/// The most that a device takes of each thing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes in a message.
    pub max_message: u32,
    /// Queue pairs.
    pub max_qps: u32,
    /// Requests in a send, receive or shared receive queue.
    pub max_queue_depth: u32,
    /// Completions in a completion queue.
    pub max_cq_depth: u32,
    /// Entries in a scatter/gather list.
    pub max_sges: u32,
    /// Bytes in an inline send.
    pub max_inline: u32,
    /// Registered regions and windows.
    pub max_regions: u32,
    /// READs and atomics in flight on a queue pair.
    pub max_read_depth: u32,
}

/// An open device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its name in full, such as `udp:192.0.2.1`, whatever it was opened as.
    pub name: String,
    /// How it works, in words: the XDP mode, the offloads in use, why `auto` chose it.
    pub description: String,
    /// Its network interface, or empty.
    pub interface: String,
    /// Its back end.
    pub kind: DeviceKind,
    /// What its packets travel as.
    pub link_layer: LinkLayer,
    /// Its address.
    pub gid: Gid,
    /// The UDP port that a `udp` or `xdp` device receives on, else 0.
    pub udp_port: u16,
    /// Its LID on InfiniBand, else 0.
    pub lid: u16,
    /// Its largest path MTU, in bytes.
    pub mtu: u32,
    /// What it offers.
    pub capabilities: Capabilities,
    /// How much of it.
    pub limits: Limits,
}

/// One of the addresses that a device can send from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its place in the port's table: what the option `gid_index=` of a `verbs` device takes.
    pub index: u32,
    /// The address.
    pub gid: Gid,
    /// What packets from it travel as.
    pub link_layer: LinkLayer,
    /// Its network interface, or empty.
    pub interface: String,
}

/// What keeps a device from working.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Obstacle {
    /// What is wrong, in words.
    pub problem: String,
    /// A shell command that cures it, or tells more. Words in capitals are for the user to fill in.
    pub cure: String,
}

#[cfg(feature = "std")]
impl Obstacle {
    pub(crate) fn new(problem: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { problem: problem.into(), cure: cure.into() }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; try `{}`", self.problem, self.cure)
    }
}

/// A device of this host, which need not be open.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListedDevice {
    /// What opening `info.name` would give. Hardware that cannot be used has no capabilities, and limits of 0.
    pub info: DeviceInfo,
    /// Every address that it can send from.
    pub gids: Vec<GidEntry>,
    /// Why it cannot be used, if it cannot.
    pub obstacle: Option<Obstacle>,
}

#[cfg(feature = "std")]
impl ListedDevice {
    /// Hardware of which little more than the name is known.
    pub(crate) fn unusable(name: String, link_layer: LinkLayer, obstacle: Obstacle) -> Self {
        let info = DeviceInfo {
            name,
            description: "a kernel RDMA device".into(),
            interface: String::new(),
            kind: DeviceKind::Verbs,
            link_layer,
            gid: Gid::default(),
            udp_port: 0,
            lid: 0,
            mtu: 0,
            capabilities: Capabilities::empty(),
            limits: Limits::default(),
        };
        Self { info, gids: Vec::new(), obstacle: Some(obstacle) }
    }
}
