//! The Ethernet, IP and UDP headers around a datagram.

#![forbid(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::ops::{Range, RangeInclusive};

use crate::wire::ip::{self, IPV4_LEN, IPV6_LEN, UDP_LEN};

pub(super) const ETHERNET_LEN: usize = 14;
pub(super) const VLAN_TAG_LEN: usize = 4;
pub(super) const ETHERTYPE_AT: usize = 12;
pub(super) const ETHERTYPE_IPV4: [u8; 2] = [0x08, 0x00];
pub(super) const ETHERTYPE_IPV6: [u8; 2] = [0x86, 0xdd];
pub(super) const ETHERTYPE_VLAN: [u8; 2] = [0x81, 0x00];
/// The first byte of an IPv4 header without options.
pub(super) const PLAIN_IPV4: u8 = 0x45;
/// More Fragments and the fragment offset.
pub(super) const FRAGMENT_BITS: u16 = 0x3fff;
pub(super) const UDP: u8 = 17;
/// Where the checksum is in a UDP header.
pub(super) const CHECKSUM_AT: usize = 6;

const MAX_HEADERS_LEN: usize = ETHERNET_LEN + VLAN_TAG_LEN + IPV6_LEN + UDP_LEN;
const DEFAULT_HOP_LIMIT: u8 = 64;

/// Everything that addresses a UDP datagram on Ethernet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The sender's, or the last router's.
    pub source_mac: [u8; 6],
    /// The receiver's, or the next router's.
    pub destination_mac: [u8; 6],
    /// The 802.1Q tag's priority and VLAN ID. A NIC may have stripped it from a received frame.
    pub vlan: Option<u16>,
    /// The sender.
    pub source: SocketAddr,
    /// The receiver, in the same address family.
    pub destination: SocketAddr,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// The time to live.
    pub hop_limit: u8,
}

/// An envelope's bytes, for one length of payload.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Headers {
    bytes: [u8; MAX_HEADERS_LEN],
    length: u8,
}

impl Headers {
    #[inline]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }
}

impl Envelope {
    /// Untagged, with traffic class 0 and hop limit 64.
    pub fn new(
        source_mac: [u8; 6],
        destination_mac: [u8; 6],
        source: SocketAddr,
        destination: SocketAddr,
    ) -> Self {
        Self {
            source_mac,
            destination_mac,
            vlan: None,
            source,
            destination,
            traffic_class: 0,
            hop_limit: DEFAULT_HOP_LIMIT,
        }
    }

    /// A frame's envelope, and where its payload is. `None` unless it holds a whole UDP datagram straight after a
    /// plain IP header. Checksums are not checked, because virtual interfaces leave them unfinished.
    #[inline]
    pub fn parse(frame: &[u8]) -> Option<(Self, Range<usize>)> {
        let (vlan, ip_at) = match field(frame, ETHERTYPE_AT)? {
            ETHERTYPE_VLAN => (Some(word(frame, ETHERNET_LEN)?), ETHERNET_LEN + VLAN_TAG_LEN),
            _ => (None, ETHERNET_LEN),
        };
        let network = match field(frame, ip_at - 2)? {
            ETHERTYPE_IPV4 => Network::ipv4(&field(frame, ip_at)?),
            ETHERTYPE_IPV6 => Network::ipv6(&field(frame, ip_at)?),
            _ => None,
        }?;
        let udp_at = ip_at + network.header_len;
        let udp = frame.get(udp_at..udp_at + network.payload_len)?;
        let udp_len = usize::from(word(udp, 4)?);
        let envelope = Self {
            destination_mac: field(frame, 0)?,
            source_mac: field(frame, 6)?,
            vlan,
            source: SocketAddr::new(network.source, word(udp, 0)?),
            destination: SocketAddr::new(network.destination, word(udp, 2)?),
            traffic_class: network.traffic_class,
            hop_limit: network.hop_limit,
        };
        (UDP_LEN..=udp.len()).contains(&udp_len).then_some((envelope, udp_at + UDP_LEN..udp_at + udp_len))
    }

    /// Bytes in front of the payload.
    #[inline]
    pub fn headers_len(&self) -> usize {
        self.ip_at() + if self.is_ipv4() { IPV4_LEN } else { IPV6_LEN } + UDP_LEN
    }

    /// The lengths that a frame with this envelope can have.
    #[inline]
    pub fn frame_lengths(&self) -> RangeInclusive<usize> {
        // IPv4's length field counts its header too.
        let uncounted = self.ip_at() + if self.is_ipv4() { 0 } else { IPV6_LEN };
        self.headers_len()..=uncounted + usize::from(u16::MAX)
    }

    /// Writes the headers of a datagram that fills the rest of `frame`. The UDP checksum is left out, as zero.
    ///
    /// # Panics
    /// If the length of `frame` is outside [`frame_lengths`](Self::frame_lengths).
    pub fn write(&self, frame: &mut [u8]) {
        assert!(
            self.frame_lengths().contains(&frame.len()),
            "no datagram fills a frame of {} bytes",
            frame.len()
        );
        let (headers, payload) = frame.split_at_mut(self.headers_len());
        headers.copy_from_slice(self.headers(payload.len()).as_bytes());
    }

    /// Writes the UDP checksum into a frame that has this envelope and its payload.
    ///
    /// # Panics
    /// If `frame` is shorter than the headers.
    pub fn write_checksum(&self, frame: &mut [u8]) {
        let udp_at = self.write_partial_checksum(frame);
        let udp = &mut frame[udp_at..];
        // Zero would mean that there is no checksum.
        let checksum = Some(!ones_complement_sum(udp, 0)).filter(|&sum| sum != 0).unwrap_or(u16::MAX);
        udp[CHECKSUM_AT..][..2].copy_from_slice(&checksum.to_be_bytes());
    }

