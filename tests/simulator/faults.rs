//! Exactly-once, in-order delivery of the right bytes, whatever the network does.

use std::collections::HashSet;

use adverb::transport::Load;
use adverb::transport::host::{Receive, Work};
use adverb::wire::{Headers, Opcode, Syndrome};
use adverb::{Completion, CompletionKind, Counters, Op, SendFlags, Status};
use fastrand::Rng;

use crate::network::{MICROSECOND, MILLISECOND, Medium, Network, Packet};
use crate::node::{Node, RKEY, parameters};

const REQUESTS: usize = 120;
/// Each node's memory has the word that atomics change, then a slot that the peer's WRITEs and READs share, and then
/// for each request a local buffer and one for the peer's request to land in.
const SHARED: usize = 8;
const CAPACITY: Load = Load { packets: 256, bytes: 128 * 1024 };

/// Each rate is a share of the packets.
#[derive(Clone)]
struct Faults {
    random: Rng,
    loss: f64,
    duplication: f64,
    reordering: f64,
    corruption: f64,
    /// Nothing gets through from then on.
    cut_at: u64,
    /// The sender and PSN of each SEND or WRITE packet.
    delivered: HashSet<(usize, u32)>,
}

impl Faults {
    fn new(seed: u64, [loss, duplication, reordering, corruption]: [f64; 4]) -> Self {
        Self {
            random: Rng::with_seed(seed),
            loss,
            duplication,
            reordering,
            corruption,
            cut_at: u64::MAX,
            delivered: HashSet::new(),
        }
    }

    /// Soft-RoCE would complete a READ or an atomic with no data at an ACK that names it.
    fn check_that_acks_name_sends_and_writes(&mut self, from: usize, bytes: &[u8]) {
        let (Headers { bth, aeth, .. }, _) = Headers::parse(bytes, bytes.len()).unwrap();
        if bth.opcode == Opcode::ACKNOWLEDGE && matches!(aeth.syndrome, Syndrome::Ack(_)) {
            assert!(self.delivered.contains(&(from ^ 1, bth.psn.get())), "an ACK names a READ or an atomic");
        } else if bth.opcode.has_payload() && !bth.opcode.is_response() {
            self.delivered.insert((from, bth.psn.get()));
        }
    }
}

impl Medium for Faults {
    fn carry(&mut self, from: usize, packet: Packet, now: u64) -> Vec<(u64, Packet)> {
        self.check_that_acks_name_sends_and_writes(from, &packet.bytes);
        let random = &mut self.random;
        let lost = random.f64() < self.loss || now >= self.cut_at;
        let copies = usize::from(!lost) + usize::from(!lost && random.f64() < self.duplication);
        let each = |mut packet: Packet| {
            if random.f64() < self.corruption {
                let at = random.usize(..packet.bytes.len());
                // Switches may change the fifth byte, so the ICRC leaves it out.
                packet.bytes[at] ^= if at == 4 { 0 } else { random.u8(1..) };
            }
            let late = if random.f64() < self.reordering { 1 << random.u32(8..22) } else { 0 };
            (now + 5 * MICROSECOND + late, packet)
        };
        vec![packet; copies].into_iter().map(each).collect()
    }
}

/// One side's requests, and what carrying them out once and in order must do.
#[derive(Default)]
struct Script {
    sends: Vec<(Work, usize)>,
    /// For the peer.
    receives: Vec<(Receive, usize)>,
    completions: Vec<u64>,
    /// The peer's, as id, length and immediate data.
    arrivals: Vec<(u64, u32, u32)>,
}

