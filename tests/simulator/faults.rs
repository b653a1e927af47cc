//! Exactly-once, in-order delivery of the right bytes, whatever the network does.

use std::collections::HashSet;

use adverb::transport::InFlight;
use adverb::transport::host::{Receive, Work};
use adverb::wire::channel::HELLO;
use adverb::wire::{Headers, Opcode, Syndrome};
use adverb::{Completion, CompletionKind, Counters, Op, SendFlags, Status, Wire};
use fastrand::Rng;

use crate::link::Packet;
use crate::network::{MICROSECOND, MILLISECOND, Medium, Network, SECOND, node_at};
use crate::node::{KEY, Setup};

const REQUESTS: usize = 120;
/// Each node's memory has the word that atomics change, then a slot that the peer's WRITEs and READs share, and then
/// for each request a local buffer and one for the peer's request to land in.
const SHARED: usize = 8;
const CAPACITY: InFlight = InFlight { packets: 256, bytes: 128 * 1024 };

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
    no_hellos_until: u64,
    /// The sender and PSN of each SEND or WRITE packet, unless the packets are a ring's frames.
    delivered: Option<HashSet<(usize, u32)>>,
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
            no_hellos_until: 0,
            delivered: Some(HashSet::new()),
        }
    }

    /// Soft-RoCE would complete a READ or an atomic with no data at an ACK that names it.
    fn check_that_acks_name_sends_and_writes(&mut self, from: usize, bytes: &[u8]) {
        let Some(delivered) = &mut self.delivered else { return };
        let Ok((Headers { bth, aeth, .. }, _)) = Headers::parse(bytes, bytes.len()) else { return };
        if bth.opcode == Opcode::ACKNOWLEDGE && matches!(aeth.syndrome, Syndrome::Ack(_)) {
            assert!(delivered.contains(&(from ^ 1, bth.psn.get())), "an ACK names a READ or an atomic");
        } else if bth.opcode.has_payload() && !bth.opcode.is_response() {
            delivered.insert((from, bth.psn.get()));
        }
    }
}

