//! Rings in shared memory, between the processes of one user on one host: alone, or beside a network link.
//!
//! Memory loses and damages nothing, so a ring carries a channel's frames as they are, with no check, window or
//! timer. UC and UD, and RC to a peer that takes no frames, go as RoCEv2 packets without their ICRC.

mod acceptor;
mod beside;
mod handshake;
pub mod ring;
mod rings;
mod routes;
mod updates;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use acceptor::Directory;
use beside::{Both, Network};
use handshake::{Listener, Scope};
use rings::Rings;
pub use routes::MTU;
use routes::Routes;

use super::erased::Erased;
use super::{Arrived, Batch, Capacity, Carrier, Lane, Link, Opened, Origin, Properties, Route};
use crate::error::{Error, Result};
use crate::net::LocalAddress;
use crate::options::Options;
use crate::types::{Counters, DeviceKind};

const DEFAULT_RING: u32 = 1 << 20;
/// With the prefix and a device's number, it must fit a Unix socket's name.
const MAX_NAME: usize = 64;
/// The most that a record adds to its payload.
const RECORD_OVERHEAD: u32 = 128;
/// The rings to this many peers get their pages at once, so that a pair measures no page faults. Others get them
/// as traffic reaches them.
const POPULATED_PEERS: usize = 1;

pub struct Shm {
    rings: Rings,
    network: Option<Network>,
}

fn open_rings(
    scope: Scope,
    takes_frames: bool,
    local: SocketAddr,
    listeners: Vec<(Option<IpAddr>, Listener)>,
    size: u32,
) -> Result<(Rings, Routes)> {
    let (sender, updates) = updates::channel()?;
    let directory = Directory {
        scope,
        takes_frames,
        updates: sender,
        receivers: Default::default(),
        departures: 0.into(),
    };
    Ok((Rings::new(updates), Routes::open(directory, local, listeners, size as usize)?))
}

/// Opens a device that reaches the others named `group`.
pub fn open(group: &str, options: &mut Options, takes_frames: bool) -> Result<Opened<Shm>> {
    let ring_size = options.number("buffer", 1 << 18..=1 << 28)?.unwrap_or(DEFAULT_RING);
    if group.is_empty() || group.len() > MAX_NAME {
        return Err(Error::invalid(format!(
            "an shm device needs a name of 1 to {MAX_NAME} bytes, the same on all sides, such as shm:job"
        )));
    }
    let (scope, local) = (Scope::Group(group.to_owned()), handshake::address_in_group(crate::random::u64()));
    let listener = scope
        .listen((local.ip(), local.port()))
        .map_err(|e| Error::os("listen on an abstract Unix socket", e))?;
    let (rings, routes) = open_rings(scope, takes_frames, local, vec![(None, listener)], ring_size)?;
    // A ring holds our packets and our answers to the peer's, and each may be a whole capacity.
    let bytes = ring_size / 8 * 3;
    let properties = Properties {
        kind: DeviceKind::Shm,
        name: format!("shm:{group}"),
        description: format!("shared memory, a ring of {} KiB to each peer", ring_size / 1024),
        interface: String::new(),
        local,
        mtu: MTU,
        capacity: Capacity { packets: ring_size / 16 / RECORD_OVERHEAD, bytes },
    };
    Ok(Opened { link: Shm { rings, network: None }, control: Box::new(routes), properties })
}

/// Fails unless `ip` is an `shm` device's address or one of this host's, any of which leads to every listener.
pub fn check_address(ip: IpAddr) -> Result<()> {
    if ip.is_loopback()
        || handshake::number_in_group(ip).is_some()
        || LocalAddress::all()?.iter().any(|own| own.ip == ip)
    {
        return Ok(());
    }
    let message = format!("an shm device reaches only this host, and {ip} is none of its addresses");
    Err(Error::new(libc::EHOSTUNREACH, message).cure("connect to 127.0.0.1, or use the device `auto`"))
}

