//! Finds a peer's next hop in the kernel's route and neighbour tables, and keeps our port from other programs.

#![forbid(unsafe_code)]

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use netlink_bindings::rt_neigh::{self, Ndmsg};
use netlink_bindings::rt_route::{self, Rtmsg};
use netlink_bindings::utils::{find_attr, parse_ip};
use netlink_socket2::NetlinkSocket;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::envelope::Envelope;
use super::interface::Interface;
use super::ioctl::{self, set_socket_option};
use crate::error::{Error, Result};
use crate::fork::CloseOnFork;
use crate::net::LocalAddress;

const DISCARD_PORT: u16 = 9;
const RTA_VIA: u16 = 18;
const CONFIRMED: u16 = libc::NUD_REACHABLE | libc::NUD_PERMANENT | libc::NUD_NOARP;
const BEING_ASKED: u16 = libc::NUD_INCOMPLETE | libc::NUD_DELAY | libc::NUD_PROBE;
const USABLE: u16 = CONFIRMED | libc::NUD_STALE | libc::NUD_DELAY | libc::NUD_PROBE;

/// Its sockets stay in the network namespace where it was made, so any thread may use it.
pub struct Router {
    netlink: Mutex<NetlinkSocket>,
    interface: Interface,
    /// Each of our addresses, with an ordinary socket on our port.
    reserved: Vec<(IpAddr, CloseOnFork<UdpSocket>)>,
    port: u16,
    /// The host's addresses, on all interfaces.
    host: Vec<LocalAddress>,
    bypassed: AtomicU64,
}

/// An entry of the route table.
struct KernelRoute {
    kind: u8,
    interface: u32,
    gateway: Option<IpAddr>,
    mtu: Option<u32>,
}

/// A neighbour, on the way to a peer.
#[derive(Clone, Copy, Debug)]
pub struct Hop {
    pub ip: IpAddr,
    peer: IpAddr,
}

/// Where frames for a peer go first.
pub enum Via {
    Neighbour(Hop),
    /// Another interface of this host.
    Sibling([u8; 6]),
}

impl Router {
    /// The kernel gives up on a neighbour after three probes, a second apart.
    pub const RESOLUTION_TIME: Duration = Duration::from_millis(3500);

    /// Takes `port` on each of `addresses`, so that no other program waits there for what the XDP program diverts.
    pub(super) fn reserve_port(
        interface: &Interface,
        addresses: &[IpAddr],
        port: u16,
    ) -> Result<Vec<(IpAddr, CloseOnFork<UdpSocket>)>> {
        let reserve = |ip: IpAddr| -> io::Result<UdpSocket> {
            let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = rustix::net::socket_with(family, SocketType::DGRAM, flags, None)?;
            set_socket_option(socket.as_fd(), libc::SO_BINDTOIFINDEX, interface.index as i32)?;
            // The address may still be tentative, or be known to us alone.
            sockopt::set_ip_freebind(&socket, true)?;
            rustix::net::bind(&socket, &SocketAddr::new(ip, port))?;
            Ok(socket.into())
        };
        let explain = |ip: IpAddr, cause: io::Error| {
            let error = Error::os(format_args!("take UDP port {port} on {ip}"), cause);
            match error.errno() {
                libc::EADDRINUSE => error.cure(format_args!(
                    "`ss -ulpn sport = {port}` shows who has it (Soft-RoCE shows no process); choose another port, or use udp:{}",
                    interface.name
                )),
                libc::EACCES => error.cure("a port below 1024 needs CAP_NET_BIND_SERVICE"),
                _ => error,
            }
        };
        addresses
            .iter()
            .map(|&ip| reserve(ip).map(|socket| (ip, CloseOnFork::new(socket))).map_err(|e| explain(ip, e)))
            .collect()
    }

    pub(super) fn new(
        netlink: NetlinkSocket,
        interface: Interface,
        host: Vec<LocalAddress>,
        reserved: Vec<(IpAddr, CloseOnFork<UdpSocket>)>,
        port: u16,
    ) -> Self {
        Self { netlink: Mutex::new(netlink), interface, reserved, port, host, bypassed: AtomicU64::new(0) }
    }

    /// The envelope for datagrams to `peer`. It blocks while ARP is unanswered.
    pub fn find(&self, peer: SocketAddr) -> Result<Envelope> {
        let ip = peer.ip().to_canonical();
        let mac = match self.way_to(ip)?.0 {
            Via::Neighbour(hop) => self.resolve(hop, Self::RESOLUTION_TIME)?,
            Via::Sibling(mac) => mac,
        };
        Ok(self.envelope(
            mac,
            SocketAddr::new(self.source_for(ip)?.0, self.port),
            SocketAddr::new(ip, peer.port()),
        ))
    }

