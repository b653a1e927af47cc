//! The ports of kernel RDMA devices as plain data: which to take, with which GID, and how to address a peer.
//!
//! Nothing here calls libibverbs, so fabrics that are not at hand can be tested on tables.

#![forbid(unsafe_code)]
#![cfg_attr(not(feature = "verbs"), allow(dead_code))]

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::net::IpAddr;

use crate::error::{Error, Result};
use crate::net::is_link_local;
use crate::types::{Address, Gid, GidEntry, LinkLayer, Obstacle};
use crate::wire::ROCE_PORT;

/// The time to live of routed packets, as Linux gives its own.
const HOP_LIMIT: u8 = 64;

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    InfiniBand,
    Roce,
    Iwarp,
}

/// How far a port has come up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    Down,
    /// InfiniBand: the link is up, and no subnet manager has configured it.
    Unmanaged,
    Active,
}

/// One port of one device.
#[derive(Clone, Debug)]
pub struct Port {
    pub device: String,
    pub number: u8,
    pub fabric: Fabric,
    pub state: PortState,
    pub lid: u16,
    pub mtu: u32,
    pub max_message: u32,
    /// The signalling rate, or 0 if it is unknown.
    pub mbit_per_s: u32,
    /// Even local packets need a global route header, as on a virtual function.
    pub needs_grh: bool,
    pub gids: Vec<GidEntry>,
    /// The IP addresses that lead to it, where its GIDs are not addresses: IPoIB's or iWARP's.
    pub addresses: Vec<IpAddr>,
}

/// What the user and the routing table say about the port to take.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wish<'a> {
    pub device: Option<&'a str>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    /// An address that the port must have.
    pub address: Option<IpAddr>,
    /// The source address of the route to the peer. A port that has it wins.
    pub routed: Option<IpAddr>,
}

/// The fields of an address vector that depend on the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub lid: u16,
    /// The hop limit of the global route header, if one is needed.
    pub hop_limit: Option<u8>,
}

/// Picks the port and the GID that `wish` describes, or else the best active ones.
pub fn choose<'p>(ports: &'p [Port], wish: &Wish<'_>) -> Result<(&'p Port, &'p GidEntry)> {
    let fits = |port: &&Port| {
        wish.device.is_none_or(|name| port.device == name)
            && wish.port.is_none_or(|number| port.number == number)
            && wish.address.is_none_or(|address| port.has(address))
    };
    // The first of equals wins, so that all hosts of one kind choose alike.
    let best = ports.iter().filter(fits).min_by_key(|port| {
        let routed = wish.routed.is_some_and(|address| port.has(address));
        let addressed = port.fabric == Fabric::InfiniBand || port.ip_addresses().any(|ip| !is_link_local(ip));
        Reverse((port.obstacle().is_none(), routed, addressed, port.fabric != Fabric::Iwarp, port.mbit_per_s))
    });
    let Some(port) = best else {
        let known: Vec<_> = ports.iter().map(Port::name).collect();
        let known = if known.is_empty() { "none".into() } else { known.join(" and ") };
        return Err(Error::new(libc::ENODEV, format!("no RDMA port of this host fits; it has {known}")));
    };
    if let Some(obstacle) = port.obstacle() {
        return Err(Error::new(libc::ENETDOWN, format!("{}: {obstacle}", port.name())));
    }
    let gid = match wish.gid_index {
        Some(index) => port.gids.iter().find(|entry| entry.index == u32::from(index)).ok_or_else(|| {
            let known: Vec<_> =
                port.gids.iter().map(|entry| format!("{} is {}", entry.index, entry.gid)).collect();
            Error::invalid(format!("{} has no GID at index {index}: {}", port.name(), known.join(", ")))
        })?,
        None => port.best_gid(wish.address.or(wish.routed)),
    };
    Ok((port, gid))
}

impl Port {
    /// The name that opens it.
    pub fn name(&self) -> String {
        match self.number {
            1 => format!("verbs:{}", self.device),
            number => format!("verbs:{},port={number}", self.device),
        }
    }

    /// Why it cannot carry traffic, and the command that helps.
    pub fn obstacle(&self) -> Option<Obstacle> {
        let interface =
            self.gids.first().map(|entry| entry.interface.as_str()).filter(|name| !name.is_empty());
        let interface = interface.unwrap_or("INTERFACE");
        match (self.state, self.fabric) {
            (PortState::Unmanaged, _) => Some(Obstacle::new(
                "no subnet manager has configured the port",
                "sudo systemctl start opensm",
            )),
            (PortState::Down, Fabric::InfiniBand) => Some(Obstacle::new(
                "the port has no link: check its cable and switch",
                format!("ibstat {} {}", self.device, self.number),
            )),
            (PortState::Down, _) => {
                Some(Obstacle::new("the port is down", format!("sudo ip link set {interface} up")))
            }
            _ if self.gids.is_empty() || self.fabric == Fabric::Iwarp && self.addresses.is_empty() => {
                Some(Obstacle::new(
                    "the port has no IP address in this network namespace, or another RDMA device serves it",
                    format!("sudo ip address add ADDRESS/PREFIX dev {interface}"),
                ))
            }
            _ => None,
        }
    }

