//! The bytes of RoCEv2: transport headers, opcodes and the invariant CRC.
//!
//! Nothing here allocates, performs I/O or trusts its input.

#![forbid(unsafe_code)]

pub mod channel;
pub mod cm;
mod headers;
pub mod icrc;
pub mod ip;
mod opcode;
#[doc(hidden)]
pub mod ports;
mod psn;

pub use headers::{Aeth, Bth, Deth, Headers, Malformed, Nak, Packet, Reth, Syndrome};
pub use opcode::{Opcode, Operation, Position, Service};
pub use psn::Psn;

/// The UDP destination port that identifies RoCEv2.
pub const ROCE_PORT: u16 = 4791;
/// The default partition, with full membership.
pub const DEFAULT_PKEY: u16 = 0xffff;
/// Bytes in the base transport header.
pub const BTH_LEN: usize = 12;
/// Bytes in the invariant CRC that ends every packet.
pub const ICRC_LEN: usize = 4;
/// Bytes that precede a datagram in its receive buffer, holding its network header.
pub const GRH_LEN: usize = 40;
/// Bytes in the longest run of transport headers: an atomic request's.
pub const MAX_HEADERS_LEN: usize = 40;
/// The most that a packet adds to a full payload: BTH, RETH, immediate data and ICRC.
pub const MAX_OVERHEAD: usize = 36;

/// The largest InfiniBand path MTU (256 to 4096) whose packets fit in `udp_payload` bytes.
pub fn path_mtu_within(udp_payload: usize) -> Option<u32> {
    [4096, 2048, 1024, 512, 256].into_iter().find(|&mtu| mtu as usize + MAX_OVERHEAD <= udp_payload)
}