    /// The first hop and the MTU of the route to `ip`.
    pub fn way_to(&self, ip: IpAddr) -> Result<(Via, u32)> {
        let (source, _) = self.source_for(ip)?;
        let name = &self.interface.name;
        let no_route = |cause: io::Error| {
            Error::os(format_args!("find a route from {name} to {ip}"), cause)
                .cure(format_args!("use the interface that `ip route get {ip}` shows"))
        };
        let link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let mut route = self.route(ip, link_local.then_some(self.interface.index)).map_err(no_route)?;
        if route.kind == libc::RTN_UNICAST && route.interface != self.interface.index {
            // Given an interface, IPv4 assumes that a peer without a route is on the link. ARP then decides.
            route = self.route(ip, Some(self.interface.index)).map_err(no_route)?;
        }
        let via = match route.kind {
            libc::RTN_LOCAL => Via::Sibling(self.sibling(source, ip)?),
            libc::RTN_UNICAST if route.interface == self.interface.index && !ip.is_unspecified() => {
                Via::Neighbour(Hop { ip: route.gateway.unwrap_or(ip), peer: ip })
            }
            _ => return Err(no_route(io::Error::from_raw_os_error(libc::ENETUNREACH))),
        };
        let mtu = route.mtu.filter(|&mtu| mtu != 0).unwrap_or(u32::MAX).min(self.interface.mtu);
        Ok((via, mtu))
    }

    /// An envelope from this interface, on its VLAN.
    pub fn envelope(&self, next_hop: [u8; 6], source: SocketAddr, destination: SocketAddr) -> Envelope {
        let vlan = self.interface.vlan.map(|(id, _)| id);
        Envelope { vlan, ..Envelope::new(self.interface.mac, next_hop, source, destination) }
    }

    /// Datagrams for our port that have reached the kernel's stack.
    pub fn count_bypassed(&self) -> u64 {
        /// More than a socket buffer holds, so that a flood cannot keep us here.
        const MOST: usize = 1024;
        let waiting =
            |socket: &UdpSocket| (0..MOST).take_while(|_| socket.recv(&mut []).is_ok()).count() as u64;
        let new = self.reserved.iter().map(|(_, socket)| waiting(socket)).sum();
        self.bypassed.fetch_add(new, Ordering::Relaxed) + new
    }