/// Writes a script, and plays it on `local` and `remote` as the model.
fn script(random: &mut Rng, mtu: u32, slot: usize, local: &mut [u8], remote: &mut [u8]) -> Script {
    let mut script = Script::default();
    let mut fetched_since_fence = false;
    for index in 0..REQUESTS {
        let (op, id) = (Op(random.u32(0..=Op::FETCH_ADD.0)), index as u64);
        let sizes = [0, 1, mtu - 1, mtu, mtu + 1, random.u32(..mtu), random.u32(..=slot as u32)];
        let length = if op.is_atomic() { 8 } else { random.choice(sizes).unwrap() };
        let (buffer, size) = (SHARED + (1 + 2 * index) * slot, length as usize);
        let is_shared = !op.is_send() && random.bool();
        let target = match is_shared {
            _ if op.is_atomic() => 0,
            true => SHARED,
            false => buffer + slot,
        };
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALED, random.bool() || index == REQUESTS - 1);
        // Without a fence, a READ may see a later WRITE.
        flags.set(SendFlags::FENCE, is_shared && !op.fetches() && std::mem::take(&mut fetched_since_fence));
        fetched_since_fence |= is_shared && op == Op::READ;

        let word = u64::from_ne_bytes(*remote.first_chunk().unwrap());
        let (operand, compare) = (random.u64(..), word ^ u64::from(random.bool()));
        match op.fetches() {
            true => local[buffer..][..size].copy_from_slice(&remote[target..][..size]),
            false => remote[target..][..size].copy_from_slice(&local[buffer..][..size]),
        }
        let word = match op {
            Op::FETCH_ADD => word.wrapping_add(operand),
            Op::COMPARE_SWAP if compare == word => operand,
            _ => word,
        };
        remote[..8].copy_from_slice(&word.to_ne_bytes());

        let immediate = if op.has_immediate() { random.u32(..) } else { 0 };
        let (remote_address, remote_key) = (target as u64, RKEY);
        let work = Work {
            id,
            op,
            flags,
            length,
            immediate,
            remote_address,
            remote_key,
            remote_qpn: 0,
            operand,
            compare,
        };
        script.sends.push((work, buffer));
        script.completions.extend(flags.contains(SendFlags::SIGNALED).then_some(id));
        if op.is_send() || op.has_immediate() {
            script.receives.push((Receive { id, capacity: slot as u32 }, buffer + slot));
            script.arrivals.push((id, length, immediate));
        }
    }
    script
}

fn is_arrival(completion: &Completion) -> bool {
    matches!(completion.kind, CompletionKind::RECV | CompletionKind::RECV_WRITE)
}

/// Both sides run a script at once. Returns the sum of their counters.
fn converse(seed: u64, rates: [f64; 4]) -> Counters {
    let mut random = Rng::with_seed(seed);
    let mtu = 256 << random.u32(0..5);
    // Now and then a READ is longer than one request may ask for.
    let slot = if seed.is_multiple_of(16) { 150_000 } else { 6 * mtu as usize };
    let mut expected = [(); 2].map(|()| vec![0; SHARED + (1 + 2 * REQUESTS) * slot]);
    expected.iter_mut().for_each(|memory| random.fill(memory));
    // The PSNs wrap during the run.
    let psns = [(); 2].map(|()| (1 << 24) - random.u32(1..100));
    let mut parameters = parameters(mtu, CAPACITY);
    parameters.initiator_depth = random.u8(1..=16);
    parameters.responder_depth = parameters.initiator_depth;
    let nodes = [0, 1].map(|side| Node::new(parameters, expected[side].clone(), psns[side], psns[1 - side]));
    let [left, right] = &mut expected;
    let scripts = [script(&mut random, mtu, slot, left, right), script(&mut random, mtu, slot, right, left)];

    // Requests and receives trickle in, so that queues run dry and receivers are not ready.
    let mut network = Network::new(nodes.into(), Faults::new(seed, rates), 10.0);
    let mut sends = [0, 1].map(|side| scripts[side].sends.iter().copied());
    let mut receives = [1, 0].map(|side| scripts[side].receives.iter().copied());
    let (mut post_at, give_up) = ([0; 2], network.now + 20_000 * MILLISECOND);
    while network.step(|side, node, now| {
        if now >= post_at[side] {
            node.host.sends.extend(sends[side].by_ref().take(random.usize(..20)));
            node.host.receives.extend(receives[side].by_ref().take(random.usize(..8)));
            post_at[side] = now + random.u64(1..200) * MICROSECOND;
        }
    }) {
        assert!(network.now < give_up, "seed {seed} never ends");
        for side in (0..2).filter(|&side| sends[side].len() + receives[side].len() > 0) {
            network.wake(side, post_at[side].max(network.now));
        }
    }

    let mut total = Counters::default();
    for (side, node) in network.nodes.iter_mut().enumerate() {
        let (arrivals, completions): (Vec<Completion>, Vec<_>) =
            node.host.completions.drain(..).partition(is_arrival);
        let failure =
            arrivals.iter().chain(&completions).find(|completion| completion.status != Status::SUCCESS);
        assert_eq!((failure, &node.host.events), (None, &vec![]), "seed {seed}");
        assert_eq!(
            completions.iter().map(|c| c.id).collect::<Vec<_>>(),
            scripts[side].completions,
            "seed {seed}"
        );
        let arrivals: Vec<_> = arrivals.iter().map(|c| (c.id, c.length, c.immediate)).collect();
        assert_eq!(arrivals, scripts[1 - side].arrivals, "seed {seed}");
        assert!(node.host.memory == expected[side], "seed {seed}: wrong bytes");
        total += node.transport.counters();
    }
    total
}

