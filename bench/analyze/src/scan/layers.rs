//! Strips link headers, VLAN tags, mirroring tunnels and IP from a frame.

use std::fmt;
use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr};

use adverb::wire::GRH_LEN;
use etherparse::LaxIpSlice;
use foldhash::fast::FixedState;

use super::file::Frame;

/// Tunnels within tunnels that are followed.
const MAX_DEPTH: u8 = 4;
const VXLAN_PORT: u16 = 4789;

/// Bytes of which the capture may hold only the first few.
#[derive(Clone, Copy, Debug)]
pub struct Bytes<'a> {
    pub captured: &'a [u8],
    pub length: usize,
}

impl<'a> Bytes<'a> {
    /// All but the first `count`, if there are that many.
    pub fn skip(self, count: usize) -> Option<Self> {
        let captured = self.captured.get(count..).unwrap_or_default();
        Some(Self { captured, length: self.length.checked_sub(count)? })
    }

    /// At most the first `count`.
    pub fn take(self, count: usize) -> Self {
        Self { captured: &self.captured[..count.min(self.captured.len())], length: count.min(self.length) }
    }

    /// With the length that a header states. If that is more, the rest was cut off before the capture.
    pub fn with_length(self, length: usize) -> Self {
        Self { length, ..self.take(length) }
    }

    /// The bytes, if none is missing.
    pub fn whole(self) -> Option<&'a [u8]> {
        (self.captured.len() == self.length).then_some(self.captured)
    }

    pub fn array<const N: usize>(self, at: usize) -> Option<[u8; N]> {
        self.captured.get(at..)?.first_chunk().copied()
    }

    pub fn u8(self, at: usize) -> Option<u8> {
        self.captured.get(at).copied()
    }

    pub fn u16(self, at: usize) -> Option<u16> {
        self.array(at).map(u16::from_be_bytes)
    }

    pub fn u32(self, at: usize) -> Option<u32> {
        self.array(at).map(u32::from_be_bytes)
    }
}

/// A sender or a receiver. RoCE v1's GIDs count as IP addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Host {
    Ip(IpAddr),
    Lid(u16),
}

impl Host {
    /// With a port, unless that is 0.
    pub fn with_port(self, port: u16) -> String {
        match self {
            Self::Ip(ip) if port != 0 => SocketAddr::new(ip, port).to_string(),
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Lid(lid) => write!(f, "LID {lid}"),
        }
    }
}

/// When and where a frame was seen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sighting {
    pub time_ns: u64,
    /// Tells the interfaces, and the directions on each, apart. `tcpdump -i any` sees a packet at several.
    pub tap: u64,
    /// Of the frame, without what the capturing card put in front.
    pub length: usize,
    /// A switch cut the frame short before it was captured.
    pub truncated: bool,
    /// It is one of a few that a switch picked, so the frames around it are missing.
    pub sampled: bool,
}

impl Sighting {
    /// Gives `bytes` their stated length, and the frame too if that makes it longer.
    fn restore<'a>(&mut self, bytes: Bytes<'a>, stated: usize) -> Bytes<'a> {
        self.truncated |= stated > bytes.length;
        self.length += stated.saturating_sub(bytes.length);
        bytes.with_length(stated)
    }
}

/// An IP packet.
#[derive(Clone, Copy)]
pub struct Ip<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub traffic_class: u8,
    /// It is the first of several fragments.
    pub fragmented: bool,
    /// From the start of the IP header.
    pub packet: Bytes<'a>,
    pub header_len: usize,
    pub payload: Bytes<'a>,
}

