//! One port of a kernel RDMA device, opened.

use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rdma_sys::*;

use super::context::Context;
use super::handle::{blame_memlock, check_ready, set_nonblocking};
use crate::device::port::{Fabric, Port, Wish};
use crate::error::{Error, Result};
use crate::net;
use crate::options::Options;
use crate::types::{Counters, DeviceInfo, DeviceKind, Event, EventKind, GidEntry};

/// What the options in a device's name ask for.
#[derive(Default)]
pub struct Settings {
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    pkey: Option<u16>,
    mtu: Option<u32>,
    pub router_lid: Option<u16>,
    pub service_level: u8,
    pub traffic_class: u8,
}

impl Settings {
    pub fn take(options: &mut Options) -> Result<Self> {
        let hex = |text: &str| match text.to_ascii_lowercase().strip_prefix("0x") {
            Some(digits) => u16::from_str_radix(digits, 16).ok(),
            None => text.parse().ok(),
        };
        let path_mtu =
            |text: &str| text.parse().ok().filter(|mtu| [256, 512, 1024, 2048, 4096].contains(mtu));
        // Hardware needs no thread to make progress.
        options.pass_over(&["progress", "progress_cpu", "takeover_us"]);
        let dscp = options.number("dscp", 0..=63u8)?;
        let settings = Self {
            port: options.number("port", 1..=255)?,
            gid_index: options.number("gid_index", 0..=255)?,
            pkey: options.take_with("pkey", "a partition key such as 0x8001", hex)?,
            mtu: options.take_with("mtu", "256, 512, 1024, 2048 or 4096", path_mtu)?,
            router_lid: options.number("router_lid", 1..=0xbfff)?,
            service_level: options.number("sl", 0..=15)?.unwrap_or(0),
            traffic_class: options
                .number("traffic_class", 0..=255)?
                .or(dscp.map(|dscp| dscp << 2))
                .unwrap_or(0),
        };
        options.finish().map(|()| settings)
    }
}

/// An open port. Clones share it.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

/// What does not change while a port is open.
pub struct Opened {
    pub context: Context,
    pub port: Port,
    /// The GID for peers that no route says anything about.
    pub gid: GidEntry,
    /// The user chose that GID, so routes do not change it.
    pinned: bool,
    /// Where the connection manager listens and connects from.
    address: Option<IpAddr>,
    pub pkey_index: u16,
    pub settings: Settings,
    info: DeviceInfo,
}

impl std::ops::Deref for Device {
    type Target = Opened;

    fn deref(&self) -> &Opened {
        &self.0
    }
}

impl Device {
    /// Opens `port` with `gid`, which `wish` led to.
    pub(super) fn open(
        context: Context,
        port: &Port,
        gid: &GidEntry,
        wish: &Wish<'_>,
        settings: Settings,
        remark: &str,
    ) -> Result<Self> {
        set_nonblocking(context.event_fd())?;
        let preferred = wish.address.or(wish.routed).filter(|address| port.addresses.contains(address));
        let (mut info, address) = describe(&context, port, gid, preferred)?;
        info.mtu = info.mtu.min(settings.mtu.unwrap_or(u32::MAX));
        info.description += remark;
        let pkey_index = settings.pkey.map_or(Ok(0), |pkey| find_pkey(&context, port, pkey))?;
        let pinned = wish.gid_index.is_some() || wish.address.is_some();
        let (port, gid) = (port.clone(), gid.clone());
        Ok(Self(Arc::new(Opened { context, port, gid, pinned, address, pkey_index, settings, info })))
    }

    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    pub fn counters(&self) -> Result<Counters> {
        let (name, number) = (&self.port.device, self.port.number);
        Err(Error::unsupported(format!(
            "libibverbs has no counters; see the port's with `rdma statistic show link {name}/{number}`"
        )))
    }

