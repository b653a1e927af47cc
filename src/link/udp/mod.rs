//! Ordinary UDP sockets: no root, no module, no set-up.

mod directory;
mod further;
mod intake;
mod lanes;
mod queue;
mod socket;
mod station;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use directory::Directory;
use further::Further;
use intake::Intake;
use lanes::Lanes;
use queue::Queue;
use socket::Socket;
use station::{Station, Tuning};

use super::{
    Arrived, Batch, Capacity, Carrier, Control, GroupMembership, Lane, Link, NextHop, Opened, Origin,
    Properties, Route,
};
use crate::error::{Error, Result};
use crate::net::{self, LocalAddress};
use crate::options::Options;
use crate::types::{Counters, DeviceKind};
use crate::wire::{ip, ports};

const DEFAULT_BUFFER: u32 = 4 << 20;
/// More in flight only pushes the kernel's copies out of the cache.
const MOST_IN_FLIGHT: u32 = 1 << 20;
/// The kernel charges a buffer of this nominal size about this much for even the smallest packet.
const SMALL_PACKET_CHARGE: u32 = 640;
/// Four fill a batch. Loopback would take longer ones, but a window must be several datagrams.
const MAX_DATAGRAM: usize = 16_348;
/// The alternate port is seldom used, so it is read only once in this many rounds...
const IDLE_ROUNDS: u64 = 256;
/// ...unless something has come there within this many.
const BUSY_ROUNDS: u64 = 1 << 16;

pub struct Udp {
    /// At the main address.
    home: Arc<Station>,
    further: Further,
    /// Where the queue's packets leave from, and what routes call that.
    sender: Arc<Station>,
    sender_hop: NextHop,
    queue: Queue,
    lanes: Lanes,
    intake: Intake,
    /// Rounds since the alternate port had anything.
    alternate_idle: u64,
    /// Either socket may have woken the progress thread.
    has_slept: bool,
    counters: Counters,
}

struct UdpControl {
    home: Arc<Station>,
    directory: Arc<Directory>,
    address: LocalAddress,
}

/// Opens a socket on `target`: an IP address, a subnet or an interface. Most packets will have `traffic_class`.
pub fn open(target: &str, options: &mut Options, traffic_class: u8) -> Result<Opened<Udp>> {
    let port = options.number("port", 0..=u16::MAX)?;
    let offload = options.switch("gso")?.unwrap_or(true);
    let buffer = options.number("buffer", 32_768..=1 << 29)?;
    let has_all_addresses = options.all_addresses()?;
    let address = LocalAddress::find(target)?;

    let failed = |cause| Error::os(format_args!("set up a UDP socket on {}", address.ip), cause);
    let others = if has_all_addresses { address.others()? } else { Vec::new() };
    let tuning = Tuning { traffic_class, buffer: buffer.unwrap_or(DEFAULT_BUFFER) };
    let bound = station::bind_first(&address, &others, port)?;
    let home = Arc::new(Station::new(bound, address.index, tuning, None).map_err(failed)?);
    let (local, granted) = (home.main.local(), home.main.size_buffers(tuning.buffer).map_err(failed)?);
    let (segments, merges) = (offload && home.main.probe_segmentation(), home.main.enable_merging());
    let directory =
        Arc::new(Directory::new(address.clone(), local.port(), tuning, has_all_addresses).map_err(failed)?);
    directory.rescan();

    // A packet that was not merged takes up to twice its size.
    let bytes = (granted / 2).min(if buffer.is_some() { u32::MAX } else { MOST_IN_FLIGHT });
    let on_or_off = |on| if on { "on" } else { "off" };
    let properties = Properties {
        kind: DeviceKind::Udp,
        name: format!("udp:{}", address.ip),
        description: format!(
            "UDP socket on port {}, GSO {}, GRO {}, {} KiB receive buffer",
            local.port(),
            on_or_off(segments),
            on_or_off(merges),
            granted / 1024
        ),
        interface: address.interface.clone(),
        local,
        mtu: address.path_mtu()?,
        capacity: Capacity { packets: (2 * bytes / SMALL_PACKET_CHARGE).max(1), bytes },
    };
    let link = Udp {
        home: home.clone(),
        further: Further::new(directory.clone()),
        sender: home.clone(),
        sender_hop: NextHop::default(),
        queue: Queue::new(local, segments),
        lanes: Lanes::new(segments, tuning.buffer),
        intake: Intake::default(),
        alternate_idle: BUSY_ROUNDS,
        has_slept: false,
        counters: Counters::default(),
    };
    Ok(Opened { link, control: Box::new(UdpControl { home, directory, address }), properties })
}

/// Whether a batch may have failed only for being one.
fn may_be_segmentation(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL))
}