/// The innermost thing in a frame.
pub enum Content<'a> {
    Ip(Ip<'a>),
    /// From the GRH to the ICRC.
    RoceV1(Bytes<'a>),
    /// From the LRH to the ICRC.
    InfiniBand(Bytes<'a>),
    /// IEEE 802.3x or priority flow control.
    Pause,
    /// Known by name alone.
    Other(&'static str),
    UnknownLink,
}

/// `Other` if the headers are cut off or make no sense.
pub fn strip<'a>(frame: &Frame<'a>) -> (Sighting, Content<'a>) {
    let tap = u64::from(frame.interface) << 40;
    let mut sighting = Sighting { time_ns: frame.time_ns, tap, length: frame.length, ..Sighting::default() };
    let bytes = Bytes { captured: frame.captured, length: frame.length };
    let content = link(frame.link_type, bytes, &mut sighting);
    (sighting, content.unwrap_or(Content::Other("unreadable")))
}

/// The numbers are tcpdump.org's LINKTYPE values.
fn link<'a>(link_type: u16, bytes: Bytes<'a>, sighting: &mut Sighting) -> Option<Content<'a>> {
    match link_type {
        1 => ethernet(bytes, 0, sighting),
        0 | 108 => ip(bytes.skip(4)?, 0, sighting),
        12 | 14 | 101 | 228 | 229 => ip(bytes, 0, sighting),
        113 => {
            sighting.tap |= u64::from(bytes.u32(0)?);
            ether_type(bytes.u16(14)?, bytes.skip(16)?, 0, sighting)
        }
        276 => {
            sighting.tap |= u64::from(bytes.u32(4)?) << 8 | u64::from(bytes.u8(10)?);
            ether_type(bytes.u16(0)?, bytes.skip(20)?, 0, sighting)
        }
        197 => erf(bytes, sighting),
        247 => infiniband(bytes, sighting),
        _ => Some(Content::UnknownLink),
    }
}

/// Endace's record format, which ibdump writes.
fn erf<'a>(record: Bytes<'a>, sighting: &mut Sighting) -> Option<Content<'a>> {
    const MORE_HEADERS: u8 = 0x80;
    let seconds_32_32 = u128::from(u64::from_le_bytes(record.array(0)?));
    sighting.time_ns = ((seconds_32_32 * 1_000_000_000 + (1 << 31)) >> 32) as u64;
    sighting.length = record.u16(14)?.into();
    let kind = record.u8(8)?;
    let (mut more, mut start) = (kind, 16);
    while more & MORE_HEADERS != 0 {
        (more, start) = (record.u8(start)?, start + 8);
    }
    let length = sighting.length;
    let body = |start| Some(record.skip(start)?.with_length(length));
    match kind & !MORE_HEADERS {
        21 => infiniband(body(start)?, sighting),
        2 | 11 | 16 | 20 => ethernet(body(start + 2)?, 0, sighting),
        _ => Some(Content::Other("other")),
    }
}

fn infiniband<'a>(frame: Bytes<'a>, sighting: &mut Sighting) -> Option<Content<'a>> {
    // The LRH's length, in words, leaves out the variant CRC.
    Some(Content::InfiniBand(sighting.restore(frame, usize::from(frame.u16(4)? & 0x7ff) * 4)))
}

fn ethernet<'a>(frame: Bytes<'a>, depth: u8, sighting: &mut Sighting) -> Option<Content<'a>> {
    ether_type(frame.u16(12)?, frame.skip(14)?, depth, sighting)
}

fn ether_type<'a>(
    mut kind: u16,
    mut bytes: Bytes<'a>,
    depth: u8,
    sighting: &mut Sighting,
) -> Option<Content<'a>> {
    while matches!(kind, 0x8100 | 0x88a8 | 0x9100) {
        (kind, bytes) = (bytes.u16(2)?, bytes.skip(4)?);
    }
    Some(match kind {
        0x0800 | 0x86dd => return ip(bytes, depth, sighting),
        0x8915 => Content::RoceV1(sighting.restore(bytes, GRH_LEN + usize::from(bytes.u16(4)?))),
        0x8808 => Content::Pause,
        0x0806 => Content::Other("ARP"),
        0x88cc => Content::Other("LLDP"),
        _ => Content::Other("other"),
    })
}

