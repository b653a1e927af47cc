//! One device: the real engine, the program's ends of its rings, and one region.

use std::net::SocketAddr;
use std::sync::Arc;

use adverb::engine::{
    Acks, Completions, Engine, Flush, Notify, Path, PostedReceive, PostedSend, QueueEnds, ReceiveSource,
    Receives, Resources, SGE_LEN, Settings, numbering, write_list,
};
use adverb::link::{Carrier, Route};
use adverb::memory::Region;
use adverb::queue::{Consumer, Producer, ReadySet, ring};
use adverb::time::Interval;
use adverb::transport::host::{Receive, Work};
use adverb::transport::{InFlight, Parameters};
use adverb::wire::Psn;
use adverb::{Access, Completion, EventKind, Gid, QpAttributes, QpConfig, QpState, Sge, Wire};

use crate::link::{Clock, Nic};

/// The one region that a node has: all of its memory, from address 0.
pub const KEY: u32 = 0x5eed;
const DEPTH: u32 = 256;

#[derive(Clone, Copy)]
pub struct Setup {
    pub wire: Wire,
    pub mtu: u32,
    /// The longest datagram on its routes.
    pub datagram: u16,
    pub capacity: InFlight,
    pub config: QpConfig,
    pub cq_depth: u32,
}

impl Setup {
    /// As a `udp` device on an interface with an MTU of 1500.
    pub fn new(wire: Wire) -> Self {
        let capacity = InFlight { packets: 3276, bytes: 1 << 20 };
        Self { wire, mtu: 1024, datagram: 1472, capacity, config: QpConfig::default(), cq_depth: 4 * DEPTH }
    }
}

struct Nobody;

impl Notify for Nobody {
    fn raise(&self) {}
}

struct Pair {
    qpn: u32,
    sends: Producer<PostedSend>,
    receives: Producer<PostedReceive>,
}

pub struct Node {
    // Before the memory, so that it goes first.
    pub engine: Engine<Nic, Clock>,
    memory: Vec<u8>,
    pub setup: Setup,
    ready: ReadySet,
    completions: Consumer<Completion>,
    pairs: Vec<Pair>,
}

impl Node {
    pub fn new(nic: Nic, clock: Clock, setup: Setup, mut memory: Vec<u8>) -> Self {
        let mut resources = Resources::new(Arc::new(Nobody));
        // SAFETY: the vector never moves its bytes, and outlives the engine.
        let region = unsafe { Region::new(memory.as_mut_ptr(), memory.len(), 0, 0, Access::all()) };
        resources.regions.insert(region, || KEY.into()).unwrap();
        let (producer, completions) = ring(setup.cq_depth, 0).unwrap();
        resources.completion_queues.insert(Completions::new(producer, None, None));
        let (channels, patience) = (setup.wire == Wire::Channel, Interval::millis(120_000));
        let settings = Settings {
            local: nic.local,
            capacity: setup.capacity,
            channels,
            patience,
            reply_time: Interval::micros(20),
        };
        let engine = Engine::new(nic, clock, settings, resources);
        Self {
            engine,
            memory,
            setup,
            ready: ReadySet::new(numbering::TABLE_LEN),
            completions,
            pairs: Vec::new(),
        }
    }

    pub fn memory(&self) -> &[u8] {
        &self.memory
    }

