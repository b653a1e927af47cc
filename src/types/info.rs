//! What a device is and what it can do.

use alloc::string::String;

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
    }
}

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
    /// Registered regions.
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
