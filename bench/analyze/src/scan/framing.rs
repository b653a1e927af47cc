//! Finds InfiniBand transport packets in RoCEv2, RoCE v1 and native frames, and checks their ICRC.

use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;

use adverb::wire::channel::{DATAGRAM, HEADER_LEN};
use adverb::wire::icrc::{self, Seed};
use adverb::wire::ip::UDP_LEN;
use adverb::wire::{BTH_LEN, DEFAULT_PKEY, GRH_LEN, ICRC_LEN, MAX_OVERHEAD, Position, ROCE_PORT};
use foldhash::HashSet;

use super::channel::{CHANNEL, stated_length};
use super::layers::{Bytes, Host, Ip};
use super::layout::Layout;
use super::table::MAX_ENTRIES;
use super::tally::Check;
use crate::clues::Clues;

const LRH_LEN: usize = 8;
const MIN_PACKET: usize = BTH_LEN + ICRC_LEN;
/// The longest packet on a network, and in the capture that an `shm` device writes.
const MAX_SEGMENT: usize = 4096 + MAX_OVERHEAD;
const MAX_PACKET: usize = 16_384 + MAX_OVERHEAD;
/// Where else adverb's devices receive.
const LATER_DEVICE_PORTS: RangeInclusive<u16> = 24791..=25046;
/// Segment lengths whose ICRC is tried for one datagram, which bounds the work that a crafted one causes.
const MAX_GUESSES: usize = 16;

pub const ROCE_V2: &str = "RoCEv2";
pub const ROCE_V1: &str = "RoCE v1";
pub const INFINIBAND: &str = "InfiniBand";

/// A packet from its BTH to its ICRC, with what the layers around it said.
#[derive(Clone, Copy)]
pub struct Carried<'a> {
    pub protocol: &'static str,
    pub source: Host,
    pub destination: Host,
    /// The UDP destination port, or 0.
    pub port: u16,
    /// Only IP has ECN.
    pub traffic_class: Option<u8>,
    pub bytes: Bytes<'a>,
    pub icrc: Check,
    /// More packets follow it in `bytes`, where the capture does not show them.
    pub hides_more: bool,
}

/// Reads a RoCE v1 frame, from its GRH on.
pub fn roce_v1(frame: Bytes<'_>) -> Option<Carried<'_>> {
    let gid = |at| Some(Host::Ip(Ipv6Addr::from(frame.array::<16>(at)?).to_canonical()));
    let bytes = frame.skip(GRH_LEN)?;
    Some(routed(ROCE_V1, [gid(8)?, gid(24)?], &masked_global_route(frame)?, bytes))
}

/// Reads a native frame, from its LRH on.
pub fn infiniband(frame: Bytes<'_>) -> Option<Carried<'_>> {
    let mut local_route: [u8; LRH_LEN] = frame.array(0)?;
    let hosts = [Host::Lid(frame.u16(6)?), Host::Lid(frame.u16(2)?)];
    let rest = frame.skip(LRH_LEN)?;
    match local_route[1] & 3 {
        2 => {
            // Switches may change the virtual lane.
            local_route[0] |= 0xf0;
            Some(routed(INFINIBAND, hosts, &local_route, rest))
        }
        3 => Some(routed(INFINIBAND, hosts, &masked_global_route(rest)?, rest.skip(GRH_LEN)?)),
        _ => None,
    }
}

/// An LRH and a GRH as the ICRC sees them: without traffic class, flow label, hop limit or any of the LRH.
fn masked_global_route(grh: Bytes<'_>) -> Option<[u8; LRH_LEN + GRH_LEN]> {
    let mut masked = [0xff; LRH_LEN + GRH_LEN];
    let header = &mut masked[LRH_LEN..];
    header.copy_from_slice(&grh.array::<GRH_LEN>(0)?);
    header[0] |= 0x0f;
    [header[1], header[2], header[3], header[7]] = [0xff; 4];
    Some(masked)
}

fn routed<'a>(
    protocol: &'static str,
    hosts: [Host; 2],
    masked_route: &[u8],
    bytes: Bytes<'a>,
) -> Carried<'a> {
    let whole = bytes.whole().filter(|packet| packet.len() >= MIN_PACKET);
    let icrc = whole.and_then(<[u8]>::split_last_chunk).map_or(Check::NotMade, |(covered, icrc)| {
        let mut hasher = crc32fast::Hasher::new();
        for part in [masked_route, &covered[..4], &[0xff], &covered[5..]] {
            hasher.update(part);
        }
        Check::of(hasher.finalize() == u32::from_le_bytes(*icrc))
    });
    let [source, destination] = hosts;
    Carried { protocol, source, destination, port: 0, traffic_class: None, bytes, icrc, hides_more: false }
}