impl Link for Udp {
    #[inline(always)]
    fn send(
        &mut self,
        route: &Route,
        traffic_class: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        if !self.send_by(route) {
            return false;
        }
        while !self.queue.make_room(route.peer, traffic_class, length) {
            if !self.queue.transmit(&self.sender.main, &mut self.counters) {
                return false;
            }
        }
        self.queue.append(length, fill);
        true
    }

    #[inline(always)]
    fn send_batch(&mut self, batch: &Batch<'_>, fill: impl FnMut(usize, &mut [u8])) -> usize {
        if !self.send_by(batch.route) {
            return 0;
        }
        self.lanes.send(&self.sender.main, batch, &mut self.counters, fill)
    }

    #[inline]
    fn flush(&mut self) -> bool {
        self.queue.is_empty() || self.queue.transmit(&self.sender.main, &mut self.counters)
    }

    #[inline]
    fn receive(&mut self, mut deliver: impl FnMut(&Origin, Arrived<'_>)) -> bool {
        self.alternate_idle = self.alternate_idle.wrapping_add(1);
        let is_due = self.alternate_idle < BUSY_ROUNDS
            || self.alternate_idle.is_multiple_of(IDLE_ROUNDS)
            || self.has_slept;
        let (mut next, mut received) = (Some(&self.home.main), false);
        let mut alternate = self.home.alternate.as_ref().filter(|_| is_due);
        while let Some(socket) = next {
            let found = self.intake.receive(socket, &mut self.counters, &mut deliver);
            if found && socket.local().port() == ports::ALTERNATE {
                self.alternate_idle = 0;
            }
            (received, next) = (received | found, alternate.take());
        }
        if self.further.exist() && self.further.begin_round(self.has_slept) {
            received |= self.further.receive(&mut self.intake, &mut self.counters, &mut deliver);
        }
        self.has_slept = false;
        received
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.has_slept = true;
        !self.home.main.may_have_errors()
    }

    fn report_hop_limits(&mut self) {
        // Every kernel has the option.
        let _ = self.home.main.report_hop_limits();
        self.further.directory.report_hop_limits();
    }

    fn open_lane(&mut self, route: &Route, held: usize) -> Option<Lane> {
        self.send_by(route).then(|| self.lanes.open(&self.sender.main, route.peer, held))?
    }

    fn close_lane(&mut self, lane: Lane) {
        self.lanes.close(lane);
    }

    fn counters(&self) -> Counters {
        Counters {
            dropped_overflow: self
                .home
                .sockets()
                .chain(self.further.sockets())
                .map(|socket| u64::from(socket.drops()))
                .sum(),
            ..self.counters
        }
    }
}

impl Udp {
    /// Makes the station that `route` leaves from the sender. Returns false if that has to wait.
    #[inline(always)]
    fn send_by(&mut self, route: &Route) -> bool {
        route.next_hop == self.sender_hop || self.change_sender(route.next_hop)
    }

    #[cold]
    fn change_sender(&mut self, next_hop: NextHop) -> bool {
        let station = if next_hop == NextHop::default() {
            Some(self.home.clone())
        } else {
            self.further.sender(next_hop)
        };
        let Some(station) = station.filter(|_| self.flush()) else { return false };
        self.queue.set_local(station.main.local());
        (self.sender, self.sender_hop) = (station, next_hop);
        true
    }
}

fn route(from: &LocalAddress, peer: SocketAddr) -> Result<Route> {
    let is_group = peer.ip().is_multicast() && peer.is_ipv4() == from.ip.is_ipv4();
    let ip_mtu = if is_group { net::interface_mtu(&from.interface) } else { from.ip_mtu_toward(peer.ip()) }?;
    Ok(Route {
        carrier: Carrier::Network,
        peer: from.scoped(peer.ip(), peer.port()),
        source: None,
        mtu: net::path_mtu(ip_mtu, peer.ip(), &format!("the route to {}", peer.ip()))?,
        datagram: (ip_mtu as usize - ip::headers_len(peer.ip())).min(MAX_DATAGRAM) as u16,
        next_hop: NextHop::default(),
    })
}

impl Control for UdpControl {
    fn route(&self, peer: SocketAddr) -> Result<Route> {
        route(&self.address, peer)
    }

    fn route_from(&self, source: IpAddr, peer: SocketAddr) -> Result<Route> {
        let (next_hop, address) = self.directory.find(source)?;
        Ok(Route { source: Some(source), next_hop, ..route(&address, peer)? })
    }

    fn other_addresses(&self) -> Vec<IpAddr> {
        self.directory.addresses()
    }

    fn rescan(&self) {
        self.directory.rescan();
    }

    fn join(&self, group: IpAddr) -> Result<GroupMembership> {
        self.directory.join(group)
    }

    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        self.home.sockets().map(Socket::as_fd).chain([self.directory.epoll.as_fd()]).collect()
    }
}
