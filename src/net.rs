//! What the kernel knows of this host's addresses, interfaces and routes.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};

use ipnet::IpNet;
use netlink_bindings::{rt_addr, rt_link};
use netlink_socket2::NetlinkSocket;
use rustix::net::sockopt;

use crate::error::{Error, Result};
use crate::wire::{self, ROCE_PORT};

/// With four entries for the main address, these fill the drop-in's table of 64 GIDs.
pub const MAX_OTHER_ADDRESSES: usize = 60;

/// One of this host's IP addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalAddress {
    pub ip: IpAddr,
    pub subnet: IpNet,
    /// The interface's main name.
    pub interface: String,
    pub index: u32,
    /// The interface is up and has a carrier.
    pub running: bool,
    /// What else `ip address` shows as its name: its own label, and the interface's alternative names.
    aliases: Vec<String>,
}

impl LocalAddress {
    /// Every address: IPv4 first, then global IPv6, then link-local.
    pub fn all() -> Result<Vec<Self>> {
        let mut all = dump_addresses().map_err(|e| Error::os("list this host's IP addresses", e))?;
        all.sort_by_key(|address| (address.ip.is_ipv6(), is_link_local(address.ip)));
        Ok(all)
    }

    /// Whether `name` is this address's label, or any name of its interface.
    pub fn is_named(&self, name: &str) -> bool {
        self.interface == name || self.aliases.iter().any(|alias| alias == name)
    }

    /// The address that `target` names: an IP address (IPv6 with an optional `%zone`), a subnet, an interface or a label.
    pub fn find(target: &str) -> Result<Self> {
        let all = Self::all()?;
        let bare = target.trim_start_matches('[').trim_end_matches(']');
        let (text, zone) = bare.split_once('%').map_or((bare, None), |(ip, zone)| (ip, Some(zone)));
        // A zone is an interface's name or its index (RFC 4007, section 11.2).
        let is_in = |address: &Self, zone: &str| address.is_named(zone) || zone.parse() == Ok(address.index);
        let mut candidates = all.iter().filter(|address| zone.is_none_or(|zone| is_in(address, zone)));
        let found = if let Ok(ip) = text.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
            // The loopback interface answers to all of 127.0.0.0/8.
            let owns = |address: &&Self| address.ip == ip || ip.is_loopback() && address.subnet.contains(&ip);
            candidates.find(owns).map(|address| Self { ip, ..address.clone() })
        } else if let Ok(subnet) = text.parse::<IpNet>() {
            candidates.find(|address| subnet.contains(&address.ip)).cloned()
        } else {
            candidates.find(|address| address.is_named(text)).cloned()
        };
        found.ok_or_else(|| {
            let choices: Vec<_> =
                all.iter().map(|address| format!("{} ({})", address.ip, address.interface)).collect();
            let choices =
                if choices.is_empty() { "none: try `ip link set lo up`".into() } else { choices.join(", ") };
            let message = format!(
                "{target:?} is no IP address, subnet or interface of this host, whose addresses are {choices}"
            );
            Error::new(libc::EADDRNOTAVAIL, message)
        })
    }

    /// The address that other hosts most likely reach this one by: on the default route's interface, or else on
    /// any other that is running, or else loopback.
    pub fn main() -> Result<Self> {
        // Unlike /proc/net, this follows the calling thread's network namespace.
        let routes = std::fs::read_to_string("/proc/thread-self/net/route").unwrap_or_default();
        let default = default_interface(&routes);
        let rank = |address: &Self| {
            let is_local = address.ip.is_loopback();
            (
                !is_local && (!address.running || is_link_local(address.ip)),
                is_local,
                default != Some(&address.interface),
            )
        };
        Self::all()?.into_iter().min_by_key(rank).ok_or_else(|| {
            Error::new(libc::EADDRNOTAVAIL, "this host has no IP address; try `ip link set lo up`")
        })
    }

    /// The addresses that a device with `addresses=all` has besides this one, in the order of [`Self::all`].
    ///
    /// As on a NIC there is no loopback address. A link-local one counts only beside a wider one, which leaves out a
    /// container host's many ports.
    pub fn others(&self) -> Result<Vec<Self>> {
        let (all, mut others) = (Self::all()?, Vec::<Self>::new());
        for address in &all {
            let is_wanted = all.iter().any(|other| other.index == address.index && !is_link_local(other.ip));
            let is_new = others.iter().chain([self]).all(|known| known.ip != address.ip);
            if is_wanted && is_new && !address.ip.is_loopback() && others.len() < MAX_OTHER_ADDRESSES {
                others.push(address.clone());
            }
        }
        Ok(others)
    }

    /// `ip` and `port` as a socket address, scoped to this interface if `ip` is link-local.
    pub fn scoped(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V6(v6) if is_link_local(ip) => SocketAddrV6::new(v6, port, 0, self.index).into(),
            _ => SocketAddr::new(ip, port),
        }
    }

    /// The largest path MTU that the interface carries.
    pub fn path_mtu(&self) -> Result<u32> {
        path_mtu(interface_mtu(&self.interface)?, self.ip, &self.interface)
    }

    /// The largest path MTU on the route from here to `peer`.
    #[cfg(feature = "verbs")]
    pub fn path_mtu_toward(&self, peer: IpAddr) -> Result<u32> {
        path_mtu(self.ip_mtu_toward(peer)?, peer, &format!("the route to {peer}"))
    }

    /// The MTU of the route from here to `peer`. Nothing is sent.
    pub fn ip_mtu_toward(&self, peer: IpAddr) -> Result<u32> {
        if peer.is_ipv4() != self.ip.is_ipv4() {
            let message = format!(
                "this device has the address {}, and cannot reach {peer}; open both sides with IPv4, or both with IPv6",
                self.ip
            );
            return Err(Error::new(libc::EAFNOSUPPORT, message));
        }
        let lookup = || -> std::io::Result<Option<u32>> {
            let probe = UdpSocket::bind(self.scoped(self.ip, 0))?;
            probe.connect(self.scoped(peer, ROCE_PORT))?;
            Ok(if peer.is_ipv4() { sockopt::ip_mtu(&probe) } else { sockopt::ipv6_mtu(&probe) }.ok())
        };
        let mtu = lookup().map_err(|e| {
            Error::os(format_args!("find a route from {} to {peer}", self.ip), e)
                .cure(format_args!("open the device on the address that `ip route get {peer}` shows"))
        })?;
        // gVisor does not tell.
        mtu.map_or_else(|| interface_mtu(&self.interface), Ok)
    }
}