/// Whether this process may share memory at all. Some sandboxes forbid it.
pub fn is_allowed() -> bool {
    ring::Writer::create(4096, 0, false).is_ok()
}

/// Adds rings to a network link.
pub fn open_beside(
    Opened { link, control, mut properties }: Opened<impl Link + 'static>,
) -> Result<Opened<Shm>> {
    let (local, addresses) = (properties.local, control.other_addresses().into_iter().map(Some));
    // A name that someone else holds leaves that address to the network.
    let listen = |ours: Option<IpAddr>| {
        Some((ours, Scope::Host.listen((ours.unwrap_or(local.ip()), local.port())).ok()?))
    };
    let listeners: Vec<_> = [None].into_iter().chain(addresses).filter_map(listen).collect();
    if !listeners.is_empty() {
        properties.description += ", shared memory to this user's peers on this host";
    }
    let (rings, routes) = open_rings(Scope::Host, true, local, listeners, DEFAULT_RING)?;
    let is_needed = Arc::<AtomicBool>::default();
    let link = Shm { rings, network: Some(Network::new(Erased::new(link), is_needed.clone())) };
    Ok(Opened {
        link,
        control: Box::new(Both { rings: routes, network: control, is_network_needed: is_needed }),
        properties,
    })
}

impl Shm {
    pub fn has_network(&self) -> bool {
        self.network.is_some()
    }

    /// The network link, for something that is about to be sent.
    #[inline]
    fn use_network(&mut self) -> Option<&mut Erased> {
        let network = self.network.as_mut()?;
        (network.was_used, network.unflushed) = (true, true);
        Some(&mut network.link)
    }
}

impl Link for Shm {
    #[inline(always)]
    fn send(&mut self, route: &Route, class: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        if route.carrier == Carrier::Network {
            return self.use_network().is_none_or(|link| link.send(route, class, length, fill));
        }
        self.rings.send(route, class, length, fill);
        true
    }

    fn send_batch(&mut self, batch: &Batch<'_>, fill: impl FnMut(usize, &mut [u8])) -> usize {
        self.use_network().map_or(0, |link| link.send_batch(batch, fill))
    }

    #[inline(always)]
    fn send_frame(&mut self, route: &Route, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.rings.send_frame(route, length, fill)
    }

    fn hears(&mut self, route: &Route) -> bool {
        self.rings.hears(route)
    }

    fn audit(&mut self, patience: u32, lost: &mut dyn FnMut(&Origin)) {
        self.rings.audit(patience, lost);
    }

    fn announce_closing(&mut self) {
        self.rings.announce_closing();
    }

    #[inline(always)]
    fn flush(&mut self) -> bool {
        self.rings.flush();
        self.network.as_mut().filter(|network| network.unflushed).is_none_or(|network| {
            network.unflushed = !network.link.flush();
            !network.unflushed
        })
    }

    #[inline(always)]
    fn receive(&mut self, mut deliver: impl FnMut(&Origin, Arrived<'_>)) -> bool {
        let received = self.rings.receive(&mut deliver);
        self.network.as_mut().is_some_and(|network| network.is_due() && network.receive(&mut deliver))
            || received
    }

    #[inline(always)]
    fn peek(&self) -> Option<bool> {
        self.network.as_ref().is_none_or(Network::is_idle).then(|| self.rings.peek())
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.rings.prepare_to_sleep() && self.network.as_mut().is_none_or(Network::prepare_to_sleep)
    }

    fn report_hop_limits(&mut self) {
        self.network.iter_mut().for_each(|network| network.link.report_hop_limits());
    }

    fn open_lane(&mut self, route: &Route, held: usize) -> Option<Lane> {
        self.network.as_mut()?.link.open_lane(route, held)
    }

    fn close_lane(&mut self, lane: Lane) {
        self.network.iter_mut().for_each(|network| network.link.close_lane(lane));
    }

    fn counters(&self) -> Counters {
        let mut total = self.rings.counters;
        self.network.iter().for_each(|network| total += &network.link.counters());
        total
    }
}
