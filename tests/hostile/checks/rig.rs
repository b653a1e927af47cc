//! A `udp` device on loopback with regions of every kind, and a bare socket that plays its peer.

use std::cell::Cell;
use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;
use std::time::{Duration, Instant};

use adverb::wire::channel::{HELLO, Hello};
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
pub const PEER_QPN: u32 = 9;
pub const PATIENCE: Duration = Duration::from_secs(30);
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

/// What the device and its peer speak.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wires {
    /// RoCEv2, and the device has `wire=roce`.
    Roce,
    /// The device offers a channel, and the peer speaks only RoCEv2.
    Fallback,
    Channel,
}

pub struct Rig {
    pub wires: Wires,
    pub device: Device,
    pub cq: CompletionQueue,
    pub memory: Buffer,
    pub peer: UdpSocket,
    /// On another address than the peer.
    pub stranger: UdpSocket,
    /// On the peer's address, as another process there.
    pub neighbour: UdpSocket,
    pub pd: ProtectionDomain,
    /// Asks the device what it must answer, to learn that it has seen all before.
    marker: UdpSocket,
    tokens: Cell<u64>,
    regions: Vec<Region>,
    remotes: Vec<Remote>,
}

impl Rig {
    pub fn open(wires: Wires) -> Self {
        // With no thread, nothing happens between a packet and the look at what it did.
        let wire = if wires == Wires::Roce { ",wire=roce" } else { "" };
        let device = Device::open(&format!("udp:127.0.0.1,port=0,progress=off,gso=off{wire}")).unwrap();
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
        let [peer, neighbour, stranger, marker] = [2, 2, 3, 4].map(|host| {
            let socket = UdpSocket::bind(format!("127.0.0.{host}:0")).unwrap();
            socket.set_nonblocking(true).unwrap();
            socket
        });
        let mut config = CqConfig::default();
        config.depth = 4;
        let (cq, tokens) = (device.create_cq(&config).unwrap(), Cell::new(0));
        Self { wires, cq, device, memory, peer, stranger, neighbour, pd, marker, tokens, regions, remotes }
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
        let _ = (self.packets(&self.peer), self.completions());
        while self.device.next_event().unwrap().is_some() {}
        self.connect_to(&self.peer, qp_type)
    }

    pub fn connect_to(&self, socket: &UdpSocket, qp_type: QpType) -> QueuePair {
        let mut config = QpConfig::default();
        (config.qp_type, config.mtu, config.timeout, config.read_depth) = (qp_type, MTU as u32, 0, 2);
        (config.send_depth, config.recv_depth, config.signal_all) = (8, 8, true);
        let qp = self.pd.create_qp(&config, &self.cq).unwrap();
        let address = socket.local_addr().unwrap();
        let (gid, udp_port) = (address.ip().into(), address.port());
        if qp_type != QpType::Ud {
            qp.connect(&Endpoint {
                gid,
                udp_port,
                qpn: PEER_QPN,
                psn: PEER_PSN.get(),
                ..qp.endpoint().unwrap()
            })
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
        let (before, deadline) = (self.counters(), Instant::now() + PATIENCE);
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

    pub fn fresh_token(&self) -> u64 {
        self.tokens.set(self.tokens.get() + 1);
        self.tokens.get().wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    /// The packet that carries `hello` from `socket`.
    pub fn hello(&self, socket: &UdpSocket, hello: &Hello) -> Vec<u8> {
        let mut packet = vec![0; hello.length.into()];
        hello.write(&mut packet);
        self.seal(socket, &mut packet);
        packet
    }

    /// Sends what need not raise a counter, and returns once the device has dealt with it. Not for [`Wires::Roce`].
    pub fn hand_over(&self, socket: &UdpSocket, packet: &[u8]) {
        let (question, deadline) = (super::peer::introduction(self, &self.marker), Instant::now() + PATIENCE);
        socket.send_to(packet, self.address()).unwrap();
        self.marker.send_to(&self.hello(&self.marker, &question), self.address()).unwrap();
        while self.marker.recv(&mut [0]).is_err() {
            assert!(Instant::now() < deadline, "the device fell silent after {packet:02x?}");
            self.device.progress();
        }
    }

    /// What has arrived at `socket` since the last call.
    pub fn packets(&self, socket: &UdpSocket) -> Vec<Vec<u8>> {
        let mut room = vec![0; 1 << 16];
        std::iter::from_fn(|| socket.recv(&mut room).ok().map(|length| room[..length].to_vec())).collect()
    }

    pub fn counters(&self) -> Counters {
        self.device.counters().unwrap()
    }

    /// The RoCEv2 packets that the peer has been sent since the last call, with the payloads.
    pub fn answers(&self) -> Vec<(Headers, Vec<u8>)> {
        let parse = |packet: Vec<u8>| {
            let (headers, payload_len) =
                Headers::parse(&packet, packet.len()).expect("our own packets parse");
            (headers, packet[headers.bth.opcode.headers_len()..][..payload_len].to_vec())
        };
        let is_offer = |packet: &[u8]| packet[0] == HELLO && self.wires == Wires::Fallback;
        self.packets(&self.peer).into_iter().filter(|packet| !is_offer(packet)).map(parse).collect()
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