    /// Leaves the pseudo-header's sum as the checksum, for whoever finishes it. Returns where the UDP header is.
    pub(super) fn write_partial_checksum(&self, frame: &mut [u8]) -> usize {
        let udp_at = self.headers_len() - UDP_LEN;
        // Both IP headers end with the two addresses.
        let addresses = &frame[udp_at - if self.is_ipv4() { 8 } else { 32 }..udp_at];
        let sum = ones_complement_sum(addresses, u64::from(UDP) + (frame.len() - udp_at) as u64);
        frame[udp_at + CHECKSUM_AT..][..2].copy_from_slice(&sum.to_be_bytes());
        udp_at
    }

    pub(crate) fn headers(&self, payload_len: usize) -> Headers {
        let (mut bytes, ip_at) = ([0; MAX_HEADERS_LEN], self.ip_at());
        bytes[..6].copy_from_slice(&self.destination_mac);
        bytes[6..ETHERTYPE_AT].copy_from_slice(&self.source_mac);
        if let Some(tag) = self.vlan {
            bytes[ETHERTYPE_AT..][..2].copy_from_slice(&ETHERTYPE_VLAN);
            bytes[ETHERNET_LEN..][..2].copy_from_slice(&tag.to_be_bytes());
        }
        bytes[ip_at - 2..ip_at].copy_from_slice(if self.is_ipv4() {
            &ETHERTYPE_IPV4
        } else {
            &ETHERTYPE_IPV6
        });
        let (inner, length) =
            ip::headers(self.source, self.destination, self.traffic_class, self.hop_limit, payload_len);
        bytes[ip_at..][..inner.len()].copy_from_slice(&inner);
        Headers { bytes, length: (ip_at + length) as u8 }
    }

    /// Where the IP header starts.
    #[inline]
    pub(crate) fn ip_at(&self) -> usize {
        ETHERNET_LEN + if self.vlan.is_some() { VLAN_TAG_LEN } else { 0 }
    }

    #[inline]
    fn is_ipv4(&self) -> bool {
        self.source.is_ipv4() && self.destination.is_ipv4()
    }
}

/// What an IP header in front of UDP says.
struct Network {
    header_len: usize,
    payload_len: usize,
    source: IpAddr,
    destination: IpAddr,
    traffic_class: u8,
    hop_limit: u8,
}

impl Network {
    #[inline]
    fn ipv4(header: &[u8; IPV4_LEN]) -> Option<Self> {
        (header[0] == PLAIN_IPV4 && header[9] == UDP && word(header, 6)? & FRAGMENT_BITS == 0).then_some(
            Self {
                header_len: IPV4_LEN,
                payload_len: usize::from(word(header, 2)?).checked_sub(IPV4_LEN)?,
                source: field::<4>(header, 12)?.into(),
                destination: field::<4>(header, 16)?.into(),
                traffic_class: header[1],
                hop_limit: header[8],
            },
        )
    }

    #[inline]
    fn ipv6(header: &[u8; IPV6_LEN]) -> Option<Self> {
        (header[0] >> 4 == 6 && header[6] == UDP).then_some(Self {
            header_len: IPV6_LEN,
            payload_len: word(header, 4)?.into(),
            source: field::<16>(header, 8)?.into(),
            destination: field::<16>(header, 24)?.into(),
            traffic_class: (word(header, 0)? >> 4) as u8,
            hop_limit: header[7],
        })
    }
}

#[inline]
fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[inline]
fn word(bytes: &[u8], at: usize) -> Option<u16> {
    field(bytes, at).map(u16::from_be_bytes)
}

/// RFC 1071.
fn ones_complement_sum(bytes: &[u8], start: u64) -> u16 {
    let (words, odd) = bytes.as_chunks();
    let last = odd.first().map_or(0, |&byte| u64::from(byte) << 8);
    let mut sum = words.iter().fold(start + last, |sum, &word| sum + u64::from(u16::from_be_bytes(word)));
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> impl Iterator<Item = (Envelope, Vec<u8>)> {
        let ends = [("192.0.2.1:7", "192.0.2.2:9"), ("[2001:db8::1]:7", "[2001:db8::2]:9")];
        ends.into_iter().flat_map(|(from, to)| {
            [None, Some(0x6064)].map(|vlan| {
                let plain = Envelope::new([2; 6], [4; 6], from.parse().unwrap(), to.parse().unwrap());
                let envelope = Envelope { vlan, traffic_class: 0x6a, hop_limit: 3, ..plain };
                let mut frame = vec![0x5a; envelope.headers_len() + 5];
                envelope.write(&mut frame);
                (envelope, frame)
            })
        })
    }

    #[test]
    fn what_is_written_parses_back_with_or_without_padding() {
        for (envelope, mut frame) in samples() {
            let expected = Some((envelope, frame.len() - 5..frame.len()));
            assert_eq!(Envelope::parse(&frame), expected);
            frame.extend([0; 20]);
            assert_eq!(Envelope::parse(&frame), expected);
        }
    }

    #[test]
    fn no_damage_gives_a_payload_outside_the_frame() {
        for (_, frame) in samples() {
            for length in 0..frame.len() {
                assert_eq!(Envelope::parse(&frame[..length]), None);
            }
            for (at, value) in (0..frame.len()).flat_map(|at| (0..=255).map(move |value| (at, value))) {
                let mut damaged = frame.clone();
                damaged[at] = value;
                assert!(Envelope::parse(&damaged).is_none_or(|(_, payload)| damaged.get(payload).is_some()));
            }
        }
    }
}
