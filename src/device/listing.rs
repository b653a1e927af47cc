//! Every device of this host, found without opening a port or attaching a program.

use std::net::SocketAddr;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::thread::{CapabilitySet, capabilities};

use super::{hardware, soft};
use crate::error::{Error, Result};
use crate::link::{Capacity, Properties, shm};
use crate::net::LocalAddress;
use crate::options::DeviceName;
use crate::types::{DeviceKind, GidEntry, LinkLayer, ListedDevice, Obstacle};
use crate::wire::ROCE_PORT;

/// Lists the devices of every kind: hardware first, then `udp` and `xdp` for each interface with an address, then `shm`.
///
/// A device that cannot be used is listed too, with its [`Obstacle`].
pub fn list_devices() -> Result<Vec<ListedDevice>> {
    let mut interfaces: Vec<Vec<LocalAddress>> = Vec::new();
    for address in LocalAddress::all()? {
        match interfaces.iter_mut().find(|known| known[0].index == address.index) {
            Some(known) => known.push(address),
            None => interfaces.push(vec![address]),
        }
    }
    interfaces.sort_by_key(|addresses| addresses[0].ip.is_loopback());
    let mut all = hardware::list();
    all.extend(interfaces.iter().map(|addresses| on_interface(DeviceKind::Udp, addresses)));
    let wired = interfaces.iter().filter(|addresses| !addresses[0].ip.is_loopback());
    all.extend(wired.map(|addresses| on_interface(DeviceKind::Xdp, addresses)));
    all.push(shared_memory("NAME"));
    Ok(all)
}

/// What opening a `udp:`, `xdp:` or `shm:` name would give at this moment. Nothing is opened, so no port is taken.
///
/// Options that do not show in the result are not checked. An `shm` device gets its GID only when it is opened.
pub fn find_device(name: &str) -> Result<ListedDevice> {
    let DeviceName { kind, target, mut options } = DeviceName::parse(name)?;
    let address = || if target.is_empty() { LocalAddress::main() } else { LocalAddress::find(&target) };
    let mut found = match kind.as_str() {
        "udp" => {
            let main = address()?;
            let others = if options.all_addresses()? { main.others()? } else { Vec::new() };
            on_interface(DeviceKind::Udp, &[vec![main], others].concat())
        }
        "xdp" => on_interface(DeviceKind::Xdp, &[address()?]),
        "shm" => shared_memory(&target),
        _ => return Err(Error::invalid(format!("{name:?} is no udp:, xdp: or shm: device"))),
    };
    found.info.mtu = found.info.mtu.min(options.number("mtu", 256..=u32::MAX)?.unwrap_or(u32::MAX));
    Ok(found)
}

fn software(
    kind: DeviceKind,
    name: String,
    description: &str,
    address: Option<&LocalAddress>,
    mtu: u32,
) -> ListedDevice {
    let properties = Properties {
        kind,
        name,
        description: description.into(),
        interface: address.map(|address| address.interface.clone()).unwrap_or_default(),
        local: SocketAddr::new(address.map_or([0; 16].into(), |address| address.ip), ROCE_PORT),
        mtu,
        capacity: Capacity { packets: 0, bytes: 0 },
    };
    ListedDevice { info: soft::describe(properties, None), gids: Vec::new(), obstacle: None }
}

fn shared_memory(group: &str) -> ListedDevice {
    let description = "shared memory among one user's processes that give the same NAME";
    software(DeviceKind::Shm, format!("shm:{group}"), description, None, shm::MTU)
}

fn on_interface(kind: DeviceKind, addresses: &[LocalAddress]) -> ListedDevice {
    let (first, interface) = (&addresses[0], &addresses[0].interface);
    let (name, description, obstacle) = match kind {
        DeviceKind::Xdp => (format!("xdp:{interface}"), "RoCEv2 over AF_XDP rings", xdp_obstacle()),
        _ => (format!("udp:{}", first.ip), "RoCEv2 over a UDP socket", None),
    };
    let mtu = first.path_mtu();
    let too_small =
        |error: &_| Obstacle::new(format!("{error}"), format!("sudo ip link set {interface} mtu 1500"));
    let down = || {
        Obstacle::new(
            format!("{interface} is down or has no carrier"),
            format!("sudo ip link set {interface} up"),
        )
    };
    let obstacle =
        obstacle
            .or(mtu.as_ref().err().map(too_small))
            .or((!addresses.iter().any(|address| address.running) && !first.ip.is_loopback()).then(down));
    let gids = (0..).zip(addresses).map(|(index, address)| GidEntry {
        index,
        gid: address.ip.into(),
        link_layer: LinkLayer::RoceV2,
        interface: address.interface.clone(),
    });
    ListedDevice {
        gids: gids.collect(),
        obstacle,
        ..software(kind, name, description, Some(first), mtu.unwrap_or(0))
    }
}

fn xdp_obstacle() -> Option<Obstacle> {
    let socket = socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None);
    if socket.is_err_and(|errno| errno == rustix::io::Errno::AFNOSUPPORT) {
        let problem = "the kernel has no AF_XDP, or a sandbox forbids it";
        return Some(Obstacle::new(problem, "grep CONFIG_XDP_SOCKETS /boot/config-$(uname -r)"));
    }
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let allowed = held.contains(CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN)
        && held.intersects(CapabilitySet::BPF | CapabilitySet::SYS_ADMIN);
    let problem =
        "AF_XDP needs CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF, and this process does not have them all";
    (!allowed).then(|| {
        Obstacle::new(problem, "sudo setcap cap_net_raw,cap_net_admin,cap_bpf,cap_ipc_lock+ep PROGRAM")
    })
}
