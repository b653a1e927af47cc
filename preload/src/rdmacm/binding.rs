//! An id's addresses. As under the kernel, wildcard and loopback addresses belong to no device until it connects.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};

use adverb::{DeviceKind, Error, Result};
use libc::sockaddr as c_sockaddr;

use super::abi::*;
use super::id::{Id, Role, random};
use super::table::{self, Table};
use super::{events, sockaddr};
use crate::adapter::port;
use crate::call;

fn or_own(ip: IpAddr, own: IpAddr) -> IpAddr {
    Some(ip.to_canonical()).filter(|ip| !ip.is_unspecified() && !ip.is_loopback()).unwrap_or(own)
}

fn is_of_this_host(ip: IpAddr) -> bool {
    ip.is_loopback() || if_addrs::get_if_addrs().iter().flatten().any(|entry| entry.ip() == ip)
}

/// An `shm` device stands for all of this host's addresses.
fn is_on_shm() -> bool {
    port::known().is_ok_and(|port| port.info.kind == DeviceKind::Shm)
}

/// The device's addresses that a listener bound to `ip` serves, as `ListenConfig` says it.
pub fn served_by(listener: &Id, ip: IpAddr, main: IpAddr) -> Option<IpAddr> {
    match ip.to_canonical() {
        // Requests for a loopback address come to the main one.
        ip if ip.is_loopback() => Some(main),
        IpAddr::V4(ip) if ip.is_unspecified() && main.is_ipv6() => None,
        IpAddr::V6(ip) if ip.is_unspecified() && !listener.is_family_only => None,
        ip => Some(ip),
    }
}

/// Whether a request from `peer` may reach the listener.
pub fn admits(listener: &Id, peer: IpAddr) -> bool {
    !listener.local.is_some_and(|local| local.ip().to_canonical().is_loopback())
        || is_on_shm()
        || is_of_this_host(peer)
}

fn not_served(ip: IpAddr, own: IpAddr) -> Error {
    if !is_of_this_host(ip) {
        return Error::new(libc::EADDRNOTAVAIL, format!("{ip} is no address of this host"));
    }
    let message =
        format!("the device has the address {own}, not {ip}; leave out `-d`, or give `-d udp:{ip}`");
    // The program's own message would send the user looking in the wrong place.
    call::say(&message);
    Error::new(libc::ENODEV, message)
}

/// Binds to the wildcard address of the device's family and to any port, unless `local` names others.
pub fn bind(table: &mut Table, id: *mut rdma_cm_id, local: Option<SocketAddr>) -> Result<()> {
    table.verbs()?;
    let port = port::refresh()?;
    let own = port.info.gid.ip();
    let wildcard = if own.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0u8; 16]) };
    let mut local = local.unwrap_or((wildcard, 0).into());
    let ip = local.ip().to_canonical();
    let is_served = port.index_of(ip).is_some() || is_on_shm() && is_of_this_host(ip);
    if !is_served && !ip.is_unspecified() && !ip.is_loopback() {
        return Err(not_served(ip, own));
    }
    let bound = table.id(id)?;
    if bound.local.is_some() {
        return Err(call::invalid("the id is bound already"));
    }
    bound.has_any_port = local.port() == 0;
    if bound.has_any_port {
        local.set_port(0x8000 | random() as u16);
    }
    bound.set_local(local);
    if is_served { table.attach(id, if is_on_shm() { own } else { ip }) } else { Ok(()) }
}

fn resolve(
    table: &mut Table,
    id: *mut rdma_cm_id,
    local: Option<SocketAddr>,
    named: SocketAddr,
) -> Result<()> {
    if !matches!(table.id(id)?, Id { role: Role::Idle, peer: None, .. }) {
        return Err(call::invalid("the id is listening, or has a peer already"));
    }
    if table.id(id)?.local.is_none() {
        bind(table, id, local)?;
    }
    let (own, bound) = (port::refresh()?.info.gid.ip(), table.id(id)?.local);
    let source = bound.map(|local| local.ip()).filter(|ip| !ip.is_unspecified()).map(|ip| or_own(ip, own));
    let peer = SocketAddr::new(or_own(named.ip(), source.unwrap_or(own)), named.port());
    let device = &table.session()?.device;
    let (source, mtu) = match device.rescan_addresses().and_then(|()| device.route(source, peer.ip())) {
        Ok(route) => route,
        Err(error) => {
            call::say(&error);
            return table.post(id, RDMA_CM_EVENT_ADDR_ERROR, -error.errno());
        }
    };
    table.attach(id, source)?;
    let resolved = table.id(id)?;
    let shown = if named.ip().is_loopback() || is_on_shm() { named.ip() } else { source };
    resolved.set_local((shown, bound.map_or(0, |local| local.port())).into());
    resolved.set_peer(peer, named, mtu);
    table.post(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_bind_addr(id: *mut rdma_cm_id, address: *const c_sockaddr) -> c_int {
    call::minus_one("rdma_bind_addr", || {
        // SAFETY: the verbs contract.
        let local = call::required(unsafe { sockaddr::read(address) }?)?;
        table::with(|table| bind(table, id, Some(local)))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *const c_sockaddr,
    destination: *const c_sockaddr,
    _timeout: c_int,
) -> c_int {
    events::complete("rdma_resolve_addr", id, |table| {
        // SAFETY: the verbs contract.
        let (local, named) = unsafe { (sockaddr::read(source)?, sockaddr::read(destination)?) };
        resolve(table, id, local, call::required(named)?).map(|()| true)
    })
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn rdma_resolve_route(id: *mut rdma_cm_id, _timeout: c_int) -> c_int {
    events::complete("rdma_resolve_route", id, |table| {
        let resolved = table.id(id)?;
        resolved.peer.ok_or_else(|| call::invalid("resolve the address first"))?;
        resolved.publish_route();
        table.post(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0).map(|()| true)
    })
}

fn port(name: &str, id: *mut rdma_cm_id, address: fn(&Id) -> Option<SocketAddr>) -> u16 {
    call::value_or(name, 0, || {
        table::with(|table| Ok(address(table.id(id)?).map_or(0, |found| found.port().to_be())))
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16 {
    port("rdma_get_src_port", id, |id| id.local)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> u16 {
    port("rdma_get_dst_port", id, |id| id.peer)
}