fn ip<'a>(bytes: Bytes<'a>, depth: u8, sighting: &mut Sighting) -> Option<Content<'a>> {
    let (slice, _) = LaxIpSlice::from_slice(bytes.captured).ok()?;
    let (traffic_class, stated, header_len, is_later_fragment) = match &slice {
        LaxIpSlice::Ipv4(v4) => {
            let header = v4.header();
            let offset = header.fragments_offset().value();
            (bytes.u8(1)?, usize::from(header.total_len()), header.slice().len(), offset != 0)
        }
        LaxIpSlice::Ipv6(v6) => {
            let (header, extensions) = (v6.header(), v6.extensions());
            let later = extensions.clone().into_iter().any(|extension| {
                matches!(extension, etherparse::Ipv6ExtensionSlice::Fragment(part) if part.fragment_offset().value() != 0)
            });
            let stated =
                if header.payload_length() == 0 { 0 } else { 40 + usize::from(header.payload_length()) };
            (header.traffic_class(), stated, 40 + extensions.slice().len(), later)
        }
    };
    if is_later_fragment {
        return Some(Content::Other("IP fragment"));
    }
    // Segmentation offload may leave the length 0.
    let packet = if stated == 0 { bytes } else { sighting.restore(bytes, stated) };
    let packet = Ip {
        source: slice.source_addr(),
        destination: slice.destination_addr(),
        protocol: slice.payload_ip_number().0,
        traffic_class,
        fragmented: slice.is_fragmenting_payload(),
        packet,
        header_len,
        payload: packet.skip(header_len)?,
    };
    // A tunnel's first fragment holds the headers of the frame inside, which then looks cut short.
    let inner = if depth < MAX_DEPTH { tunnel(&packet, depth + 1, sighting) } else { None };
    inner.or(Some(Content::Ip(packet)))
}

/// Looks inside VXLAN, and the GRE and ERSPAN in which switches mirror a port.
fn tunnel<'a>(outer: &Ip<'a>, depth: u8, sighting: &mut Sighting) -> Option<Content<'a>> {
    let bytes = outer.payload;
    match outer.protocol {
        17 if bytes.u16(2)? == VXLAN_PORT => ethernet(bytes.skip(16)?, depth, sighting),
        47 => {
            const SEQUENCED: u8 = 0x10;
            let flags = bytes.u8(0)?;
            let inner = bytes.skip(4 + 4 * (flags & 0xb0).count_ones() as usize)?;
            match bytes.u16(2)? {
                // The tap is the switch, the session, and type II's port or type III's engine and direction
                // (draft-foschiano-erspan-03, sections 4.2 and 4.3).
                0x88be if flags & SEQUENCED != 0 => {
                    mirrored_at((outer.source, inner.u16(2)? & 0x3ff, inner.u32(4)? & 0xf_ffff), sighting);
                    ethernet(inner.skip(8)?, depth, sighting)
                }
                0x22eb => {
                    let options = inner.u16(10)?;
                    mirrored_at((outer.source, inner.u16(2)? & 0x3ff, u32::from(options & 0x3f8)), sighting);
                    let inner = inner.skip(12 + 8 * usize::from(options & 1))?;
                    let starts_at_ip = options >> 10 & 0x1f == 2;
                    if starts_at_ip { ip(inner, depth, sighting) } else { ethernet(inner, depth, sighting) }
                }
                0x6558 | 0x88be | 0x8949 => ethernet(inner, depth, sighting),
                0x0800 | 0x86dd => ip(inner, depth, sighting),
                _ => None,
            }
        }
        _ => None,
    }
}

/// Tells a switch's mirror points apart, since a frame that passes two of them is captured twice.
fn mirrored_at(point: (IpAddr, u16, u32), sighting: &mut Sighting) {
    sighting.tap ^= FixedState::default().hash_one(point);
}