/// Recognises RoCEv2 datagrams, and splits those that GSO or GRO merged.
#[derive(Default)]
pub struct RoceV2 {
    /// Ports other than 4791 on which a right ICRC has proved that RoCE arrives.
    proven: HashSet<(IpAddr, u16)>,
    /// The segment length of the last merged datagram, which is the best guess for the next.
    last_segment: usize,
}

impl RoceV2 {
    /// Passes the packets in a UDP datagram to `visit`. Returns the protocol of the first, if it is RoCE or a channel.
    pub fn split<'a>(
        &mut self,
        ip: &Ip<'a>,
        clues: &mut Clues,
        mut visit: impl FnMut(Carried<'a>),
    ) -> Option<&'static str> {
        let (port, mut datagram) = (ip.payload.u16(2)?, ip.payload.skip(UDP_LEN)?);
        let stated = stated_length(datagram).filter(|&length| is_batch(datagram, length));
        let expected = port == ROCE_PORT || stated.is_some() || self.proven.contains(&(ip.destination, port));
        if !expected && !looks_like_bth(datagram) {
            return None;
        }
        let mut single = Check::NotMade;
        let mut segment = None;
        if ip.fragmented {
            datagram =
                datagram.with_length(usize::from(ip.payload.u16(4).unwrap_or(0)).saturating_sub(UDP_LEN));
        } else if stated.is_some_and(|length| length < datagram.length) {
            segment = stated;
        } else if stated.is_some() {
            single = check(ip, datagram, 0);
        } else {
            single = check(ip, datagram, 0);
            segment = if single == Check::Right { None } else { self.segment_length(ip, datagram) };
        }
        let first = segment.map_or(single, |length| check(ip, datagram.take(length), 0));
        if !expected {
            let is_adverb = LATER_DEVICE_PORTS.contains(&port) || ip.payload.u16(0) == Some(ROCE_PORT);
            if first != Check::Right && !is_adverb {
                return None;
            }
            if first == Check::Right && self.proven.len() < MAX_ENTRIES {
                self.proven.insert((ip.destination, port));
            }
        }

        let packet = Carried {
            protocol: protocol_of(datagram),
            source: Host::Ip(ip.source),
            destination: Host::Ip(ip.destination),
            port,
            traffic_class: Some(ip.traffic_class),
            bytes: datagram,
            icrc: first,
            hides_more: false,
        };
        let Some(segment) = segment else {
            let hides_more = first == Check::NotMade && !ip.fragmented && is_several(datagram);
            clues.fragmented += u64::from(ip.fragmented);
            clues.merged += u64::from(hides_more);
            clues.merged_unseen += u64::from(hides_more);
            clues.rewritten_ids += u64::from(first == Check::Wrong && fits_another_id(ip, datagram));
            visit(Carried { hides_more, ..packet });
            return Some(packet.protocol);
        };
        clues.merged += 1;
        for (index, rest) in segments(datagram, segment).enumerate() {
            let bytes = rest.take(segment);
            let hides_more =
                rest.length > segment && rest.skip(segment).is_some_and(|next| !shows_headers(next));
            let icrc = if index == 0 { first } else { check(ip, bytes, index) };
            let protocol = protocol_of(bytes);
            // The hidden packets of a RoCE batch count as payload, while a channel's offsets account for them.
            let bytes = if hides_more && protocol == ROCE_V2 { rest } else { bytes };
            visit(Carried { protocol, bytes, icrc, hides_more, ..packet });
            if hides_more {
                clues.merged_unseen += 1;
                break;
            }
        }
        Some(packet.protocol)
    }

    /// The length of a merged datagram's segments, which no header gives.
    ///
    /// A guess needs a second BTH in the right place, and then a right ICRC on one of the first two segments.
    fn segment_length(&mut self, ip: &Ip<'_>, datagram: Bytes<'_>) -> Option<usize> {
        let partition = datagram.u16(2)?;
        let longest = MAX_SEGMENT.min(datagram.captured.len());
        let guesses = [self.last_segment].into_iter().chain((MIN_PACKET..=longest).step_by(4));
        let mut plausible = guesses.filter(|&length| {
            length >= MIN_PACKET
                && datagram.u16(length + 2) == Some(partition)
                && segments(datagram, length).take(2).all(|rest| {
                    let segment = rest.take(length);
                    !shows_headers(segment)
                        || stated_length(segment).is_some()
                        || segment.u8(0).and_then(|code| Layout::of(code)?.parse(segment)).is_some()
                })
        });
        self.last_segment = plausible.by_ref().take(MAX_GUESSES).find(|&length| {
            let mut first_two = segments(datagram, length).take(2).enumerate();
            first_two.any(|(index, rest)| check(ip, rest.take(length), index) == Check::Right)
        })?;
        Some(self.last_segment)
    }
}

