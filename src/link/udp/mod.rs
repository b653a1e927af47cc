//! Ordinary UDP sockets: no root, no module, no set-up.

mod intake;
mod lanes;
mod queue;
mod socket;

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use intake::Intake;
use lanes::Lanes;
use queue::Queue;
use socket::Socket;

use super::{Arrived, Batch, Capacity, Control, Lane, Link, NextHop, Opened, Origin, Properties, Route};
use crate::error::{Error, Result};
use crate::net::{self, LocalAddress};
use crate::options::Options;
use crate::types::{Counters, DeviceKind};
use crate::wire::{ROCE_PORT, ip, ports};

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

/// Where the device receives.
struct Sockets {
    /// With port 4791. It closes first, so that whoever gets that port next can have this one too.
    alternate: Option<Socket>,
    main: Socket,
}

impl Sockets {
    fn all(&self) -> impl Iterator<Item = &Socket> {
        [&self.main].into_iter().chain(&self.alternate)
    }
}

pub struct Udp {
    sockets: Arc<Sockets>,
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
    sockets: Arc<Sockets>,
    address: LocalAddress,
}

/// Opens a socket on `target`: an IP address, a subnet or an interface. Most packets will have `traffic_class`.
pub fn open(target: &str, options: &mut Options, traffic_class: u8) -> Result<Opened<Udp>> {
    let port = options.number("port", 0..=u16::MAX)?;
    let offload = options.switch("gso")?.unwrap_or(true);
    let buffer = options.number("buffer", 32_768..=1 << 29)?;
    let address = LocalAddress::find(target)?;

    let failed = |cause| Error::os(format_args!("set up a UDP socket on {}", address.ip), cause);
    let (main, alternate) = bind(&address, port)?;
    let main = Socket::new(main, traffic_class).map_err(failed)?;
    let alternate = alternate.map(|bound| Socket::new(bound, traffic_class)).transpose().map_err(failed)?;
    let (local, size) = (main.local(), buffer.unwrap_or(DEFAULT_BUFFER));
    let granted = main.size_buffers(size).map_err(failed)?;
    let (segments, merges) = (offload && main.probe_segmentation(), main.enable_merging());
    // Without it a dead peer passes for a stopped one.
    let _ = main.report_errors();
    if let Some(alternate) = &alternate {
        alternate.size_buffers(size).map_err(failed)?;
        alternate.enable_merging();
    }
    let sockets = Arc::new(Sockets { alternate, main });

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
        sockets: sockets.clone(),
        queue: Queue::new(local, segments),
        lanes: Lanes::new(segments, size),
        intake: Intake::default(),
        alternate_idle: BUSY_ROUNDS,
        has_slept: false,
        counters: Counters::default(),
    };
    Ok(Opened { link, control: Box::new(UdpControl { sockets, address }), properties })
}

/// Port 4791 is taken only with its alternate, so that no other program can answer there in this device's name.
fn bind(address: &LocalAddress, port: Option<u16>) -> Result<(UdpSocket, Option<UdpSocket>)> {
    let bind_to = |port| UdpSocket::bind(address.scoped(address.ip, port));
    let try_port =
        |port| Ok((bind_to(port)?, (port == ROCE_PORT).then(|| bind_to(ports::ALTERNATE)).transpose()?));
    let is_taken = |result: &io::Result<_>| result.as_ref().is_err_and(|e| e.kind() == ErrorKind::AddrInUse);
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
        while !self.queue.make_room(route.peer, traffic_class, length) {
            if !self.queue.transmit(&self.sockets.main, &mut self.counters) {
                return false;
            }
        }
        self.queue.append(length, fill);
        true
    }

    #[inline(always)]
    fn send_batch(&mut self, batch: &Batch<'_>, fill: impl FnMut(usize, &mut [u8])) -> usize {
        self.lanes.send(&self.sockets.main, batch, &mut self.counters, fill)
    }

    #[inline]
    fn flush(&mut self) -> bool {
        self.queue.is_empty() || self.queue.transmit(&self.sockets.main, &mut self.counters)
    }

    #[inline]
    fn receive(&mut self, mut deliver: impl FnMut(&Origin, Arrived<'_>)) -> bool {
        self.alternate_idle = self.alternate_idle.wrapping_add(1);
        let is_due = self.alternate_idle < BUSY_ROUNDS
            || self.alternate_idle.is_multiple_of(IDLE_ROUNDS)
            || self.has_slept;
        let (mut next, mut received) = (Some(&self.sockets.main), false);
        let mut alternate = self.sockets.alternate.as_ref().filter(|_| is_due);
        while let Some(socket) = next {
            let found = self.intake.receive(socket, &mut self.counters, &mut deliver);
            if found && socket.local().port() == ports::ALTERNATE {
                self.alternate_idle = 0;
            }
            (received, next) = (received | found, alternate.take());
        }
        self.has_slept = false;
        received
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.has_slept = true;
        !self.sockets.main.may_have_errors()
    }

    fn report_hop_limits(&mut self) {
        // Every kernel has the option.
        let _ = self.sockets.main.report_hop_limits();
    }

    fn open_lane(&mut self, route: &Route, held: usize) -> Option<Lane> {
        self.lanes.open(&self.sockets.main, route.peer, held)
    }

    fn close_lane(&mut self, lane: Lane) {
        self.lanes.close(lane);
    }

    fn counters(&self) -> Counters {
        Counters {
            dropped_overflow: self.sockets.all().map(|socket| u64::from(socket.drops())).sum(),
            ..self.counters
        }
    }
}

impl Control for UdpControl {
    fn route(&self, peer: SocketAddr) -> Result<Route> {
        let ip_mtu = self.address.ip_mtu_toward(peer.ip())?;
        Ok(Route {
            peer: self.address.scoped(peer.ip(), peer.port()),
            mtu: net::path_mtu(ip_mtu, peer.ip(), &format!("the route to {}", peer.ip()))?,
            datagram: (ip_mtu as usize - ip::headers_len(peer.ip())).min(MAX_DATAGRAM) as u16,
            next_hop: NextHop::default(),
        })
    }

    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        self.sockets.all().map(Socket::as_fd).collect()
    }
}
