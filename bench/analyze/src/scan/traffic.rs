//! What any capture has: totals, protocol shares and conversations.

use std::cmp::Reverse;

use super::layers::{Host, Sighting};
use super::table::Table;
use crate::summary::{Conversation, Share, Summary};

const TOP_CONVERSATIONS: usize = 10;

/// A host, and its port or 0.
pub type End = (Host, u16);

#[derive(Clone, Copy, Default)]
struct Volume {
    packets: u64,
    bytes: u64,
}

impl Volume {
    fn add(&mut self, length: usize) {
        self.packets += 1;
        self.bytes += length as u64;
    }
}

#[derive(Default)]
pub struct Traffic {
    span_ns: Option<(u64, u64)>,
    protocols: Table<&'static str, Volume>,
    conversations: Table<(&'static str, [End; 2]), Volume>,
}

impl Traffic {
    pub fn add(&mut self, sighting: Sighting, protocol: &'static str, ends: Option<[End; 2]>) {
        let now = sighting.time_ns;
        let (first, last) = self.span_ns.unwrap_or((now, now));
        self.span_ns = Some((first.min(now), last.max(now)));
        if let Some(index) = self.protocols.index(protocol, Volume::default) {
            self.protocols[index].add(sighting.length);
        }
        if let Some([a, b]) = ends
            && let Some(index) = self.conversations.index((protocol, [a.min(b), a.max(b)]), Volume::default)
        {
            self.conversations[index].add(sighting.length);
        }
    }

    /// Frames whose conversation found no room.
    pub fn untracked(&self) -> u64 {
        self.conversations.refused()
    }

    /// The services that were seen at all.
    pub fn services(&self) -> impl Iterator<Item = &'static str> {
        self.conversations.iter().filter_map(|((_, ends), _)| service(ends))
    }

    /// A summary with only the general part filled in.
    pub fn summary(&self) -> Summary {
        let mut protocols: Vec<_> = (self.protocols.iter())
            .map(|&(name, Volume { packets, bytes })| Share { protocol: name.into(), packets, bytes })
            .collect();
        protocols.sort_by_key(|share| (Reverse(share.bytes), share.protocol.clone()));

        let mut largest: Vec<_> = self.conversations.iter().collect();
        largest.sort_by_key(|(_, volume)| Reverse(volume.bytes));
        let conversations =
            largest.iter().take(TOP_CONVERSATIONS).map(|((protocol, ends), volume)| Conversation {
                ends: ends.map(|(host, port)| host.with_port(port)),
                protocol: (*protocol).into(),
                service: service(ends).map(Into::into),
                packets: volume.packets,
                bytes: volume.bytes,
            });

        let packets: u64 = protocols.iter().map(|share| share.packets).sum();
        let bytes = protocols.iter().map(|share| share.bytes).sum();
        let duration_ns = self.span_ns.map_or(0, |(first, last)| last - first);
        Summary {
            packets,
            bytes,
            duration_ns,
            mean_packet_bytes: bytes as f64 / packets.max(1) as f64,
            mean_gap_ns: duration_ns as f64 / (packets.max(2) - 1) as f64,
            protocols,
            conversations: conversations.collect(),
            ..Summary::default()
        }
    }
}

/// The name of the TCP connections over which RDMA test programs swap addresses.
pub const SET_UP: &str = "RDMA tool set-up";

fn service([(_, a), (_, b)]: &[End; 2]) -> Option<&'static str> {
    [a.min(b), a.max(b)].into_iter().find_map(|port| {
        Some(match port {
            22 => "SSH",
            25 | 587 => "SMTP",
            53 => "DNS",
            67 | 68 | 546 | 547 => "DHCP",
            80 | 8080 => "HTTP",
            111 | 2049 | 20049 => "NFS",
            123 => "NTP",
            161 | 162 => "SNMP",
            179 => "BGP",
            319 | 320 => "PTP",
            389 | 636 => "LDAP",
            443 | 8443 => "HTTPS",
            445 | 5445 => "SMB",
            514 => "syslog",
            988 => "Lustre",
            3260 => "iSCSI",
            3389 => "RDP",
            4420 => "NVMe-oF",
            5001 | 5201 => "iperf",
            5353 => "mDNS",
            6343 => "sFlow",
            6817..=6819 => "Slurm",
            7174 => "rping",
            11111 => "sockperf",
            // ucx_perftest; perftest, ibv_rc_pingpong and adverb; qperf.
            13337 | 18515 | 19765 => SET_UP,
            _ => return None,
        })
    })
}
