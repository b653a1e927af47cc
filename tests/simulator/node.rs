//! One end of a connection: the real transport and wire format, with plain vectors for queues and memory.

use std::collections::VecDeque;

use adverb::transport::host::{Denied, Inbound, Outbound, Queues, Receive, Sink, Source, Unsent, Work};
use adverb::transport::{Arrival, Load, Parameters, QueuePair};
use adverb::wire::icrc::{self, Seed};
use adverb::wire::{Headers, Psn, Reth};
use adverb::{Access, Completion, EventKind, QpConfig};

/// The one region that a node has: all of its memory, from address 0.
pub const RKEY: u32 = 0x5eed;

pub fn parameters(mtu: u32, capacity: Load) -> Parameters {
    let config = QpConfig::default();
    Parameters {
        qp_type: config.qp_type,
        qpn: 7,
        remote_qpn: 7,
        mtu,
        qkey: 0,
        access: config.access,
        timeout: config.timeout,
        retry_count: config.retry_count,
        rnr_retry: config.rnr_retry,
        min_rnr_timer: config.min_rnr_timer,
        initiator_depth: config.read_depth,
        responder_depth: config.read_depth,
        send_depth: config.send_depth,
        shares_receives: false,
        capacity,
    }
}

#[derive(Default)]
pub struct Host {
    pub memory: Vec<u8>,
    /// Each request with the address of its buffer.
    pub sends: VecDeque<(Work, usize)>,
    pub receives: VecDeque<(Receive, usize)>,
    pub completions: VecDeque<Completion>,
    pub events: Vec<EventKind>,
    /// Packets that are waiting for the wire, and how many more it takes.
    pub outbox: Vec<Vec<u8>>,
    pub outbox_room: usize,
    first_send: u32,
    receive_buffer: usize,
    payload: Vec<u8>,
}

pub struct Node {
    pub transport: QueuePair,
    pub host: Host,
}

impl Node {
    pub fn new(parameters: Parameters, memory: Vec<u8>, send_psn: u32, recv_psn: u32) -> Self {
        // Indices wrap too.
        let first_send = u32::MAX - 20;
        let mut transport = QueuePair::new(parameters, first_send);
        transport.start_receiving(Psn::new(recv_psn));
        transport.start_sending(Psn::new(send_psn));
        Self { transport, host: Host { memory, first_send, ..Host::default() } }
    }

    pub fn receive(&mut self, packet: &[u8], congested: bool, now: u64) {
        if icrc::mismatch(Seed::default(), packet) != Some(0) {
            self.transport.counters().dropped_bad_icrc += 1;
            return;
        }
        let (headers, length) = Headers::parse(packet, packet.len()).unwrap();
        self.host.payload = packet[headers.bth.opcode.headers_len()..][..length].to_vec();
        self.transport.receive(
            &mut self.host,
            Arrival { headers: &headers, payload_len: length as u32, congested },
            now,
        );
    }

    /// Fires timers, sends and completes.
    pub fn run(&mut self, now: u64) {
        self.transport.expire(&mut self.host, now);
        let allowance = self.transport.parameters().capacity - self.transport.in_flight();
        self.transport.transmit(&mut self.host, allowance, now);
        assert!(self.transport.complete(&mut self.host));
    }
}

impl Host {
    fn send_at(&self, index: u32) -> Option<&(Work, usize)> {
        self.sends.get(index.wrapping_sub(self.first_send) as usize)
    }

    fn store(&mut self, sink: Sink, bytes: &[u8]) -> Result<(), Denied> {
        let address = match sink {
            Sink::Work { index, offset } => self.send_at(index).unwrap().1 + offset as usize,
            Sink::Receive { offset } => self.receive_buffer + offset as usize,
            Sink::Region { address, .. } => address as usize,
        };
        self.memory[address..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

impl Queues for Host {
    fn work(&mut self, index: u32) -> Option<Work> {
        self.send_at(index).map(|(work, _)| *work)
    }

    fn retire_work(&mut self, completion: Option<&Completion>) -> bool {
        self.sends.pop_front().unwrap();
        self.first_send = self.first_send.wrapping_add(1);
        self.completions.extend(completion);
        true
    }

    fn take_receive(&mut self) -> Option<Receive> {
        let receive;
        (receive, self.receive_buffer) = self.receives.pop_front()?;
        Some(receive)
    }

    fn complete_receive(&mut self, completion: &Completion, _: bool) -> bool {
        self.completions.push_back(*completion);
        true
    }

    fn raise(&mut self, event: EventKind) {
        self.events.push(event);
    }
}

impl Inbound for Host {
    fn allows(&mut self, range: &Reth, _: Access) -> bool {
        range.rkey == RKEY && range.address + u64::from(range.length) <= self.memory.len() as u64
    }

    fn store_payload(&mut self, sink: Sink) -> Result<(), Denied> {
        let payload = std::mem::take(&mut self.payload);
        self.store(sink, &payload)
    }

    fn store_word(&mut self, sink: Sink, word: u64) -> Result<(), Denied> {
        self.store(sink, &word.to_ne_bytes())
    }

    fn store_grh(&mut self) -> Result<(), Denied> {
        unreachable!("nodes are connected")
    }

    fn update_word(&mut self, range: &Reth, update: impl Fn(u64) -> Option<u64>) -> Result<u64, Denied> {
        let word = self.memory[range.address as usize..].first_chunk_mut().unwrap();
        let old = u64::from_ne_bytes(*word);
        *word = update(old).unwrap_or(old).to_ne_bytes();
        Ok(old)
    }
}

impl Outbound for Host {
    fn send(&mut self, headers: &Headers, source: Source) -> Result<(), Unsent> {
        self.outbox_room = self.outbox_room.checked_sub(1).ok_or(Unsent::Busy)?;
        let (address, length) = match source {
            Source::Nothing => (0, 0),
            Source::Work { index, offset, length } => {
                (self.send_at(index).unwrap().1 + offset as usize, length as usize)
            }
            Source::Region(range) => (range.address as usize, range.length as usize),
        };
        let mut packet = vec![0; headers.packet_len(length)];
        headers.write(&mut packet, length).copy_from_slice(&self.memory[address..][..length]);
        icrc::seal(Seed::default(), &mut packet);
        self.outbox.push(packet);
        Ok(())
    }
}
