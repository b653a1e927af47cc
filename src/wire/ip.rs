//! The IP and UDP headers in front of a RoCEv2 packet, and the ECN code points in them.

use core::net::{IpAddr, SocketAddr};

/// The two ECN bits of a traffic class. With both set, a router met congestion.
pub const ECN_MASK: u8 = 0b11;
/// ECT(0): the sender reacts to congestion marks.
pub const ECN_CAPABLE: u8 = 0b10;
/// Bytes in an IPv4 header without options.
pub const IPV4_LEN: usize = 20;
/// Bytes in an IPv6 header.
pub const IPV6_LEN: usize = 40;
/// Bytes in a UDP header.
pub const UDP_LEN: usize = 8;

const UDP_PROTOCOL: u8 = 17;
const DONT_FRAGMENT: u8 = 0x40;

/// Bytes of IP and UDP header on the way to `ip`.
pub const fn headers_len(ip: IpAddr) -> usize {
    UDP_LEN + if ip.is_ipv4() { IPV4_LEN } else { IPV6_LEN }
}

/// The headers of a datagram with `payload_len` bytes, and their length.
///
/// IPv4 has ID 0 and Don't Fragment. The UDP checksum is 0, as RoCEv2 asks.
pub fn headers(
    source: SocketAddr,
    destination: SocketAddr,
    traffic_class: u8,
    hop_limit: u8,
    payload_len: usize,
) -> ([u8; IPV6_LEN + UDP_LEN], usize) {
    let mut bytes = [0; IPV6_LEN + UDP_LEN];
    let udp_len = (UDP_LEN + payload_len) as u16;
    let udp = if let (IpAddr::V4(from), IpAddr::V4(to)) = (source.ip(), destination.ip()) {
        let [high, low] = udp_len.wrapping_add(IPV4_LEN as u16).to_be_bytes();
        bytes[..10].copy_from_slice(&[
            0x45,
            traffic_class,
            high,
            low,
            0,
            0,
            DONT_FRAGMENT,
            0,
            hop_limit,
            UDP_PROTOCOL,
        ]);
        bytes[12..16].copy_from_slice(&from.octets());
        bytes[16..20].copy_from_slice(&to.octets());
        let checksum = ipv4_checksum(&bytes[..IPV4_LEN]);
        bytes[10..12].copy_from_slice(&checksum.to_be_bytes());
        IPV4_LEN
    } else {
        let octets = |ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        bytes[..4].copy_from_slice(&(6 << 28 | u32::from(traffic_class) << 20).to_be_bytes());
        bytes[4..6].copy_from_slice(&udp_len.to_be_bytes());
        (bytes[6], bytes[7]) = (UDP_PROTOCOL, hop_limit);
        bytes[8..24].copy_from_slice(&octets(source.ip()));
        bytes[24..40].copy_from_slice(&octets(destination.ip()));
        IPV6_LEN
    };
    for (at, field) in [source.port(), destination.port(), udp_len].into_iter().enumerate() {
        bytes[udp + 2 * at..][..2].copy_from_slice(&field.to_be_bytes());
    }
    (bytes, udp + UDP_LEN)
}

/// The checksum for an IPv4 header whose checksum field is zero; 0 for a header with a right one.
pub fn ipv4_checksum(header: &[u8]) -> u16 {
    let sum: u32 = header.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !(folded + (folded >> 16)) as u16
}
