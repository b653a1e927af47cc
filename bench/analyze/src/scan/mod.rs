//! One pass over a capture, in memory that follows the number of flows.
//!
//! `file` yields frames and `layers` strips them, also those that `sflow` finds inside one. RoCE and InfiniBand then pass through `framing` into `flows`,
//! adverb's own wire through `channel` on the way, and TCP through `iwarp` into `mpa`.

mod channel;
mod file;
mod flow;
mod flows;
mod framing;
mod handshakes;
mod iwarp;
mod layers;
mod layout;
mod mpa;
mod reassembly;
mod sequence;
mod sflow;
mod table;
mod tally;
mod traffic;

use std::io::Read;

use adverb::wire::ROCE_PORT;
use adverb::wire::channel::{DATAGRAM, HELLO};
use adverb::wire::ip::UDP_LEN;
use anyhow::{Result, bail};

pub use self::channel::CHANNEL;
use self::file::Frame;
use self::framing::Carried;
pub use self::iwarp::IWARP;
use self::layers::{Bytes, Content, Host, Ip, Sighting};
pub use self::layout::Layout;
use self::sflow::Sample;
pub use self::table::MAX_ENTRIES;
use self::traffic::End;
use super::clues::Clues;
use super::summary::{Rdma, SCHEMA, Summary};

/// The protocols that carry InfiniBand's transport.
pub const RDMA_PROTOCOLS: [&str; 3] = [framing::ROCE_V2, framing::ROCE_V1, framing::INFINIBAND];
const UDP: u8 = 17;

/// Counts everything in a capture. The summary still lacks its words.
pub fn scan(input: impl Read) -> Result<(Summary, Clues)> {
    let mut scanner = Scanner::default();
    let complete = file::read_frames(input, |frame| scanner.add(&frame))?;
    let Scanner { traffic, mut flows, channels, iwarp, mut clues, .. } = scanner;
    let channels = channels.finish(&mut flows, &mut clues);
    let mut summary =
        Summary { schema: SCHEMA, rdma: Rdma { channels, ..flows.finish(&mut clues) }, ..traffic.summary() };
    if let Some((link_type, frames)) = clues.unknown_link
        && frames == summary.packets
    {
        bail!(
            "its link type is {link_type}, and only Ethernet, Linux cooked, raw IP, loopback, ERF and InfiniBand \
             captures can be read"
        );
    }
    iwarp.finish(&mut summary.rdma, &mut clues);
    clues.cut_off = !complete;
    clues.untracked_frames = traffic.untracked();
    clues.saw_set_up = traffic.services().any(|service| service == traffic::SET_UP);
    clues.saw_ssh = traffic.services().any(|service| service == "SSH");
    Ok((summary, clues))
}

#[derive(Default)]
struct Scanner {
    traffic: traffic::Traffic,
    roce_v2: framing::RoceV2,
    flows: flows::Flows,
    channels: channel::Channels,
    iwarp: iwarp::Iwarp,
    clues: Clues,
}

/// A frame's protocol, and the ends of its conversation.
type Class = (&'static str, Option<[End; 2]>);

impl Scanner {
    fn add(&mut self, frame: &Frame<'_>) {
        let (sighting, content) = layers::strip(frame);
        if let Content::Ip(ip) = &content
            && ip.protocol == UDP
            && let Some(mut samples) = sflow::samples(ip, frame.time_ns).map(Iterator::peekable)
            && samples.peek().is_some()
        {
            return samples.for_each(|sample| self.add_sample(&sample));
        }
        self.clues.truncated += u64::from(sighting.truncated);
        self.clues.snapped += u64::from(!sighting.truncated && frame.captured.len() < sighting.length);
        self.add_content(frame, sighting, content);
    }

    fn add_sample(&mut self, sample: &Sample<'_>) {
        self.clues.samples += 1;
        self.clues.sampling_rate = self.clues.sampling_rate.max(sample.rate);
        let (sighting, content) = layers::strip(&sample.frame);
        self.add_content(&sample.frame, Sighting { sampled: true, ..sighting }, content);
    }

    fn add_content(&mut self, frame: &Frame<'_>, sighting: Sighting, content: Content<'_>) {
        let (protocol, ends) = match content {
            Content::Ip(ip) => self.add_ip(&ip, sighting),
            Content::RoceV1(bytes) => (framing::ROCE_V1, self.add_routed(framing::roce_v1(bytes), sighting)),
            Content::InfiniBand(bytes) => {
                (framing::INFINIBAND, self.add_routed(framing::infiniband(bytes), sighting))
            }
            Content::Pause => {
                self.clues.pause_frames += 1;
                ("pause", None)
            }
            Content::Other(name) => (name, None),
            Content::UnknownLink => {
                self.clues.unknown_link.get_or_insert((frame.link_type, 0)).1 += 1;
                ("unreadable", None)
            }
        };
        self.traffic.add(sighting, protocol, ends);
    }

    fn add_routed(&mut self, packet: Option<Carried<'_>>, sighting: Sighting) -> Option<[End; 2]> {
        let packet = packet?;
        self.flows.add(packet, sighting);
        Some([(packet.source, 0), (packet.destination, 0)])
    }

    fn add_ip(&mut self, ip: &Ip<'_>, sighting: Sighting) -> Class {
        let ends = |from, to| Some([(Host::Ip(ip.source), from), (Host::Ip(ip.destination), to)]);
        let with_ports = || ends(ip.payload.u16(0)?, ip.payload.u16(2)?);
        match ip.protocol {
            UDP => {
                let found = self.roce_v2.split(ip, &mut self.clues, |packet| match packet.protocol {
                    CHANNEL => self.channels.add(packet, sighting, &mut self.flows),
                    _ => self.flows.add(packet, sighting),
                });
                // RoCE's source ports only spread its flows over paths.
                found.map_or_else(|| ("UDP", with_ports()), |protocol| (protocol, ends(0, 0)))
            }
            6 if self.iwarp.add(ip, sighting).is_some() => (iwarp::IWARP, with_ports()),
            6 => ("TCP", with_ports()),
            1 | 58 => {
                self.add_icmp(ip.protocol, ip.payload);
                (if ip.protocol == 1 { "ICMP" } else { "ICMPv6" }, ends(0, 0))
            }
            _ => ("other IP", ends(0, 0)),
        }
    }

    /// Notes errors that quote a RoCEv2 packet.
    fn add_icmp(&mut self, protocol: u8, message: Bytes<'_>) -> Option<()> {
        let quoted = message.skip(8)?;
        let (protocol_at, udp) =
            if protocol == 1 { (9, usize::from(quoted.u8(0)? & 0x0f) * 4) } else { (6, 40) };
        // A channel finds the path's MTU by sending what may be too big.
        let is_probe = matches!(quoted.u8(udp + UDP_LEN), Some(DATAGRAM | HELLO));
        (quoted.u8(protocol_at)? == UDP && quoted.u16(udp + 2)? == ROCE_PORT).then_some(())?;
        let mtu = match (protocol, message.array(0)?) {
            (1, [3, 4]) if !is_probe => message.u16(6)?.into(),
            (58, [2, _]) if !is_probe => message.u32(4)?,
            (1, [3, 3]) | (58, [1, 4]) => {
                self.clues.port_unreachable = true;
                return None;
            }
            _ => return None,
        };
        self.clues.icmp_mtu = Some(self.clues.icmp_mtu.map_or(mtu, |known| known.min(mtu)));
        Some(())
    }
}
