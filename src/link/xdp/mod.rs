//! AF_XDP rings. Receiving makes no system call, and sending makes one for up to 32 packets.

#![forbid(unsafe_code)]

mod framing;
mod loopback;
mod neighbours;
mod unpacking;

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use framing::Framing;
use loopback::Loopback;
use neighbours::{Lookup, Neighbours};
use rustix::event::epoll;
pub use unpacking::Unpacker;

use super::{
    Arrived, Batch, Capacity, Carrier, Control, Lane, Link, NextHop, Opened, Origin, Properties, Route,
};
use crate::error::{Error, Result};
use crate::fork::CloseOnFork;
use crate::net::{self, LocalAddress};
use crate::options::Options;
use crate::types::{Counters, DeviceKind};
use crate::wire::{self, ROCE_PORT, ip, ports};
use crate::xsk::{Config, RECEIVE_ROOM, Router, Socket, Via};

/// Frames for each `receive`: few enough that their ACK keeps the sender going.
const BURST: usize = 64;
/// The next hop of a route to this very device. No MAC address has these upper bits.
const OURSELVES: NextHop = NextHop(u64::MAX);
const MAX_PACKET: usize = wire::MAX_HEADERS_LEN + 4096 + wire::ICRC_LEN;
/// A driver keeps 320 bytes of a buffer for `skb_shared_info`. Frames that need a second buffer move a third less.
const WHOLE_FRAME: usize = RECEIVE_ROOM - 320;

pub struct Xdp {
    socket: Socket,
    framing: Framing,
    unpacker: Unpacker,
    loopback: Loopback,
    lookup: Lookup,
    /// The kernel takes no frames, because the interface is down or gone.
    down: bool,
    discarded: u64,
    last_lane: u16,
}

struct XdpControl {
    router: Arc<Router>,
    neighbours: Neighbours,
    wakeup: CloseOnFork<OwnedFd>,
    local: SocketAddr,
    mtu: u32,
    /// The longest datagram that a frame holds.
    datagram: u16,
    /// Keeps other programs from waiting for what the XDP program diverts.
    _alternate: Option<CloseOnFork<UdpSocket>>,
}

/// Opens rings on `target`: an interface, or one of its IP addresses or subnets.
pub fn open(target: &str, options: &mut Options) -> Result<Opened<Xdp>> {
    let mut config = take_config(options)?;
    let address = LocalAddress::find(target)?;
    config.address = Some(address.ip);
    config.second_port = (config.port == ROCE_PORT).then_some(ports::ALTERNATE);
    let socket = Socket::open(&address.interface, &config)?;
    let hold = |port| UdpSocket::bind(address.scoped(address.ip, port)).ok().map(CloseOnFork::new);
    let _alternate = config.second_port.and_then(hold);

    let (info, local) = (socket.info(), SocketAddr::new(address.ip, config.port));
    let framing = Framing::new(socket.router().envelope([0; 6], local, local));
    let mtu =
        net::path_mtu((info.max_frame - framing.link_header_len()) as u32, address.ip, &address.interface)?;
    let frame = info.max_frame.min(WHOLE_FRAME);
    let datagram = (frame - framing.link_header_len() - ip::headers_len(address.ip)) as u16;
    let is_first = LocalAddress::find(&address.interface).is_ok_and(|first| first == address);
    let properties = Properties {
        kind: DeviceKind::Xdp,
        name: if is_first { format!("xdp:{}", address.interface) } else { format!("xdp:{}", address.ip) },
        description: info.description.clone(),
        interface: address.interface,
        local,
        mtu,
        // The other half of the ring is for what the peer sends of its own accord. 4096 bytes take two slots.
        capacity: Capacity { packets: info.ring_size / 2, bytes: info.ring_size * 1024 },
    };
    let wakeup = watch(&socket).map(CloseOnFork::new).map_err(|e| Error::os("watch AF_XDP sockets", e))?;
    let (neighbours, lookup) = neighbours::start(socket.router().clone())?;
    let control = Box::new(XdpControl {
        router: socket.router().clone(),
        neighbours,
        wakeup,
        local,
        mtu,
        datagram,
        _alternate,
    });
    let (unpacker, loopback) = (Unpacker::default(), Loopback::new(local));
    let link = Xdp {
        socket,
        framing,
        unpacker,
        loopback,
        lookup,
        down: false,
        discarded: 0,
        last_lane: crate::random::u64() as u16,
    };
    Ok(Opened { link, control, properties })
}

fn take_config(options: &mut Options) -> Result<Config> {
    let mut config = Config::new(options.number("port", 1..=u16::MAX)?.unwrap_or(ROCE_PORT));
    config.mode = options.take_with("mode", "zero-copy, native or generic", |text| text.parse().ok())?;
    config.queue = options.number("queue", 0..=u16::MAX.into())?.unwrap_or(config.queue);
    config.ring_size = options.number("ring", Config::RING_SIZES)?;
    for (key, value) in [
        ("steer", &mut config.steer),
        ("need_wakeup", &mut config.need_wakeup),
        ("busy_poll", &mut config.busy_poll),
        ("defer_irqs", &mut config.defer_irqs),
    ] {
        *value = options.switch(key)?.unwrap_or(*value);
    }
    Ok(config)
}

