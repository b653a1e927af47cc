//! The sockets that a device receives on at one address or multicast group.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::socket::Socket;
use crate::error::{Error, Result};
use crate::link::NextHop;
use crate::net::LocalAddress;
use crate::wire::{ROCE_PORT, ports};

/// What all of a device's sockets are set up with.
#[derive(Clone, Copy)]
pub struct Tuning {
    pub traffic_class: u8,
    pub buffer: u32,
}

pub struct Station {
    /// With port 4791. It closes first, so that whoever gets that port next can have this one too.
    pub alternate: Option<Socket>,
    pub main: Socket,
}

/// A station's sockets before they are set up.
pub struct Bound(Option<UdpSocket>, UdpSocket);

impl Station {
    /// `next_hop` stands for it, unless it is at the device's main address.
    pub fn new(
        Bound(alternate, main): Bound,
        interface: u32,
        tuning: Tuning,
        next_hop: Option<NextHop>,
    ) -> io::Result<Self> {
        let set_up = |bound| -> io::Result<Socket> {
            let socket = Socket::new(bound, tuning.traffic_class)?;
            socket.size_buffers(tuning.buffer)?;
            socket.enable_merging();
            Ok(match next_hop {
                Some(next_hop) => socket.numbered(next_hop),
                None => socket,
            })
        };
        let station = Self { alternate: alternate.map(set_up).transpose()?, main: set_up(main)? };
        // Without the first a dead peer passes for a stopped one. Sandboxes may lack either.
        let _ = (station.main.report_errors(), station.main.send_to_groups_by(interface));
        Ok(station)
    }

    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        [&self.main].into_iter().chain(&self.alternate)
    }
}

/// Port 4791 is taken only with its alternate, so that no other program can answer there in this device's name.
pub fn bind(address: &LocalAddress, port: u16) -> io::Result<Bound> {
    let bind_to = |port| UdpSocket::bind(address.scoped(address.ip, port));
    let main = bind_to(port)?;
    Ok(Bound((port == ROCE_PORT).then(|| bind_to(ports::ALTERNATE)).transpose()?, main))
}

/// Binds `port`, or else the first that is free on `others` too, since a queue pair's number tells only one.
pub fn bind_first(address: &LocalAddress, others: &[LocalAddress], port: Option<u16>) -> Result<Bound> {
    let is_taken =
        |result: &io::Result<Bound>| result.as_ref().is_err_and(|e| e.kind() == ErrorKind::AddrInUse);
    let try_port = |port| {
        let bound = bind(address, port)?;
        others.iter().map(|other| bind(other, port)).find(is_taken).unwrap_or(Ok(bound))
    };
    let result = match port {
        Some(port) => try_port(port),
        None => {
            ports::candidates().map(try_port).find(|result| !is_taken(result)).unwrap_or_else(|| try_port(0))
        }
    };
    result.map_err(|cause| {
        let cure = match cause.kind() {
            ErrorKind::AddrInUse => "leave out `port=` to take a free one, or see who has it with `ss -ulpn`",
            ErrorKind::AddrNotAvailable => "check with `ip address` that it is up and no longer tentative",
            _ => "check `ulimit -n`, and that this process may open sockets",
        };
        Error::os(format_args!("bind a UDP socket to {}", address.ip), cause).cure(cure)
    })
}

/// Joins `group` on the interfaces of `addresses`. Any number of devices can, so all use port 4791.
pub fn bind_group(group: IpAddr, addresses: &[&LocalAddress]) -> io::Result<Bound> {
    let (family, local) = match group {
        IpAddr::V4(_) => (AddressFamily::INET, SocketAddr::new(group, ROCE_PORT)),
        IpAddr::V6(ip) => {
            (AddressFamily::INET6, SocketAddrV6::new(ip, ROCE_PORT, 0, addresses[0].index).into())
        }
    };
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &local)?;
    let socket = UdpSocket::from(socket);
    let join = |address: &&LocalAddress| match (group, address.ip) {
        (IpAddr::V4(group), IpAddr::V4(own)) => socket.join_multicast_v4(&group, &own),
        (IpAddr::V6(group), IpAddr::V6(_)) => socket.join_multicast_v6(&group, address.index),
        _ => Err(io::Error::from_raw_os_error(libc::EAFNOSUPPORT)),
    };
    // One success is enough: an interface with two addresses refuses the second.
    addresses.iter().map(join).reduce(io::Result::or).unwrap_or(Ok(()))?;
    Ok(Bound(None, socket))
}
