//! A `udp` device on loopback with regions of every kind, and a bare socket that plays its peer.

use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;
use std::time::{Duration, Instant};

use adverb::wire::icrc::{self, Seed};
use adverb::wire::{Headers, Psn};
use adverb::{
    Access, Buffer, Completion, CompletionQueue, Counters, CqConfig, Device, Endpoint, ProtectionDomain,
    QpConfig, QpType, QueuePair, Region, Remote,
};

pub const MTU: usize = 256;
pub const REGION_LEN: usize = 1024;
/// Fills all memory that the peer may not read.
pub const SECRET: u8 = 0xee;
/// Just short of the wrap.
pub const PEER_PSN: Psn = Psn::new(Psn::MAX - 2);

/// The regions lie in this order, with unregistered memory around each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Open,
    ReadOnly,
    /// For receives, and for what our own requests send and fetch.
    Local,
    /// Registered with no remote right.
    Private,
    OtherDomain,
    Deregistered,
}

impl Place {
    pub const ALL: [Self; 6] =
        [Self::Open, Self::ReadOnly, Self::Local, Self::Private, Self::OtherDomain, Self::Deregistered];

    pub fn range(self) -> Range<usize> {
        let start = (2 * self as usize + 1) * REGION_LEN;
        start..start + REGION_LEN
    }
}

pub struct Rig {
    pub device: Device,
    pub cq: CompletionQueue,
    pub memory: Buffer,
    pub peer: UdpSocket,
    /// On another address than the peer.
    pub stranger: UdpSocket,
    pd: ProtectionDomain,
    regions: Vec<Region>,
    remotes: Vec<Remote>,
}

impl Rig {
    pub fn open() -> Self {
        // With no thread, nothing happens between a packet and the look at what it did.
        let device = Device::open("udp:127.0.0.1,port=0,progress=off,gso=off,wire=roce").unwrap();
        let (pd, other) = (device.create_pd().unwrap(), device.create_pd().unwrap());
        let memory = Buffer::new(13 * REGION_LEN).unwrap();
        let register = |place: Place| {
            let (pd, access) = match place {
                Place::Open | Place::Deregistered => (&pd, Access::all()),
                Place::ReadOnly => (&pd, Access::REMOTE_READ),
                Place::Local | Place::Private => (&pd, Access::LOCAL_WRITE),
                Place::OtherDomain => (&other, Access::all()),
            };
            pd.register(&memory.part(place.range()), access).unwrap()
        };
        let mut regions = Vec::from(Place::ALL.map(register));
        let remotes = regions.iter().map(Region::remote).collect();
        regions.pop();
        let [peer, stranger] =
            ["127.0.0.2:0", "127.0.0.3:0"].map(|address| UdpSocket::bind(address).unwrap());
        peer.set_nonblocking(true).unwrap();
        let mut config = CqConfig::default();
        config.depth = 4;
        Self { cq: device.create_cq(&config).unwrap(), device, memory, peer, stranger, pd, regions, remotes }
    }

    pub fn local(&self) -> &Region {
        &self.regions[Place::Local as usize]
    }

    pub fn remote(&self, place: Place) -> Remote {
        self.remotes[place as usize]
    }

    /// The memory as [`Self::connect`] leaves it.
    pub fn pristine(&self) -> Vec<u8> {
        let mut bytes = vec![SECRET; self.memory.size()];
        [Place::Open, Place::ReadOnly, Place::Local]
            .into_iter()
            .for_each(|place| bytes[place.range()].fill(1));
        bytes
    }

    /// Restores the memory, and makes a queue pair that is connected to the peer and never times out.
    pub fn connect(&mut self, qp_type: QpType) -> QueuePair {
        self.memory.write(0, &self.pristine());
        let _ = (self.answers(), self.completions());
        while self.device.next_event().unwrap().is_some() {}
        let mut config = QpConfig::default();
        (config.qp_type, config.mtu, config.timeout, config.read_depth) = (qp_type, MTU as u32, 0, 2);
        (config.send_depth, config.recv_depth, config.signal_all) = (8, 8, true);
        let qp = self.pd.create_qp(&config, &self.cq).unwrap();
        let address = self.peer.local_addr().unwrap();
        let (gid, udp_port) = (address.ip().into(), address.port());
        if qp_type != QpType::Ud {
            qp.connect(&Endpoint { gid, udp_port, qpn: 9, psn: PEER_PSN.get(), ..qp.endpoint().unwrap() })
                .unwrap();
        }
        qp
    }

    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.device.info().gid.ip(), self.device.info().udp_port)
    }

    /// Writes the ICRC that `packet` needs on its way from `socket`, if it has room for one.
    pub fn seal(&self, socket: &UdpSocket, packet: &mut [u8]) {
        if packet.len() >= 16 {
            icrc::seal(Seed::of_datagram(socket.local_addr().unwrap(), self.address(), packet.len()), packet);
        }
    }

    /// Sends it, and returns the counters that it raised. Every packet must raise one.
    pub fn deliver(&self, socket: &UdpSocket, packet: &[u8]) -> Vec<&'static str> {
        let (before, deadline) = (self.counters(), Instant::now() + Duration::from_secs(30));
        socket.send_to(packet, self.address()).unwrap();
        loop {
            self.device.progress();
            let changes = self.counters().iter().zip(before.iter()).filter(|(now, before)| now != before);
            let raised: Vec<_> = changes.map(|((name, _), _)| name).collect();
            if raised.iter().any(|name| *name == "packets_received" || name.starts_with("dropped")) {
                return raised;
            }
            assert!(Instant::now() < deadline, "nothing counted {packet:02x?}");
            std::thread::yield_now();
        }
    }

    pub fn counters(&self) -> Counters {
        self.device.counters().unwrap()
    }

    /// What the peer has been sent since the last call, with the payloads.
    pub fn answers(&self) -> Vec<(Headers, Vec<u8>)> {
        let mut room = [0; 2 * MTU];
        let next = || {
            let length = self.peer.recv(&mut room).ok()?;
            let (headers, payload_len) =
                Headers::parse(&room[..length], length).expect("our own packets parse");
            Some((headers, room[headers.bth.opcode.headers_len()..][..payload_len].to_vec()))
        };
        std::iter::from_fn(next).collect()
    }

    pub fn completions(&mut self) -> Vec<Completion> {
        let mut one = [Completion::default()];
        std::iter::from_fn(|| (self.cq.poll(&mut one).unwrap() == 1).then_some(one[0])).collect()
    }
}

/// A packet with `length` bytes of payload, if its opcode takes any, and no ICRC yet.
pub fn packet(headers: &Headers, length: usize) -> Vec<u8> {
    let length = if headers.bth.opcode.has_payload() { length } else { 0 };
    let mut bytes = vec![0; headers.packet_len(length)];
    headers.write(&mut bytes, length).fill(2);
    bytes
}
