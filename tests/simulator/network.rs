//! Nodes in pairs, joined by a medium, on a clock that jumps from event to event.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use adverb::transport::NEVER;

use crate::node::Node;

pub const MICROSECOND: u64 = 1_000;
pub const MILLISECOND: u64 = 1_000_000;
/// Ethernet with its preamble and gap, IPv4 and UDP.
pub const FRAMING: usize = 66;
/// A node's NIC takes this many packets at a time.
const NIC_QUEUE: usize = 4;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Packet {
    pub bytes: Vec<u8>,
    pub congested: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    /// A packet reaches the medium from this node.
    Enters(usize, Packet),
    /// A packet reaches this node.
    Arrives(usize, Packet),
    Timer(usize),
}

/// What lies between the nodes. For each packet it says when each copy of it comes out.
pub trait Medium {
    fn carry(&mut self, from: usize, packet: Packet, now: u64) -> Vec<(u64, Packet)>;
}

struct Port {
    free_at: u64,
    timer: u64,
}

/// Node `2n` is connected to node `2n + 1`.
pub struct Network<M> {
    pub nodes: Vec<Node>,
    pub medium: M,
    pub now: u64,
    bytes_per_ns: f64,
    ports: Vec<Port>,
    /// The second number keeps events of one instant in order.
    events: BinaryHeap<Reverse<(u64, u64, Event)>>,
    scheduled: u64,
}

impl<M: Medium> Network<M> {
    pub fn new(nodes: Vec<Node>, medium: M, gbit_per_s: f64) -> Self {
        let ports = nodes.iter().map(|_| Port { free_at: 0, timer: NEVER }).collect();
        let (now, bytes_per_ns) = (1 << 40, gbit_per_s / 8.0);
        let mut network =
            Self { nodes, medium, now, bytes_per_ns, ports, events: BinaryHeap::new(), scheduled: 0 };
        (0..network.nodes.len()).for_each(|node| network.wake(node, now));
        network
    }

    fn schedule(&mut self, at: u64, event: Event) {
        self.scheduled += 1;
        self.events.push(Reverse((at, self.scheduled, event)));
    }

    /// Makes sure that a node runs by then.
    pub fn wake(&mut self, node: usize, at: u64) {
        if at < self.ports[node].timer {
            self.ports[node].timer = at;
            self.schedule(at, Event::Timer(node));
        }
    }

    /// Goes to the next event. `program` is called for the node that it concerns, before that sends. Returns false
    /// if nothing will ever happen again.
    pub fn step(&mut self, mut program: impl FnMut(usize, &mut Node, u64)) -> bool {
        let Some(Reverse((now, _, event))) = self.events.pop() else { return false };
        self.now = now;
        let index = match event {
            Event::Enters(from, packet) => {
                for (at, packet) in self.medium.carry(from, packet, now) {
                    self.schedule(at, Event::Arrives(from ^ 1, packet));
                }
                return true;
            }
            Event::Arrives(index, packet) => {
                self.nodes[index].receive(&packet.bytes, packet.congested, now);
                index
            }
            Event::Timer(index) if self.ports[index].timer == now => {
                self.ports[index].timer = NEVER;
                index
            }
            Event::Timer(_) => return true,
        };
        let node = &mut self.nodes[index];
        node.host.outbox_room = 0;
        node.run(now);
        program(index, node, now);
        self.transmit(index);
        true
    }

    fn transmit(&mut self, index: usize) {
        let (node, now) = (&mut self.nodes[index], self.now);
        node.host.outbox_room = if self.ports[index].free_at <= now { NIC_QUEUE } else { 0 };
        node.run(now);
        let (deadline, is_full) = (node.transport.deadline(), node.host.outbox_room == 0);
        for bytes in std::mem::take(&mut node.host.outbox) {
            let sent = self.ports[index].free_at.max(now)
                + ((bytes.len() + FRAMING) as f64 / self.bytes_per_ns) as u64;
            self.ports[index].free_at = sent;
            self.schedule(sent, Event::Enters(index, Packet { bytes, congested: false }));
        }
        self.wake(index, deadline.min(if is_full { self.ports[index].free_at } else { NEVER }).max(now + 1));
    }
}
