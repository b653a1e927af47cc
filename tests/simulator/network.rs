//! Nodes joined by a medium, on a clock that jumps from event to event.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use adverb::wire::ROCE_PORT;
use adverb::{Counters, Wire};
use fastrand::Rng;

use crate::link::{Clock, Nic, Packet};
use crate::node::{Node, Setup};

pub const MICROSECOND: u64 = 1_000;
pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1_000_000_000;
pub const GBIT_PER_S: f64 = 10.0;
pub const BYTES_PER_NS: f64 = GBIT_PER_S / 8.0;
const NEVER: u64 = u64::MAX;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Enters(Packet),
    Arrives(Packet),
    Wakes(usize),
}

/// What lies between the nodes. For each packet it says when each copy of it comes out.
pub trait Medium {
    fn carry(&mut self, packet: Packet, now: u64) -> Vec<(u64, Packet)>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Life {
    Running,
    /// Packets wait for it.
    Stopped,
    /// Its host refuses them.
    Killed,
}

pub fn address(node: usize) -> SocketAddr {
    (Ipv4Addr::from_bits(0x0a00_0001 + node as u32), ROCE_PORT).into()
}

pub fn node_at(address: SocketAddr) -> usize {
    let IpAddr::V4(ip) = address.ip() else { unreachable!() };
    (ip.to_bits() - 0x0a00_0001) as usize
}

pub struct Network<M> {
    pub nodes: Vec<Node>,
    pub lives: Vec<Life>,
    pub medium: M,
    pub now: u64,
    /// A node looks at its NIC this long after a packet comes, and so finds several.
    pub reaction: u64,
    clock: Arc<AtomicU64>,
    random: Rng,
    wake_at: Vec<u64>,
    /// The second number keeps events of one instant in order.
    events: BinaryHeap<Reverse<(u64, u64, Event)>>,
    scheduled: u64,
    /// Packets that have entered the medium.
    pub packets: u64,
}

impl<M: Medium> Network<M> {
    pub fn new(medium: M, seed: u64) -> Self {
        Self {
            nodes: Vec::new(),
            lives: Vec::new(),
            medium,
            now: 1 << 40,
            reaction: 2 * MICROSECOND,
            clock: Arc::new(AtomicU64::new(1 << 40)),
            random: Rng::with_seed(seed),
            wake_at: Vec::new(),
            events: BinaryHeap::new(),
            scheduled: 0,
            packets: 0,
        }
    }

    /// A node for the address of `index`.
    pub fn build(&mut self, index: usize, setup: Setup, memory: Vec<u8>) -> Node {
        let nic = Nic {
            local: address(index),
            clock: self.clock.clone(),
            bytes_per_ns: BYTES_PER_NS,
            free_at: 0,
            outbox: Vec::new(),
            inbox: [].into(),
            counters: Counters::default(),
            is_ring: setup.wire == Wire::Shm,
        };
        Node::new(nic, Clock(self.clock.clone(), self.random.fork()), setup, memory)
    }

    pub fn add(&mut self, setup: Setup, memory: Vec<u8>) -> usize {
        let node = self.build(self.nodes.len(), setup, memory);
        self.nodes.push(node);
        self.lives.push(Life::Running);
        self.wake_at.push(NEVER);
        self.nodes.len() - 1
    }

    /// Connects a new queue pair on each of two nodes, and returns their places there. Their PSNs soon wrap.
    pub fn connect(&mut self, nodes: [usize; 2]) -> [usize; 2] {
        let pairs = nodes.map(|node| self.nodes[node].create());
        let psns = nodes.map(|_| (1 << 24) - self.random.u32(1..100));
        for (side, other) in [(0, 1), (1, 0)] {
            let psns = [psns[side], psns[other]];
            self.nodes[nodes[side]].connect(pairs[side].0, address(nodes[other]), pairs[other].1, psns);
            self.wake(nodes[side], self.now);
        }
        pairs.map(|pair| pair.0)
    }

    fn schedule(&mut self, at: u64, event: Event) {
        self.scheduled += 1;
        self.events.push(Reverse((at.max(self.now), self.scheduled, event)));
    }

    /// Makes sure that a node runs by then.
    pub fn wake(&mut self, node: usize, at: u64) {
        let at = at.max(self.now);
        if at < self.wake_at[node] {
            self.wake_at[node] = at;
            self.schedule(at, Event::Wakes(node));
        }
    }

    /// Lets `time` pass. `program` runs on a node each time that it has polled.
    pub fn run(&mut self, time: u64, mut program: impl FnMut(usize, &mut Node, u64)) {
        let end = self.now + time;
        (0..self.nodes.len()).for_each(|node| self.wake(node, self.now));
        while self.events.peek().is_some_and(|Reverse((at, ..))| *at <= end) {
            let Reverse((now, _, event)) = self.events.pop().unwrap();
            self.now = now;
            self.clock.store(now, Relaxed);
            match event {
                Event::Enters(packet) => {
                    self.packets += 1;
                    for (at, packet) in self.medium.carry(packet, now) {
                        self.schedule(at, Event::Arrives(packet));
                    }
                }
                Event::Arrives(packet) => self.arrive(packet),
                Event::Wakes(index) if self.wake_at[index] == now => {
                    self.wake_at[index] = NEVER;
                    if self.lives[index] == Life::Running {
                        self.turn(index, &mut program);
                    }
                }
                Event::Wakes(_) => {}
            }
        }
        self.now = end;
        self.clock.store(end, Relaxed);
    }

    fn arrive(&mut self, packet: Packet) {
        let index = node_at(packet.to);
        if self.lives[index] != Life::Killed {
            self.nodes[index].engine.link.inbox.push_back(packet);
            self.wake(index, self.now + self.reaction);
        } else if !packet.refused {
            self.schedule(
                self.now,
                Event::Enters(Packet { from: packet.to, to: packet.from, refused: true, ..packet }),
            );
        }
    }

    fn turn(&mut self, index: usize, program: &mut impl FnMut(usize, &mut Node, u64)) {
        let node = &mut self.nodes[index];
        node.poll();
        program(index, node, self.now);
        node.send();
        let deadline = node.engine.next_deadline().as_nanos();
        for (at, packet) in std::mem::take(&mut node.engine.link.outbox) {
            self.schedule(at, Event::Enters(packet));
        }
        self.wake(index, deadline.max(self.now + MICROSECOND));
    }

    pub fn counters(&mut self) -> Counters {
        let mut total = Counters::default();
        self.nodes.iter_mut().for_each(|node| total += &node.engine.counters());
        total
    }
}