fn protocol_of(packet: Bytes<'_>) -> &'static str {
    if stated_length(packet).is_some() { CHANNEL } else { ROCE_V2 }
}

/// Whether a BTH follows a first packet of `length` bytes, or nothing that the capture shows.
fn is_batch(datagram: Bytes<'_>, length: usize) -> bool {
    datagram.u16(length + 2).is_none_or(|partition| partition == DEFAULT_PKEY)
}

/// Checks a datagram's segment as if it had travelled alone. A channel's datagrams have a check of their own.
fn check(ip: &Ip<'_>, segment: Bytes<'_>, index: usize) -> Check {
    if segment.whole().is_none() || segment.u8(0) == Some(DATAGRAM) && stated_length(segment).is_some() {
        return Check::NotMade;
    }
    // GSO counts the IPv4 ID up. GRO may merge datagrams with any IDs, and keeps only the first.
    Check::of(mismatch(ip, segment, index as u16) == Some(0) || index > 0 && fits_another_id(ip, segment))
}

fn fits_another_id(ip: &Ip<'_>, packet: Bytes<'_>) -> bool {
    ip.source.is_ipv4() && mismatch(ip, packet, 0).and_then(|by| icrc::solve_id(by, packet.length)).is_some()
}

/// How a segment's ICRC differs from the right one, under the headers that it has on the wire.
fn mismatch(ip: &Ip<'_>, segment: Bytes<'_>, id_step: u16) -> Option<u32> {
    let packet =
        segment.whole().filter(|packet| packet.len() <= MAX_PACKET || stated_length(segment).is_some())?;
    let mut buffer = [0; 60 + UDP_LEN];
    let headers = buffer.get_mut(..ip.header_len + UDP_LEN)?;
    headers.copy_from_slice(ip.packet.captured.get(..headers.len())?);
    let mut set = |at: usize, value: u16| headers[at..at + 2].copy_from_slice(&value.to_be_bytes());
    let udp_len = UDP_LEN + packet.len();
    set(ip.header_len + 4, udp_len as u16);
    if ip.source.is_ipv4() {
        set(2, (ip.header_len + udp_len) as u16);
        set(4, ip.packet.u16(4)?.wrapping_add(id_step));
    } else {
        set(4, (ip.header_len - 40 + udp_len) as u16);
    }
    icrc::mismatch(Seed::of_headers(headers)?, packet)
}

/// What remains of `datagram` at the start of each segment.
fn segments(datagram: Bytes<'_>, length: usize) -> impl Iterator<Item = Bytes<'_>> {
    (0..datagram.length).step_by(length).filter_map(move |start| datagram.skip(start))
}

/// Whether the snap length left a packet's headers, or all that there is of it.
fn shows_headers(packet: Bytes<'_>) -> bool {
    let needed = match packet.u8(0) {
        Some(DATAGRAM) => HEADER_LEN,
        code => code.and_then(Layout::of).map_or(BTH_LEN, Layout::headers_len),
    };
    packet.captured.len() >= needed.min(packet.length)
}

/// The test that a datagram to another port than 4791 passes before its ICRC is tried.
fn looks_like_bth(datagram: Bytes<'_>) -> bool {
    datagram.length >= MIN_PACKET
        && datagram.length.is_multiple_of(4)
        && matches!(datagram.array(0), Some([code, flags, 0x7f | 0xff, 0xff]) if flags & 0x0f == 0 && Layout::is_known(code))
}

/// Whether a datagram cannot be one packet, by its length and its first opcode.
fn is_several(datagram: Bytes<'_>) -> bool {
    let Some(layout) = datagram.u8(0).and_then(Layout::of) else { return false };
    let (opcode, payload) = (layout.opcode, datagram.length.saturating_sub(layout.headers_len() + ICRC_LEN));
    match opcode.position() {
        _ if !opcode.has_payload() => payload > 0,
        Position::First | Position::Middle => payload > 4096 || payload > 256 && !payload.is_power_of_two(),
        Position::Last | Position::Only => payload > 4096,
    }
}
