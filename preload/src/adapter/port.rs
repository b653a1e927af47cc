//! The device's one port as it is at this moment: its addresses and its state. Looking at it opens nothing.

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use adverb::threads::{Alarm, Worker};
use adverb::{DeviceInfo, DeviceKind, Event, EventKind, Gid, Result};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

use super::events;
use crate::abi::IBV_EVENT_GID_CHANGE;
use crate::call;
use crate::latch::lock;

/// Command lines written for other devices name GID 0, 1 or 3, so all of those hold the main address.
const MAIN_GIDS: u32 = 4;
pub const GID_TABLE_LENGTH: u32 = 64;

/// A locally administered identifier, so that no program takes us for some vendor's NIC.
pub const VENDOR_ID: u32 = 0x02_adbe;

static KNOWN: Mutex<Option<Arc<Port>>> = Mutex::new(None);

pub type Locked = MutexGuard<'static, Option<Arc<Port>>>;

#[derive(Clone)]
pub struct Port {
    pub info: DeviceInfo,
    pub is_up: bool,
    /// The main one first. There is none while the address that the device's name asks for is gone.
    addresses: Vec<Option<Address>>,
}

/// What an entry of the GID table holds.
#[derive(Clone, PartialEq, Eq)]
pub struct Address {
    pub gid: Gid,
    pub interface: String,
}

impl Port {
    /// The entry at `index` of the GID table, unless it is empty.
    pub fn gid(&self, index: u32) -> Option<&Address> {
        self.addresses.get(index.saturating_sub(MAIN_GIDS - 1) as usize)?.as_ref()
    }

    /// The entries that are not empty, with their indices.
    pub fn gids(&self) -> impl Iterator<Item = (u32, &Address)> {
        (0..GID_TABLE_LENGTH).filter_map(|index| Some((index, self.gid(index)?)))
    }

    /// The first index of the GID table that holds `ip`.
    pub fn index_of(&self, ip: IpAddr) -> Option<u8> {
        self.gids().find(|(_, entry)| entry.gid.ip() == ip).map(|(index, _)| index as u8)
    }

    /// The node's GUID: the vendor, then the last five bytes of the address.
    pub fn guid(&self) -> u64 {
        u64::from(VENDOR_ID) << 40 | u128::from_be_bytes(self.info.gid.0) as u64 & ((1 << 40) - 1)
    }

    /// The last 16 bits of the address. RoCE has no LIDs, but with these, programs that swap only LIDs can meet.
    pub fn lid(&self) -> u16 {
        u128::from_be_bytes(self.info.gid.0) as u16
    }

    /// Looks at the host. A device whose address was chosen for it keeps that of `before` while the host has it.
    fn look(before: Option<&Self>) -> Result<Self> {
        let name = Name::configured()?;
        let kept = before.and_then(|before| adverb::find_device(&name.at(&before.info)).ok());
        let found = match (kept.map_or_else(|| adverb::find_device(&name.to_string()), Ok), before) {
            (Ok(found), Some(before)) if found.info.kind == DeviceKind::Shm => return Ok(before.clone()),
            (Ok(found), _) => found,
            (Err(_), Some(before)) => {
                return Ok(Self { is_up: false, addresses: Vec::new(), ..before.clone() });
            }
            (Err(error), None) => return Err(error),
        };
        let addresses =
            found.gids.into_iter().map(|entry| Address { gid: entry.gid, interface: entry.interface });
        Ok(Self {
            is_up: found.obstacle.is_none(),
            info: found.info,
            addresses: arrange(before, addresses.collect()),
        })
    }
}

/// Puts the main address first, and leaves each other one where it was, since programs hold indices.
fn arrange(before: Option<&Port>, found: Vec<Address>) -> Vec<Option<Address>> {
    let Some((main, others)) = found.split_first() else { return Vec::new() };
    let earlier = before.iter().flat_map(|port| port.addresses.iter().skip(1));
    let kept = earlier.map(|place| place.clone().filter(|address| others.contains(address)));
    let mut table: Vec<_> = [Some(main.clone())].into_iter().chain(kept).collect();
    for address in others.iter().cloned().map(Some) {
        match table.iter().position(Option::is_none) {
            _ if table.contains(&address) => {}
            Some(free) => table[free] = address,
            None => table.push(address),
        }
    }
    table
}

/// The port as it was last seen, which is a moment ago while it is [`monitor`]ed.
pub fn known() -> Result<Arc<Port>> {
    let known = lock(&KNOWN).clone();
    known.map_or_else(refresh, Ok)
}

/// The port as it is now. The contexts are told what has changed.
pub fn refresh() -> Result<Arc<Port>> {
    super::handle_forks();
    let mut known = lock(&KNOWN);
    let now = Port::look(known.as_deref())?;
    Ok(replace(&mut known, now))
}

fn replace(known: &mut Locked, now: Port) -> Arc<Port> {
    let announce = |kind| events::broadcast(Event { kind, ..Event::default() });
    if known.as_ref().is_some_and(|before| before.is_up != now.is_up) {
        announce(if now.is_up { EventKind::PORT_ACTIVE } else { EventKind::PORT_ERROR });
    }
    if known.as_ref().is_some_and(|before| before.addresses != now.addresses) {
        announce(EventKind(IBV_EVENT_GID_CHANGE));
    }
    known.insert(Arc::new(now)).clone()
}