/// One descriptor that is readable while any queue has frames.
fn watch(socket: &Socket) -> io::Result<OwnedFd> {
    let queues: Vec<_> = socket.descriptors().collect();
    // An epoll set is called back for every burst, even while nobody waits on it.
    if let [only] = queues[..] {
        return only.try_clone_to_owned();
    }
    let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    for queue in queues {
        epoll::add(&set, queue, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    }
    Ok(set)
}

impl Xdp {
    #[inline]
    fn transmit(&mut self) -> bool {
        let outcome = self.socket.flush();
        self.down = outcome.is_err();
        outcome.unwrap_or(true)
    }

    /// A link that is down, or has no MAC address for the peer, loses packets. So queue pairs run into their timeouts,
    /// and hold up no others.
    #[cold]
    #[inline(never)]
    fn discard(&mut self, length: usize, fill: impl FnOnce(&mut [u8])) {
        fill(&mut [0; MAX_PACKET][..length]);
        self.discarded += 1;
    }
}

impl Link for Xdp {
    #[inline]
    fn send(
        &mut self,
        route: &Route,
        traffic_class: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        if route.next_hop == OURSELVES {
            return self.loopback.send(traffic_class, length, fill);
        }
        if self.socket.has_full_batch() || self.down {
            self.transmit();
        }
        let Some(mac) = self.lookup.resolve(route.next_hop).filter(|_| !self.down) else {
            self.discard(length, fill);
            return true;
        };
        let template = self.framing.template(route, mac, Lane::SHARED, traffic_class, length);
        let Ok(frame) = self.socket.reserve(template.frame_len()) else { return false };
        template.write(frame, fill);
        true
    }

    #[inline]
    fn send_batch(&mut self, batch: &Batch<'_>, mut fill: impl FnMut(usize, &mut [u8])) -> usize {
        let Batch { route, lane, traffic_class, segment, length } = *batch;
        let lengths = (0..length).step_by(segment).map(|start| segment.min(length - start));
        let send = |&(index, length): &(usize, usize)| {
            if route.next_hop == OURSELVES {
                return self.loopback.send(traffic_class, length, |datagram| fill(index, datagram));
            }
            if self.socket.has_full_batch() || self.down {
                self.transmit();
            }
            let Some(mac) = self.lookup.resolve(route.next_hop).filter(|_| !self.down) else {
                self.discarded += 1;
                return true;
            };
            let template = self.framing.template(route, mac, lane, traffic_class, length);
            self.socket.reserve(template.frame_len()).map(|frame| fill(index, template.begin(frame))).is_ok()
        };
        lengths.enumerate().take_while(send).count()
    }

    fn open_lane(&mut self, _: &Route, _: usize) -> Option<Lane> {
        self.last_lane = self.last_lane % 0x3fff + 1;
        Some(Lane(self.last_lane))
    }

    #[inline]
    fn flush(&mut self) -> bool {
        // No descriptor announces looped packets, so they count as unsent, which brings the engine back.
        self.transmit() && self.loopback.is_empty()
    }

    #[inline]
    fn receive(&mut self, mut deliver: impl FnMut(&Origin, Arrived<'_>)) -> bool {
        let looped = self.loopback.receive(&mut deliver);
        self.socket.receive(BURST, |frame| self.unpacker.unpack(frame.bytes, &mut deliver)) > 0
            || looped
            // After the frames, among which may be the farewell of a peer whose port has closed since.
            || self.lookup.receive(&mut deliver)
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.loopback.is_empty() && !self.socket.has_frames()
    }

    fn counters(&self) -> Counters {
        let (lost, unpacked) = (self.socket.statistics(), self.unpacker.counters);
        Counters {
            dropped_overflow: lost.dropped,
            dropped_malformed: unpacked.dropped_malformed + lost.bypassed,
            send_errors: lost.send_errors + self.discarded,
            ..unpacked
        }
    }
}

impl Control for XdpControl {
    fn route(&self, peer: SocketAddr) -> Result<Route> {
        if peer == self.local {
            return Ok(Route {
                peer,
                mtu: self.mtu,
                datagram: self.datagram,
                carrier: Carrier::Network,
                next_hop: OURSELVES,
                source: None,
            });
        }
        let (via, ip_mtu) = self.router.way_to(peer.ip().to_canonical())?;
        let mtu = net::path_mtu(ip_mtu, peer.ip(), &format!("the route to {}", peer.ip()))?.min(self.mtu);
        let datagram = (ip_mtu as usize - ip::headers_len(peer.ip())).min(self.datagram.into()) as u16;
        let next_hop = match via {
            Via::Neighbour(hop) => self.neighbours.follow(hop)?,
            Via::Sibling(mac) => framing::next_hop(mac),
        };
        Ok(Route { peer, mtu, datagram, carrier: Carrier::Network, next_hop, source: None })
    }

    fn await_next_hop(&self, route: &Route) -> Result<()> {
        match (route.next_hop != OURSELVES)
            .then(|| self.router.way_to(route.peer.ip().to_canonical()))
            .transpose()?
        {
            Some((Via::Neighbour(hop), _)) => self.neighbours.await_answer(hop, Router::RESOLUTION_TIME),
            _ => Ok(()),
        }
    }

    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.wakeup.as_fd(), self.neighbours.wakeup()]
    }
}
