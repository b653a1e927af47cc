//! From a device's name to an open back end, with `auto` and the other names that leave something to choose.

use std::net::{IpAddr, ToSocketAddrs};

use super::backend;
#[cfg(feature = "verbs")]
use crate::device::verbs;
use crate::device::{hardware, soft};
use crate::error::{Error, Result};
use crate::net::{self, LocalAddress};
use crate::options::DeviceName;
use crate::types::ListedDevice;

/// `auto` takes both kinds' options and passes over the other kind's, so that one line serves unlike hosts.
const VERBS_OPTIONS: [&str; 5] = ["gid_index", "sl", "pkey", "router_lid", "traffic_class"];
#[cfg(feature = "verbs")]
const UDP_OPTIONS: [&str; 6] = ["gso", "buffer", "addresses", "local", "wire", "patience"];

pub fn open(mut name: DeviceName) -> Result<backend::Device> {
    let resolve = |host: &str| {
        Some((host.trim_matches(['[', ']']), 0).to_socket_addrs().ok()?.next()?.ip().to_canonical())
    };
    let peer = name.options.take_with("peer", "an IP address, or a host name that resolves", resolve)?;
    match (name.kind.as_str(), name.target.as_str()) {
        ("auto", "") => open_auto(name, peer),
        ("auto", target) => Err(Error::invalid(format!(
            "auto takes nothing after a colon; write udp:{target} or verbs:{target}"
        ))),
        ("verbs", _) => open_verbs(name, peer),
        ("udp", "") => open_udp(name, peer, ""),
        _ => Ok(soft::Device::open(name, "")?.into()),
    }
}

fn open_auto(mut name: DeviceName, peer: Option<IpAddr>) -> Result<backend::Device> {
    if name.options.has("port") {
        return Err(Error::invalid(
            "port= means a UDP port on udp and a NIC's port on verbs, so auto does not take it; name the kind of device",
        ));
    }
    #[cfg(feature = "verbs")]
    let unusable = match verbs::Inventory::take() {
        inventory if inventory.has_usable_port() => {
            name.options.pass_over(&UDP_OPTIONS);
            return Ok(inventory.open(name, peer, "; auto chose it as active RDMA hardware")?.into());
        }
        inventory => [inventory.list(), hardware::out_of_reach(|name| inventory.knows(name))].concat(),
    };
    #[cfg(not(feature = "verbs"))]
    let unusable = hardware::list();
    name.options.pass_over(&VERBS_OPTIONS);
    name.options.imply("local", "shm");
    open_udp(name, peer, &format!("; auto chose udp because {}", why_not(&unusable)))
}

fn why_not(hardware: &[ListedDevice]) -> String {
    let reason = |device: &ListedDevice| {
        Some(format!("{} cannot be used: {}", device.info.name, device.obstacle.as_ref()?))
    };
    let reasons: Vec<_> = hardware.iter().filter_map(reason).collect();
    if reasons.is_empty() { "this host has no RDMA hardware".into() } else { reasons.join(", and ") }
}

/// Opens `udp` on the address that leads to `peer`, or else on this host's main one.
fn open_udp(name: DeviceName, peer: Option<IpAddr>, remark: &str) -> Result<backend::Device> {
    let (ip, why) = match peer {
        Some(peer) => (net::source_toward(peer)?, format!("the route to {peer} leaves from this address")),
        None => (LocalAddress::main()?.ip, "this is the host's main address".into()),
    };
    let name = DeviceName { kind: "udp".into(), target: ip.to_string(), ..name };
    Ok(soft::Device::open(name, &format!("; {why}{remark}"))?.into())
}

#[cfg(feature = "verbs")]
fn open_verbs(name: DeviceName, peer: Option<IpAddr>) -> Result<backend::Device> {
    let inventory = verbs::Inventory::take();
    let wanted = format!("verbs:{}", name.target);
    let is_wanted = |device: &ListedDevice| {
        device.info.name == wanted || name.target.is_empty() && !inventory.has_usable_port()
    };
    match hardware::out_of_reach(|name| inventory.knows(name)).into_iter().find(is_wanted) {
        Some(device) => Err(Error::new(libc::ENODEV, why_not(&[device]))),
        None => Ok(inventory.open(name, peer, "")?.into()),
    }
}

#[cfg(not(feature = "verbs"))]
fn open_verbs(name: DeviceName, _: Option<IpAddr>) -> Result<backend::Device> {
    Err(Error::unsupported(format!("cannot open verbs:{}: {}", name.target, hardware::why_out_of_reach())))
}