/// Asks netlink, because `getifaddrs` knows no alternative names, and gives an address's label for its interface.
fn dump_addresses() -> io::Result<Vec<LocalAddress>> {
    let text = |name: &CStr| name.to_string_lossy().into_owned();
    let mut netlink = NetlinkSocket::new();
    let mut interfaces = BTreeMap::new();
    let mut replies = netlink
        .request(&rt_link::Request::new().op_getlink_dump(&rt_link::Ifinfomsg::new()))
        .map_err(true_cause)?;
    while let Some((header, attributes)) = replies.recv().transpose()? {
        let name = text(attributes.get_ifname().unwrap_or_default());
        let altnames: Vec<_> =
            attributes.get_prop_list().iter().flat_map(|list| list.get_alt_ifname()).map(text).collect();
        // IFF_RUNNING follows the carrier up to a second late, and gVisor reports only that.
        let running = header.ifi_flags & (libc::IFF_LOWER_UP | libc::IFF_RUNNING) as u32 != 0;
        interfaces.insert(header.ifi_index as u32, (name, altnames, running));
    }

    let mut all = Vec::new();
    let mut replies =
        netlink.request(&rt_addr::Request::new().op_getaddr_dump(&rt_addr::Ifaddrmsg::new()))?;
    while let Some((header, attributes)) = replies.recv().transpose()? {
        // On a point-to-point link IFA_ADDRESS is the far end's.
        let ip = attributes.get_local().or_else(|_| attributes.get_address()).ok();
        let is_ip = [libc::AF_INET, libc::AF_INET6].contains(&header.ifa_family.into());
        let subnet = ip.filter(|_| is_ip).and_then(|ip| IpNet::new(ip, header.ifa_prefixlen).ok());
        if let Some((subnet, (name, altnames, running))) = subnet.zip(interfaces.get(&header.ifa_index)) {
            all.push(LocalAddress {
                ip: subnet.addr(),
                subnet,
                interface: name.clone(),
                index: header.ifa_index,
                running: *running,
                aliases: attributes.get_label().map(text).into_iter().chain(altnames.clone()).collect(),
            });
        }
    }
    Ok(all)
}

/// netlink-socket2 reports every failure to create its socket as `EPERM`. Call this right after its first request.
pub fn true_cause(error: io::Error) -> io::Error {
    if error.raw_os_error() == Some(libc::EPERM) { io::Error::last_os_error() } else { error }
}

/// The interface of the best default route in the text of /proc/net/route.
fn default_interface(routes: &str) -> Option<&str> {
    let defaults = routes.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [interface, _, _, _, _, _, metric, "00000000", ..] => Some((metric.parse::<u32>().ok()?, interface)),
        _ => None,
    });
    defaults.min().map(|(_, interface)| interface)
}

/// The address that the route to `peer` leaves from. Nothing is sent.
pub fn source_toward(peer: IpAddr) -> Result<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { [0u8; 4].into() } else { [0u8; 16].into() };
    let lookup =
        UdpSocket::bind((any, 0)).and_then(|probe| probe.connect((peer, ROCE_PORT)).and(probe.local_addr()));
    lookup.map(|address| address.ip()).map_err(|e| {
        Error::os(format_args!("find a route to {peer}"), e)
            .cure(format_args!("see `ip route get {peer}`, or name the device in full"))
    })
}

pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// The largest path MTU whose packets to `ip` fit `ip_mtu`, which is that of `what`.
pub fn path_mtu(ip_mtu: u32, ip: IpAddr, what: &str) -> Result<u32> {
    wire::path_mtu_within((ip_mtu as usize).saturating_sub(wire::ip::headers_len(ip))).ok_or_else(|| {
        Error::new(libc::EMSGSIZE, format!("{what} has an MTU of {ip_mtu}, and RoCEv2 needs at least 340"))
    })
}

/// An interface's MTU. This asks a socket, because /sys may show another network namespace.
#[allow(unsafe_code)]
pub fn interface_mtu(interface: &str) -> Result<u32> {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
    use std::os::fd::AsRawFd;

    let failed = |cause: std::io::Error| Error::os(format_args!("read the MTU of {interface}"), cause);
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        .map_err(|e| failed(e.into()))?;
    let mut request =
        libc::ifreq { ifr_name: [0; _], ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_mtu: 0 } };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *to = from as libc::c_char;
    }
    // SAFETY: SIOCGIFMTU reads the terminated name and writes `ifru_mtu`, which is read back.
    unsafe {
        match libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request) {
            0 => Ok(request.ifr_ifru.ifru_mtu as u32),
            _ => Err(failed(std::io::Error::last_os_error())),
        }
    }
}
