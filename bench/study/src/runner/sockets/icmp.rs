//! ICMP echo, which the other side's kernel answers.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, ipproto, socket_with};

/// Type, code, checksum, identifier and sequence number.
pub const HEADER: usize = 8;

/// How a socket's echo requests and replies are laid out.
#[derive(Clone, Copy)]
pub struct Echo {
    request_type: u8,
    reply_type: u8,
    /// A raw IPv4 socket leaves the checksum to us, and hands us the IP header.
    raw_ipv4: bool,
}

impl Echo {
    /// Opens a ping socket, or with privilege a raw one.
    pub fn open(peer: IpAddr) -> Result<(OwnedFd, Self)> {
        let (family, protocol, request_type, reply_type) = match peer {
            IpAddr::V4(_) => (AddressFamily::INET, ipproto::ICMP, 8, 0),
            IpAddr::V6(_) => (AddressFamily::INET6, ipproto::ICMPV6, 128, 129),
        };
        let open =
            |kind| socket_with(family, kind, SocketFlags::CLOEXEC, Some(protocol)).map(|fd| (fd, kind));
        let (socket, kind) = open(SocketType::DGRAM).or_else(|_| open(SocketType::RAW)).ok().context(
            "ICMP sockets need root, or this user's group in the sysctl net.ipv4.ping_group_range",
        )?;
        connect(&socket, &SocketAddr::new(peer, 0))?;
        Ok((socket, Self { request_type, reply_type, raw_ipv4: kind == SocketType::RAW && peer.is_ipv4() }))
    }

    /// Writes the header in front of the payload.
    pub fn seal(self, request: &mut [u8]) {
        request[..4].copy_from_slice(&[self.request_type, 0, 0, 0]);
        if self.raw_ipv4 {
            let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
            // The one's complement sum of 16-bit words is their sum modulo 65,535.
            let checksum = 0xffff - request.chunks(2).map(word).sum::<u64>() % 0xffff;
            request[2..4].copy_from_slice(&(checksum as u16).to_be_bytes());
        }
    }

    /// The payload, if `packet` is an echo reply.
    pub fn payload(self, packet: &[u8]) -> Option<&[u8]> {
        let ip_header = if self.raw_ipv4 { usize::from(packet.first()? & 0xf) * 4 } else { 0 };
        packet.get(ip_header + HEADER..).filter(|_| packet[ip_header] == self.reply_type)
    }
}