    /// What its packets travel as, where no GID says otherwise.
    pub fn link_layer(&self) -> LinkLayer {
        match self.fabric {
            Fabric::InfiniBand => LinkLayer::InfiniBand,
            Fabric::Roce => LinkLayer::RoceV2,
            Fabric::Iwarp => LinkLayer::Iwarp,
        }
    }

    /// The IP addresses that lead to it.
    pub fn ip_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let in_gids = self.gids.iter().filter(|_| self.fabric == Fabric::Roce).map(|entry| entry.gid.ip());
        in_gids.chain(self.addresses.iter().copied())
    }

    pub fn has(&self, address: IpAddr) -> bool {
        self.ip_addresses().any(|own| own == address)
    }

    /// The GID that is `preferred`, else IPv4, else global IPv6; RoCE v2 before v1. The port must have one.
    pub fn best_gid(&self, preferred: Option<IpAddr>) -> &GidEntry {
        let rank = |entry: &&GidEntry| {
            let ip = entry.gid.ip();
            let (wanted, v2) = (Some(ip) == preferred, entry.link_layer == LinkLayer::RoceV2);
            Reverse((self.fabric == Fabric::Roce).then_some((wanted, v2, ip.is_ipv4(), !is_link_local(ip))))
        };
        self.gids.iter().min_by_key(rank).expect("a port without an obstacle has a GID")
    }

    /// The GID to reach `peer` from, where the route to it leaves from `routed`.
    ///
    /// The peer may have been named by an address on another network, so without a fitting GID `default` stays.
    pub fn gid_toward<'p>(
        &'p self,
        default: &'p GidEntry,
        peer: IpAddr,
        routed: Option<IpAddr>,
    ) -> &'p GidEntry {
        let alike = |ip: IpAddr| (ip.is_ipv4(), is_link_local(ip)) == (peer.is_ipv4(), is_link_local(peer));
        let preferred = match routed.filter(|&address| self.has(address)) {
            _ if self.fabric != Fabric::Roce => None,
            None if !alike(default.gid.ip()) => self.ip_addresses().find(|&ip| alike(ip)),
            routed => routed,
        };
        preferred.map_or(default, |address| self.best_gid(Some(address)))
    }

    /// How packets from `source` are addressed to `peer`. Other InfiniBand subnets are behind `router_lid`.
    pub fn path(&self, source: &GidEntry, peer: &Address, router_lid: Option<u16>) -> Result<Path> {
        let unreachable = |why: String| {
            Err(Error::new(libc::ENETUNREACH, format!("{} cannot reach {}: {why}", self.name(), peer.gid)))
        };
        if self.fabric == Fabric::InfiniBand {
            if peer.lid == 0 {
                return unreachable("the peer has no LID, so it is not on InfiniBand".into());
            }
            // A datagram without a header leaves only its sender's LID to answer to.
            let routed = peer.gid != Gid::default() && peer.gid.0[..8] != source.gid.0[..8];
            let Some(lid) = (if routed { router_lid } else { Some(peer.lid) }) else {
                return unreachable(
                    "it is in another subnet; give the option router_lid=, or connect by IP address".into(),
                );
            };
            return Ok(Path { lid, hop_limit: (routed || self.needs_grh).then_some(HOP_LIMIT) });
        }
        if peer.lid != 0 {
            return unreachable("the peer is on InfiniBand, and this port is on Ethernet".into());
        }
        if ![0, ROCE_PORT].contains(&peer.udp_port) {
            return unreachable(format!(
                "the peer receives on UDP port {}, and this device sends only to {ROCE_PORT}; give the peer an IP address of its own",
                peer.udp_port
            ));
        }
        if source.gid.ip().is_ipv4() != peer.gid.ip().is_ipv4() {
            return unreachable(format!(
                "its GID {} is of the other IP version; choose one with the option peer= or gid_index=",
                source.gid
            ));
        }
        Ok(Path {
            lid: 0,
            hop_limit: Some(if source.link_layer == LinkLayer::RoceV1 { 1 } else { HOP_LIMIT }),
        })
    }
}

/// The rate that `active_width` and `active_speed` of `struct ibv_port_attr` stand for.
pub fn mbit_per_s(width: u8, speed: u8) -> u32 {
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    // SDR, DDR, QDR, FDR10, FDR, EDR, HDR and NDR.
    const PER_LANE: [u32; 8] = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    let by_bit = |table: &[u32], code: u8| table.get(code.trailing_zeros() as usize).copied().unwrap_or(0);
    by_bit(&LANES, width) * by_bit(&PER_LANE, speed)
}

/// The largest multiple of 4 that `is_granted` accepts. Drivers may log each refusal, so it provokes few.
pub fn largest_inline(is_granted: impl Fn(u32) -> bool) -> u32 {
    // No device is known to take 4096 bytes.
    let good = (5..=12).map(|bits| 1 << bits).take_while(|&size| is_granted(size)).last().unwrap_or(0);
    if !is_granted(good + 4) {
        return good;
    }
    let between: Vec<u32> = (good + 8..(2 * good).max(32)).step_by(4).collect();
    good + 4 + 4 * between.partition_point(|&size| is_granted(size)) as u32
}
