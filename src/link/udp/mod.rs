//! RoCEv2 over an ordinary UDP socket: no root, no module, no set-up.

mod batch;
mod socket;

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use batch::Batch;
use socket::Socket;

use super::{Capacity, Control, Link, Opened, Origin, Properties, Route, ports};
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::net::LocalAddress;
use crate::options::Options;
use crate::types::{Counters, DeviceKind};
use crate::wire::icrc::{self, Seed, SeedCache};

const DEFAULT_BUFFER: u32 = 4 << 20;
/// More in flight only pushes the kernel's copies out of the cache.
const MOST_IN_FLIGHT: u32 = 1 << 20;
/// The kernel charges a buffer of this nominal size about this much for even the smallest packet.
const SMALL_PACKET_CHARGE: u32 = 640;

pub struct Udp {
    socket: Arc<Socket>,
    local: SocketAddr,
    batch: Batch,
    incoming: Box<[u8]>,
    /// For whole segments, and for short last ones.
    seeds: [SeedCache; 2],
    counters: Counters,
}

struct UdpControl {
    socket: Arc<Socket>,
    address: LocalAddress,
}

/// Opens a socket on `target`: an IP address, a subnet or an interface. Most packets will have `traffic_class`.
pub fn open(target: &str, options: &mut Options, traffic_class: u8) -> Result<Opened<Udp>> {
    let port = options.number("port", 0..=u16::MAX)?;
    let offload = options.switch("gso")?.unwrap_or(true);
    let buffer = options.number("buffer", 32_768..=1 << 29)?;
    let address = LocalAddress::find(target)?;

    let bound = bind(&address, port)?;
    let failed = |cause| Error::os(format_args!("set up a UDP socket on {}", address.ip), cause);
    let local = bound.local_addr().map_err(failed)?;
    let socket = Arc::new(Socket::new(bound, traffic_class).map_err(failed)?);
    let granted = socket.size_buffers(buffer.unwrap_or(DEFAULT_BUFFER)).map_err(failed)?;
    let (segments, merges) = (offload && socket.probe_segmentation(), socket.enable_merging());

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
        socket: socket.clone(),
        local,
        batch: Batch::new(local, segments),
        incoming: vec![0; 1 << 16].into(),
        seeds: Default::default(),
        counters: Counters::default(),
    };
    Ok(Opened { link, control: Box::new(UdpControl { socket, address }), properties })
}

fn bind(address: &LocalAddress, port: Option<u16>) -> Result<UdpSocket> {
    let try_port = |port| UdpSocket::bind(address.scoped(address.ip, port));
    let is_taken =
        |result: &std::io::Result<_>| result.as_ref().is_err_and(|e| e.kind() == ErrorKind::AddrInUse);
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

impl Link for Udp {
    #[inline(always)]
    fn send(
        &mut self,
        route: &Route,
        traffic_class: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        if !self.batch.accepts(route.peer, traffic_class, length) {
            if !self.flush() {
                return false;
            }
            self.batch.begin(route.peer, traffic_class, length);
        }
        self.batch.append(length, fill);
        true
    }

    #[inline]
    fn flush(&mut self) -> bool {
        self.batch.is_empty() || self.batch.transmit(&self.socket, &mut self.counters)
    }

    #[inline]
    fn receive(&mut self, mut deliver: impl FnMut(&Origin, Span<'_>)) -> bool {
        let Some(datagram) = self.socket.receive(&mut self.incoming) else { return false };
        let (source, counters) = (datagram.origin.source, &mut self.counters);
        // A socket does not show the IPv4 ID. Ours count up from 0 within a batch; any other has to be solved for.
        let mut expected_id: u16 = 0;
        let (mut seed, mut seeded_len) = (Seed::default(), 0);
        for packet in self.incoming[..datagram.length].chunks(datagram.segment.max(1)) {
            if packet.len() != seeded_len {
                let cache = &mut self.seeds[usize::from(packet.len() < datagram.segment)];
                seeded_len = packet.len();
                seed = cache.get(source, seeded_len, || Seed::of_datagram(source, self.local, seeded_len));
            }
            match icrc::mismatch(seed.with_id(expected_id), packet) {
                Some(0) => deliver(&datagram.origin, packet.into()),
                Some(mismatch) => match icrc::solve_id(mismatch, packet.len()).filter(|_| source.is_ipv4()) {
                    Some(difference) => {
                        expected_id ^= difference;
                        counters.icrc_id_solved += u64::from(expected_id != 0);
                        deliver(&datagram.origin, packet.into());
                    }
                    None => counters.dropped_bad_icrc += 1,
                },
                None => counters.dropped_malformed += 1,
            }
            expected_id = expected_id.wrapping_add(source.is_ipv4().into());
        }
        counters.dropped_malformed += u64::from(datagram.length == 0);
        true
    }

    fn report_hop_limits(&mut self) {
        // Every kernel has the option.
        let _ = self.socket.report_hop_limits();
    }

    fn counters(&self) -> Counters {
        Counters { dropped_overflow: self.socket.drops().into(), ..self.counters }
    }
}

impl Control for UdpControl {
    fn route(&self, peer: SocketAddr) -> Result<Route> {
        let mtu = self.address.path_mtu_toward(peer.ip())?;
        Ok(Route { peer: self.address.scoped(peer.ip(), peer.port()), mtu, next_hop: 0 })
    }

    fn wakeup(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