    /// The IP address to listen on, or to connect to `peer` from.
    pub fn address_toward(&self, peer: Option<IpAddr>) -> Option<IpAddr> {
        let routed = peer.filter(|_| !self.pinned).and_then(|peer| net::source_toward(peer).ok());
        routed.filter(|&address| self.port.has(address)).or(self.address)
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn as_ptr(&self) -> *mut ibv_context {
        self.context.handle.as_ptr()
    }

    /// The GID that packets to `peer` should come from.
    pub fn gid_toward(&self, peer: IpAddr) -> &GidEntry {
        if self.pinned || self.port.fabric != Fabric::Roce {
            return &self.gid;
        }
        self.port.gid_toward(&self.gid, peer, net::source_toward(peer).ok())
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.context.event_fd()
    }

    /// Passes over what concerns other ports, and kinds that [`EventKind`] does not name.
    pub fn next_event(&self) -> Result<Option<Event>> {
        loop {
            let mut raw = MaybeUninit::<ibv_async_event>::zeroed();
            // SAFETY: the context is open, and the event is acknowledged once, after its last use.
            unsafe {
                if !check_ready(
                    ibv_get_async_event(self.as_ptr(), raw.as_mut_ptr()),
                    "read an asynchronous event",
                )? {
                    return Ok(None);
                }
                let event = self.translate(raw.as_ptr());
                ibv_ack_async_event(raw.as_mut_ptr());
                if event.is_some() {
                    return Ok(event);
                }
            }
        }
    }

    /// # Safety
    /// `raw` must not be acknowledged yet: until it is, the queue that it names cannot be destroyed.
    unsafe fn translate(&self, raw: *const ibv_async_event) -> Option<Event> {
        // SAFETY: the kind says which member is set, and each queue was created with a `UserContext`. The kind is
        // read as a number, since a newer library may know more of them than the enum does.
        unsafe {
            let (kind, element) =
                (EventKind((&raw const (*raw).event_type).cast::<u32>().read()), &(*raw).element);
            let (qpn, context) = match kind {
                EventKind::CQ_ERROR => (0, (*element.cq).cq_context),
                EventKind::SRQ_ERROR | EventKind::SRQ_LIMIT => (0, (*element.srq).srq_context),
                EventKind::QP_FATAL
                | EventKind::QP_INVALID_REQUEST
                | EventKind::QP_ACCESS
                | EventKind::ESTABLISHED
                | EventKind::LAST_RECEIVE => ((*element.qp).qp_num, (*element.qp).qp_context),
                EventKind::PORT_ACTIVE | EventKind::PORT_ERROR
                    if element.port_num != self.port.number.into() =>
                {
                    return None;
                }
                EventKind::PORT_ACTIVE | EventKind::PORT_ERROR | EventKind::DEVICE_FATAL => {
                    (0, std::ptr::null_mut())
                }
                _ => return None,
            };
            Some(Event { kind, qpn, context: context.cast::<u64>().as_ref().copied().unwrap_or(0) })
        }
    }
}

/// The port's facts, and its IP address if it has one.
pub fn describe(
    context: &Context,
    port: &Port,
    gid: &GidEntry,
    preferred: Option<IpAddr>,
) -> Result<(DeviceInfo, Option<IpAddr>)> {
    let (capabilities, limits) = context.probe(port).map_err(blame_memlock)?;
    let address = match port.fabric {
        Fabric::Roce => Some(gid.gid.ip()),
        _ => preferred.or(port.addresses.first().copied()),
    };
    let rate = f64::from(port.mbit_per_s) / 1000.0;
    let info = DeviceInfo {
        name: port.name(),
        description: format!("libibverbs, port {} at {rate} Gbit/s, GID index {}", port.number, gid.index),
        interface: gid.interface.clone(),
        kind: DeviceKind::Verbs,
        link_layer: gid.link_layer,
        // iWARP's own GID is a MAC address, which nothing can be reached by.
        gid: address.filter(|_| port.fabric == Fabric::Iwarp).map_or(gid.gid, Into::into),
        udp_port: 0,
        lid: port.lid,
        mtu: port.mtu,
        capabilities,
        limits,
    };
    Ok((info, address))
}

/// The index of `pkey`, or of the same partition with the other kind of membership.
fn find_pkey(context: &Context, port: &Port, pkey: u16) -> Result<u16> {
    const FULL_MEMBER: u16 = 0x8000;
    // SAFETY: the context is open.
    let index_of =
        |pkey: u16| unsafe { ibv_get_pkey_index(context.handle.as_ptr(), port.number, pkey.to_be()) };
    [pkey, pkey ^ FULL_MEMBER].into_iter().find_map(|pkey| index_of(pkey).try_into().ok()).ok_or_else(|| {
        let table = format!("/sys/class/infiniband/{}/ports/{}/pkeys", port.device, port.number);
        Error::invalid(format!(
            "{} is not in the partition {pkey:#06x}; its keys are in {table}",
            port.name()
        ))
    })
}