impl Medium for Faults {
    fn carry(&mut self, packet: Packet, now: u64) -> Vec<(u64, Packet)> {
        self.check_that_acks_name_sends_and_writes(node_at(packet.from), &packet.bytes);
        let random = &mut self.random;
        let now = if packet.bytes[0] == HELLO { now.max(self.no_hellos_until) } else { now };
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
        let (remote_address, remote_key) = (target as u64, KEY);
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

/// What is done to the two sides besides the faults of the network.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wiring {
    Steady(Wire),
    /// Their completion queues hold one or two.
    Cramped(Wire),
    /// They start on RoCEv2 for want of hellos, and their channel is closed under them again and again.
    Changing,
}

/// Both sides run a script at once. Returns the sum of their counters, and how many packets they sent.
fn converse(seed: u64, wiring: Wiring, rates: [f64; 4]) -> (Counters, u64) {
    let mut random = Rng::with_seed(seed);
    let wire = if let Wiring::Steady(wire) | Wiring::Cramped(wire) = wiring { wire } else { Wire::Channel };
    let mut setup = Setup { mtu: 256 << random.u32(0..5), capacity: CAPACITY, ..Setup::new(wire) };
    (setup.datagram, setup.config.read_depth) = (random.u16(300..9000), random.u8(1..=16));
    if wiring == Wiring::Cramped(wire) {
        setup.cq_depth = random.u32(1..=2);
    }
    // Now and then a READ is longer than one request may ask for.
    let slot = if seed.is_multiple_of(16) { 150_000 } else { 6 * setup.mtu as usize };
    let mut expected = [(); 2].map(|()| vec![0; SHARED + (1 + 2 * REQUESTS) * slot]);
    expected.iter_mut().for_each(|memory| random.fill(memory));
    let mut network = Network::new(Faults::new(seed, rates), seed);
    network.reaction = random.u64(..20 * MICROSECOND);
    network.medium.delivered.take_if(|_| wire == Wire::Shm);
    if wiring == Wiring::Changing {
        network.medium.no_hellos_until = network.now + random.u64(10 * MILLISECOND..11 * MILLISECOND);
    }
    let nodes = [0, 1].map(|side| network.add(setup, expected[side].clone()));
    network.connect(nodes);
    let [left, right] = &mut expected;
    let scripts = [
        script(&mut random, setup.mtu, slot, left, right),
        script(&mut random, setup.mtu, slot, right, left),
    ];

    // Requests and receives trickle in, so that queues run dry and receivers are not ready.
    let mut sends = [0, 1].map(|side| scripts[side].sends.iter().copied());
    let mut receives = [1, 0].map(|side| scripts[side].receives.iter().copied());
    let (mut seen, give_up) = ([vec![], vec![]], network.now + 20 * SECOND);
    let due = [0, 1].map(|side| scripts[side].completions.len() + scripts[1 - side].arrivals.len());
    while seen[0].len() < due[0] || seen[1].len() < due[1] {
        assert!(network.now < give_up, "seed {seed} never ends");
        let side = random.usize(..2);
        let node = &mut network.nodes[side];
        sends[side].by_ref().take(random.usize(..20)).for_each(|(work, buffer)| node.post(0, work, buffer));
        receives[side]
            .by_ref()
            .take(random.usize(..8))
            .for_each(|(receive, at)| node.post_receive(0, receive, at));
        if wiring == Wiring::Changing && random.u8(..16) == 0 {
            node.engine.finish_closing();
        }
        network.run(random.u64(1..100) * MICROSECOND, |side, node, _| seen[side].extend(node.completions()));
    }
    // Nothing more may come of the packets that are still on their way.
    network.run(10 * MILLISECOND, |side, node, _| seen[side].extend(node.completions()));

    for (side, node) in network.nodes.iter_mut().enumerate() {
        let failure = seen[side].iter().find(|completion| completion.status != Status::SUCCESS);
        assert_eq!((failure, node.events()), (None, vec![]), "seed {seed}");
        let (arrivals, completions): (Vec<Completion>, Vec<_>) = seen[side].drain(..).partition(is_arrival);
        assert_eq!(
            completions.iter().map(|c| c.id).collect::<Vec<_>>(),
            scripts[side].completions,
            "seed {seed}"
        );
        let arrivals: Vec<_> = arrivals.iter().map(|c| (c.id, c.length, c.immediate)).collect();
        assert_eq!(arrivals, scripts[1 - side].arrivals, "seed {seed}");
        assert!(node.memory() == expected[side], "seed {seed}: wrong bytes");
    }
    (network.counters(), network.packets)
}

/// `ADVERB_SEEDS` sets how many seeds each test tries.
fn converse_often(wiring: Wiring, rates: [f64; 4]) -> Counters {
    let seeds = std::env::var("ADVERB_SEEDS").map_or(30, |seeds| seeds.parse().unwrap());
    let mut total = Counters::default();
    (0..seeds).for_each(|seed| total += &converse(seed, wiring, rates).0);
    total
}

/// On RoCEv2, and on the channel.
fn on_both_wires(rates: [f64; 4]) -> [Counters; 2] {
    [Wire::Roce, Wire::Channel].map(|wire| converse_often(Wiring::Steady(wire), rates))
}

#[test]
fn a_perfect_network_needs_no_nak() {
    for counters in on_both_wires([0.0; 4]) {
        assert_eq!((counters.naks_sent, counters.timeouts, counters.duplicates), (0, 0, 0));
        assert!(counters.rnr_naks_sent > 0);
    }
}

#[test]
fn rings_deliver_everything_once() {
    let counters = converse_often(Wiring::Steady(Wire::Shm), [0.0; 4]);
    assert_eq!((counters.naks_sent, counters.timeouts, counters.probes), (0, 0, 0));
    assert!(counters.rnr_naks_sent > 0);
}

#[test]
fn a_full_completion_queue_loses_nothing() {
    for wire in [Wire::Roce, Wire::Channel, Wire::Shm] {
        assert!(converse_often(Wiring::Cramped(wire), [0.0; 4]).rnr_naks_sent > 0);
    }
}

#[test]
fn loss_is_repaired_without_a_timeout() {
    let [roce, channel] = on_both_wires([0.03, 0.0, 0.0, 0.0]);
    assert!(roce.naks_sent > 0 && roce.probes > 0 && channel.probes > 0);
    assert_eq!((roce.timeouts, channel.timeouts, channel.naks_sent), (0, 0, 0));
}

#[test]
fn duplicates_are_executed_once() {
    assert!(on_both_wires([0.0, 0.2, 0.0, 0.0]).iter().all(|counters| counters.duplicates > 0));
}

#[test]
fn reordering_changes_nothing() {
    let [roce, channel] = on_both_wires([0.0, 0.0, 0.1, 0.0]);
    assert!(roce.naks_sent > 0 && channel.naks_sent == 0);
}

#[test]
fn corruption_is_caught() {
    assert!(on_both_wires([0.0, 0.0, 0.0, 0.05]).iter().all(|counters| counters.dropped_bad_icrc > 0));
}

#[test]
fn a_change_of_wire_loses_and_repeats_nothing() {
    assert!(converse_often(Wiring::Changing, [0.0; 4]).duplicates > 0);
    assert!(converse_often(Wiring::Changing, [0.03, 0.03, 0.03, 0.01]).duplicates > 0);
}

/// `ADVERB_PACKETS` sets how many, for each wire.
#[test]
fn all_faults_at_once() {
    let wanted: u64 = std::env::var("ADVERB_PACKETS").map_or(100_000, |packets| packets.parse().unwrap());
    for wire in [Wire::Roce, Wire::Channel] {
        let (mut packets, mut repeats, mut seed) = (0, 0, 0);
        while packets < wanted {
            let (counters, sent) = converse(seed, Wiring::Steady(wire), [0.15, 0.15, 0.15, 0.05]);
            (packets, repeats, seed) = (packets + sent, repeats + counters.retransmissions, seed + 1);
        }
        // One short conversation may be lucky.
        assert!(repeats > packets / 20, "{repeats} of {packets} were repeats");
        println!("simulated, {wire}: {packets} packets in {seed} conversations");
    }
}

/// Posts ten signalled SENDs of 10,000 bytes. Returns their statuses, how many arrived, and when the last ended.
fn send_ten(wire: Wire, rnr_retry: u8, receives: usize, cut_after: u64) -> (Vec<Status>, usize, u64) {
    let (mut network, mut setup) = (Network::new(Faults::new(0, [0.0; 4]), 0), Setup::new(wire));
    setup.config.rnr_retry = rnr_retry;
    let nodes = [(); 2].map(|()| network.add(setup, vec![0; 10_000]));
    network.connect(nodes);
    network.medium.cut_at = network.now + cut_after;
    let work = Work { op: Op::SEND, flags: SendFlags::SIGNALED, length: 10_000, ..Work::default() };
    (0..10).for_each(|_| network.nodes[0].post(0, work, 0));
    (0..receives).for_each(|_| network.nodes[1].post_receive(0, Receive { id: 0, capacity: 10_000 }, 0));
    let (start, mut end, mut statuses) = (network.now, 0, [vec![], vec![]]);
    network.run(5 * SECOND, |side, node, now| {
        for completion in node.completions() {
            statuses[side].push(completion.status);
            end = now;
        }
    });
    let [sent, arrived] = statuses;
    (sent, arrived.len(), end - start)
}

#[test]
fn a_dead_roce_peer_fails_one_request_in_the_retry_time_and_flushes_the_rest() {
    let (statuses, arrived, time) = send_ten(Wire::Roce, 7, 10, 40 * MICROSECOND);
    let succeeded = statuses.iter().take_while(|&&status| status == Status::SUCCESS).count();
    assert!((1..=arrived).contains(&succeeded));
    assert_eq!(statuses[succeeded], Status::RETRY_EXCEEDED);
    assert_eq!(statuses[succeeded + 1..], vec![Status::FLUSHED; 9 - succeeded]);
    // Eight timeouts of 268 ms.
    assert!((1900..2150).contains(&(time / MILLISECOND)), "{time}");
}

#[test]
fn a_missing_receive_uses_up_the_rnr_retries() {
    for wire in [Wire::Roce, Wire::Channel] {
        let (statuses, arrived, _) = send_ten(wire, 3, 8, 10 * SECOND);
        assert_eq!(statuses[7..], [Status::SUCCESS, Status::RNR_RETRY_EXCEEDED, Status::FLUSHED]);
        assert_eq!(arrived, 8);
    }
}