    /// Makes a queue pair in Init, and returns its place among this node's and its number.
    pub fn create(&mut self) -> (usize, u32) {
        let Setup { mtu, capacity, config, .. } = self.setup;
        let parameters = Parameters {
            qp_type: config.qp_type,
            qpn: 0,
            remote_qpn: 0,
            mtu,
            qkey: 0,
            access: config.access,
            timeout: config.timeout,
            retry_count: config.retry_count,
            rnr_retry: config.rnr_retry,
            min_rnr_timer: config.min_rnr_timer,
            initiator_depth: config.read_depth,
            responder_depth: config.read_depth,
            send_depth: DEPTH,
            shares_receives: false,
            capacity,
        };
        let ((sends, posted), (receives, offered)) =
            (ring(DEPTH, SGE_LEN).unwrap(), ring(DEPTH, SGE_LEN).unwrap());
        let ends =
            QueueEnds::new(posted, None, ReceiveSource::Own(Receives::new(offered, 0, 0)), 1, [0, 0], 0, 0);
        let qpn = self.engine.scheduler.add_pair(parameters, ends, Arc::default()).unwrap();
        self.pairs.push(Pair { qpn, sends, receives });
        self.modify(self.pairs.len() - 1, QpState::Init);
        (self.pairs.len() - 1, qpn)
    }

    fn index(&self, pair: usize) -> u32 {
        numbering::index_of(self.pairs[pair].qpn)
    }

    pub fn modify(&mut self, pair: usize, state: QpState) {
        self.try_modify(pair, &state.into()).unwrap();
    }

    pub fn try_modify(&mut self, pair: usize, changes: &QpAttributes) -> adverb::Result<()> {
        self.engine.modify(self.index(pair), changes, None, Psn::new(0)).map(|()| self.engine.settle())
    }

    pub fn connect(&mut self, pair: usize, peer: SocketAddr, qpn: u32, [send_psn, recv_psn]: [u32; 2]) {
        let Setup { mtu, datagram, wire, .. } = self.setup;
        let path = Path {
            route: Route {
                peer,
                mtu,
                datagram,
                carrier: if wire == Wire::Shm { Carrier::FramedRing } else { Carrier::Network },
                next_hop: self.engine.link.next_hop(peer),
                source: None,
            },
            traffic_class: 2,
        };
        let mut changes = QpAttributes::from(QpState::ReadyToReceive);
        (changes.destination, changes.remote_qpn) = (Some(Gid::from(peer.ip()).into()), Some(qpn));
        (changes.recv_psn, changes.mtu) = (Some(recv_psn), Some(mtu));
        let (index, first) = (self.index(pair), Psn::new(send_psn));
        self.engine.modify(index, &changes, Some(path), first).unwrap();
        self.engine.modify(index, &QpState::ReadyToSend.into(), None, first).unwrap();
        self.engine.settle();
    }

    pub fn wire(&mut self, pair: usize) -> Option<Wire> {
        let index = self.index(pair);
        self.engine.scheduler.wire(index)
    }

    /// Posts `work` on the buffer at `address`.
    pub fn post(&mut self, pair: usize, work: Work, address: usize) {
        let list = [Sge { address: address as u64, length: work.length, lkey: KEY }];
        assert!(
            self.pairs[pair]
                .sends
                .push_with(PostedSend { work, sge_count: 1 }, |tail| write_list(tail, &list))
        );
        // A ring takes a lone request at once, by a way of its own.
        match self.setup.wire {
            Wire::Shm => self.engine.post(&self.ready, self.index(pair), Flush::All),
            _ => self.ready.mark(self.index(pair)),
        }
    }

    pub fn post_receive(&mut self, pair: usize, receive: Receive, address: usize) {
        let list = [Sge { address: address as u64, length: receive.capacity, lkey: KEY }];
        let posted = PostedReceive { receive, sge_count: 1 };
        assert!(self.pairs[pair].receives.push_with(posted, |tail| write_list(tail, &list)));
    }

    /// Rounds until nothing more has arrived.
    pub fn poll(&mut self) {
        while self.engine.run(&self.ready, Acks::MayWait) {}
    }

    /// Sends what has been posted.
    pub fn send(&mut self) {
        self.engine.send(&self.ready, None, Flush::All);
    }

    pub fn completions(&mut self) -> Vec<Completion> {
        std::iter::from_fn(|| self.completions.pop()).collect()
    }

    pub fn events(&mut self) -> Vec<EventKind> {
        std::iter::from_fn(|| self.engine.scheduler.resources.events.pop()).map(|event| event.kind).collect()
    }
}