/// `ADVERB_SEEDS` sets how many seeds each test tries.
fn converse_often(rates: [f64; 4]) -> Counters {
    let seeds = std::env::var("ADVERB_SEEDS").map_or(40, |seeds| seeds.parse().unwrap());
    let mut total = Counters::default();
    (0..seeds).for_each(|seed| total += &converse(seed, rates));
    total
}

#[test]
fn a_perfect_network_needs_no_nak_and_few_acks() {
    let counters = converse_often([0.0; 4]);
    assert_eq!((counters.naks_sent, counters.timeouts, counters.duplicates), (0, 0, 0));
    assert!(counters.rnr_naks_sent > 0);
}

#[test]
fn loss_is_repaired_without_a_timeout() {
    let counters = converse_often([0.03, 0.0, 0.0, 0.0]);
    assert!(counters.naks_sent > 0 && counters.probes > 0);
    assert_eq!(counters.timeouts, 0);
}

#[test]
fn duplicates_are_executed_once() {
    assert!(converse_often([0.0, 0.2, 0.0, 0.0]).duplicates > 0);
}

#[test]
fn reordering_changes_nothing() {
    assert!(converse_often([0.0, 0.0, 0.1, 0.0]).naks_sent > 0);
}

#[test]
fn corruption_is_caught() {
    assert!(converse_often([0.0, 0.0, 0.0, 0.05]).dropped_bad_icrc > 0);
}

#[test]
fn all_faults_at_once() {
    assert!(converse_often([0.15, 0.15, 0.15, 0.05]).retransmissions > 0);
}

/// Posts ten signalled SENDs of 10,000 bytes, and returns their statuses and the time until all is quiet.
fn send_ten(mut network: Network<Faults>, receives: usize) -> (Vec<Status>, usize, u64) {
    let work = Work { op: Op::SEND, flags: SendFlags::SIGNALED, length: 10_000, ..Work::default() };
    network.nodes[0].host.sends.extend([(work, 0); 10]);
    network.nodes[1].host.receives.extend(vec![(Receive { id: 0, capacity: 10_000 }, 0); receives]);
    let (start, mut end) = (network.now, 0);
    while network.step(|_, _, _| {}) {
        end = if network.nodes[0].host.sends.is_empty() { end } else { network.now };
    }
    let statuses = network.nodes[0].host.completions.iter().map(|completion| completion.status).collect();
    (statuses, network.nodes[1].host.completions.len(), end - start)
}

fn quiet_network(rnr_retry: u8) -> Network<Faults> {
    let parameters = adverb::transport::Parameters { rnr_retry, ..parameters(1024, CAPACITY) };
    let nodes = [(); 2].map(|()| Node::new(parameters, vec![0; 10_000], 0, 0));
    Network::new(nodes.into(), Faults::new(0, [0.0; 4]), 10.0)
}

#[test]
fn a_dead_peer_fails_one_request_in_the_retry_time_and_flushes_the_rest() {
    let mut network = quiet_network(7);
    network.medium.cut_at = network.now + 40 * MICROSECOND;
    let (statuses, arrived, time) = send_ten(network, 10);
    let succeeded = statuses.iter().take_while(|&&status| status == Status::SUCCESS).count();
    assert!((1..=arrived).contains(&succeeded));
    assert_eq!(statuses[succeeded], Status::RETRY_EXCEEDED);
    assert_eq!(statuses[succeeded + 1..], vec![Status::FLUSHED; 9 - succeeded]);
    // Eight timeouts of 268 ms.
    assert!((1900..2150).contains(&(time / MILLISECOND)), "{time}");
}

#[test]
fn a_missing_receive_uses_up_the_rnr_retries() {
    let (statuses, arrived, _) = send_ten(quiet_network(3), 8);
    assert_eq!(statuses[7..], [Status::SUCCESS, Status::RNR_RETRY_EXCEEDED, Status::FLUSHED]);
    assert_eq!(arrived, 8);
}