/// Takes the address of a device that has just been opened as the main one.
pub(super) fn adopt(info: &DeviceInfo) -> Result<()> {
    let mut addresses = vec![Some(Address { gid: info.gid, interface: info.interface.clone() })];
    let mut known = lock(&KNOWN);
    addresses.extend(known.iter().flat_map(|port| port.addresses.iter().skip(1).cloned()));
    let opened = Port { info: info.clone(), is_up: true, addresses };
    replace(&mut known, Port::look(Some(&opened))?);
    Ok(())
}

/// Whether that open device still has the port's main address.
pub(super) fn is_served_by(info: &DeviceInfo) -> bool {
    lock(&KNOWN).as_ref().is_none_or(|port| port.info.gid == info.gid)
}

/// The name that opens the device, on the address that the program has been shown.
pub(super) fn name_to_open() -> Result<String> {
    let (name, was_shown) = (Name::configured()?, lock(&KNOWN).is_some());
    Ok(if was_shown { name.at(&refresh()?.info) } else { name.to_string() })
}

pub(super) fn lock_for_fork() -> Locked {
    lock(&KNOWN)
}

/// Starts the thread that looks at the port whenever the kernel reports a change of a link or an address.
pub(super) fn monitor() -> Result<Option<Worker>> {
    const GROUPS: u32 = (libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)
        .and_then(|socket| net::bind(&socket, &SocketAddrNetlink::new(0, GROUPS)).map(|()| socket));
    // Some sandboxes offer no notifications. There a change shows at the next query.
    let Ok(socket) = socket else { return Ok(None) };
    let watch = move |alarm: &Alarm| {
        let mut retry = None;
        while alarm.sleep(socket.as_fd(), retry) {
            while net::recv(&socket, &mut [0; 1], RecvFlags::empty()).is_ok() {}
            // First, so that an address works by the time that it is announced.
            let is_done = super::with_open_session(|session| _ = session.device.rescan_addresses());
            retry = (!is_done).then_some(Duration::from_millis(1));
            let _ = refresh();
        }
    };
    Worker::spawn("adverb-port", Alarm::new()?, watch).map(Some)
}

/// What the program sees the device called.
pub fn device_name() -> Result<String> {
    let given = std::env::var_os("ADVERB_NAME").filter(|name| !name.is_empty()).unwrap_or("adverb0".into());
    match given.to_str() {
        Some(name) if name.len() < 64 && !name.contains('/') && !name.starts_with('.') => Ok(name.into()),
        _ => Err(call::invalid(format!("ADVERB_NAME is {given:?}; give a name such as mlx5_0"))),
    }
}

/// `ADVERB_DEVICE`, split up.
struct Name {
    kind: String,
    target: String,
    /// With their leading comma.
    options: String,
}

impl Name {
    fn configured() -> Result<Self> {
        Self::parse(&std::env::var_os("ADVERB_DEVICE").unwrap_or_default().to_string_lossy())
    }

    /// No name may lead to libibverbs, which is us: `auto` becomes `udp`, and `verbs` is refused.
    fn parse(name: &str) -> Result<Self> {
        let (base, options) = name.split_at(name.find(',').unwrap_or(name.len()));
        let (kind, target) = base.split_once(':').unwrap_or((base, ""));
        let is_auto = ["", "auto"].iter().any(|auto| kind.trim().eq_ignore_ascii_case(auto));
        let kind: String = match kind.trim().to_ascii_lowercase().as_str() {
            "" | "auto" => "udp".into(),
            "verbs" => {
                return Err(call::invalid(format!(
                    "the drop-in takes the place of libibverbs, so it cannot use {name}; \
                     run the program without it, or name a udp:, xdp: or shm: device"
                )));
            }
            kind => kind.into(),
        };
        // Before the user's options, since the last one counts.
        let implied = if kind == "udp" && target.trim().is_empty() { ",addresses=all" } else { "" };
        let local = if is_auto { ",local=shm" } else { "" };
        Ok(Self { kind, target: target.trim().into(), options: format!("{implied}{local}{options}") })
    }

    /// The name, with the address of `info` if it leaves the address open.
    fn at(&self, info: &DeviceInfo) -> String {
        match self.target.as_str() {
            "" if info.kind == DeviceKind::Udp => format!("{}{}", info.name, self.options),
            _ => self.to_string(),
        }
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let colon = if self.target.is_empty() { "" } else { ":" };
        write!(f, "{}{colon}{}{}", self.kind, self.target, self.options)
    }
}

#[test]
fn no_name_leads_back_into_libibverbs() {
    for (given, opened) in [
        ("", "udp,addresses=all,local=shm"),
        (" AUTO ,dscp=3", "udp,addresses=all,local=shm,dscp=3"),
        ("udp:lo,gso=off", "udp:lo,gso=off"),
        ("shm:a", "shm:a"),
    ] {
        assert_eq!(Name::parse(given).unwrap().to_string(), opened);
    }
    assert!(Name::parse(" Verbs:mlx5_0").is_err());
}