    /// Has the kernel keep ICMP errors about our frames for `take_refusal`. Each makes one of `sockets` report an error.
    pub fn report_refusals(&self) -> io::Result<()> {
        self.reserved.iter().try_for_each(|(ip, socket)| ioctl::keep_errors(socket.as_fd(), ip.is_ipv4()))
    }

    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.reserved.iter().map(|(_, socket)| socket.as_fd())
    }

    /// Takes one ICMP error. If that says that a port is closed, it gives the peer, and the start of what was sent there.
    pub fn take_refusal(&self, quoted: &mut [u8]) -> Option<SocketAddr> {
        let (peer, errno) = self.sockets().find_map(|socket| ioctl::take_error(socket, quoted))?;
        peer.filter(|peer| errno == libc::ECONNREFUSED && peer.port() != DISCARD_PORT)
    }

    /// Our address in the peer's subnet, or else our first of its family.
    fn source_for(&self, peer: IpAddr) -> Result<(IpAddr, &UdpSocket)> {
        let candidates = || self.reserved.iter().filter(|(ip, _)| ip.is_ipv4() == peer.is_ipv4());
        let found =
            candidates().find(|(ip, _)| self.shares_subnet(*ip, peer)).or_else(|| candidates().next());
        found.map(|(ip, socket)| (*ip, &**socket)).ok_or_else(|| {
            let message = format!(
                "this socket has the address {}, and cannot reach {peer}; open both sides with IPv4, or both with IPv6",
                self.reserved[0].0
            );
            Error::new(libc::EAFNOSUPPORT, message)
        })
    }

    fn shares_subnet(&self, ours: IpAddr, peer: IpAddr) -> bool {
        self.host.iter().any(|address| address.ip == ours && address.subnet.contains(&peer))
    }

    /// The MAC address behind one of this host's own addresses. Frames do not loop back, so it must be that of
    /// another interface in our subnet: a second port on the same switch, or the other end of a veth pair.
    fn sibling(&self, source: IpAddr, peer: IpAddr) -> Result<[u8; 6]> {
        let owner =
            self.host.iter().find(|address| address.ip == peer && address.index != self.interface.index);
        match owner.filter(|_| self.shares_subnet(source, peer)) {
            Some(owner) => Ok(Interface::with_index(&mut self.netlink(), owner.index)?.mac),
            None => {
                let message = format!(
                    "{peer} is this host's own address, and AF_XDP frames only leave through {}; between processes of one host, use udp: or shm:",
                    self.interface.name
                );
                Err(Error::new(libc::EHOSTUNREACH, message))
            }
        }
    }

    fn route(&self, peer: IpAddr, through: Option<u32>) -> io::Result<KernelRoute> {
        let header = Rtmsg {
            rtm_family: family(peer),
            rtm_dst_len: if peer.is_ipv4() { 32 } else { 128 },
            ..Rtmsg::new()
        };
        let mut request = rt_route::Request::new().op_getroute_do(&header);
        request.encode().push_dst(peer).push_oif(through.unwrap_or(0));
        let mut netlink = self.netlink();
        let mut replies = netlink.request(&request)?;
        let (header, attributes) = replies.recv_one()?;
        // An IPv4 route may have an IPv6 gateway, which follows two bytes of address family.
        let via = find_attr(attributes.get_buf(), RTA_VIA).and_then(|via| parse_ip(via.get(2..)?));
        Ok(KernelRoute {
            kind: header.rtm_type,
            interface: attributes.get_oif().unwrap_or(0),
            gateway: attributes.get_gateway().ok().or(via),
            mtu: attributes.get_metrics().and_then(|metrics| metrics.get_mtu()).ok(),
        })
    }

    /// The MAC address of `hop`, for which it waits up to `patience`.
    pub fn resolve(&self, hop: Hop, patience: Duration) -> Result<[u8; 6]> {
        let (started, mut pause) = (Instant::now(), Duration::from_micros(100));
        loop {
            if let (Some(mac), _) = self.look_up(hop, true)? {
                return Ok(mac);
            }
            if started.elapsed() > patience {
                let (Hop { ip, peer }, name) = (hop, &self.interface.name);
                let role = if ip == peer { "" } else { "the gateway " };
                let message = format!(
                    "cannot find the MAC address for {peer}: {role}{ip} does not answer on {name}; check that `ping -I {name} {peer}` works"
                );
                return Err(Error::new(libc::EHOSTUNREACH, message));
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(patience / 8).min(Duration::from_millis(20));
        }
    }

    /// The MAC address that the kernel has for `hop` now, and whether that is confirmed.
    ///
    /// With `prompt`, an empty datagram has the kernel resolve the hop, or check an entry that has gone stale.
    pub fn look_up(&self, hop: Hop, prompt: bool) -> Result<(Option<[u8; 6]>, bool)> {
        let entry = self.neighbour(hop.ip).map_err(|e| Error::os("read the neighbour table", e))?;
        let (state, mac) = entry.unwrap_or((libc::NUD_NONE, None));
        if prompt && state & (CONFIRMED | BEING_ASKED) == 0 {
            let (_, socket) = self.source_for(hop.peer)?;
            let send = || socket.send_to(&[], SocketAddr::new(hop.peer, DISCARD_PORT));
            // The first try may only report an earlier ICMP error.
            let _ = send().or_else(|_| send());
        }
        Ok((mac.filter(|_| state & USABLE != 0), state & CONFIRMED != 0))
    }

    /// The state and address in the neighbour table.
    fn neighbour(&self, ip: IpAddr) -> io::Result<Option<(u16, Option<[u8; 6]>)>> {
        let header =
            Ndmsg { ndm_family: family(ip), ndm_ifindex: self.interface.index as i32, ..Ndmsg::new() };
        let mut request = rt_neigh::Request::new().op_getneigh_do(&header);
        request.encode().push_dst(ip);
        let mut netlink = self.netlink();
        match netlink.request(&request)?.recv_one() {
            Ok((header, attributes)) => {
                Ok(Some((header.ndm_state, attributes.get_lladdr().ok().and_then(|mac| mac.try_into().ok()))))
            }
            Err(error) if error.as_io_error().kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    fn netlink(&self) -> MutexGuard<'_, NetlinkSocket> {
        self.netlink.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn family(ip: IpAddr) -> u8 {
    (if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}
