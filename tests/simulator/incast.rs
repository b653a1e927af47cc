//! Many senders into one switch port, which may mark with ECN. Packets are 4 KiB long.
//!
//! With `ADVERB_PLOTS=DIR` the tests also draw their runs there.

use adverb::{Status, Wire};
use fastrand::Rng;

use crate::link::{FRAMING, Packet};
use crate::network::{BYTES_PER_NS, MICROSECOND, MILLISECOND, Medium, Network, node_at};
use crate::node::Setup;
use crate::paths::{MESSAGE, write};
use crate::plot::{self, Sample};
use crate::snapshot;

const DELAY: u64 = 10 * MICROSECOND;
const BUFFER: f64 = 2e6;
/// The share of packets that are marked rises from none to `MOST_MARKED` between these depths, and is all beyond.
const MARKING: std::ops::Range<f64> = 100e3..800e3;
const MOST_MARKED: f64 = 0.2;
const SETTLING: u64 = 100 * MILLISECOND;
const DURATION: u64 = 400 * MILLISECOND;
const SAMPLE: u64 = 4 * MILLISECOND;

/// The first nodes share one port toward the others. The way back is free.
struct Switch {
    random: Rng,
    senders: usize,
    marks: bool,
    free_at: u64,
    drops: u64,
}

impl Switch {
    fn depth(&self, now: u64) -> f64 {
        self.free_at.saturating_sub(now) as f64 * BYTES_PER_NS
    }
}

impl Medium for Switch {
    fn carry(&mut self, mut packet: Packet, now: u64) -> Vec<(u64, Packet)> {
        if node_at(packet.from) >= self.senders {
            return vec![(now + DELAY, packet)];
        }
        let (depth, size) = (self.depth(now), (packet.bytes.len() + FRAMING) as f64);
        if depth + size > BUFFER {
            self.drops += 1;
            return vec![];
        }
        let chance = MOST_MARKED * (depth - MARKING.start) / (MARKING.end - MARKING.start);
        packet.congested = self.marks && (depth > MARKING.end || self.random.f64() < chance);
        self.free_at = self.free_at.max(now) + (size / BYTES_PER_NS).ceil() as u64;
        vec![(self.free_at + DELAY, packet)]
    }
}

/// What a run did after it had settled.
#[derive(Debug)]
struct Outcome {
    /// Completed payload, as a share of the link's rate.
    goodput: f64,
    fairness: f64,
    drops: u64,
    mean_queue_kb: f64,
}

/// With `one_receiver`, its grants hold the senders back too. Otherwise only the switch tells them anything.
fn incast(senders: usize, wire: Wire, marks: bool, one_receiver: bool) -> (Outcome, Vec<Sample>) {
    let setup = Setup { mtu: 4096, datagram: 4132, ..Setup::new(wire) };
    let switch = Switch { random: Rng::with_seed(senders as u64), senders, marks, free_at: 0, drops: 0 };
    let mut network = Network::new(switch, 1);
    for _ in 0..senders + if one_receiver { 1 } else { senders } {
        network.add(setup, vec![0; MESSAGE as usize]);
    }
    for sender in 0..senders {
        network.connect([sender, senders + if one_receiver { 0 } else { sender }]);
        (0..32).for_each(|_| network.nodes[sender].post(0, write(0, MESSAGE), 0));
    }

    let mut trace = Vec::new();
    let (mut settled, mut early_drops, mut queue_sum) = (vec![0.0; senders], 0, 0.0);
    for end in (SAMPLE..=DURATION).step_by(SAMPLE as usize) {
        let mut bytes = vec![0.0; senders];
        network.run(SAMPLE, |index, node, _| {
            for completion in node.completions() {
                assert_eq!(completion.status, Status::SUCCESS);
                bytes[index] += f64::from(MESSAGE);
                node.post(0, write(0, MESSAGE), 0);
            }
        });
        let (rate, queue) =
            (8.0 * bytes.iter().sum::<f64>() / SAMPLE as f64, network.medium.depth(network.now) / 1e3);
        trace.push([(end / MILLISECOND) as f64, rate, queue]);
        if end <= SETTLING {
            early_drops = network.medium.drops;
        } else {
            settled.iter_mut().zip(bytes).for_each(|(sum, bytes)| *sum += bytes);
            queue_sum += queue;
        }
    }

    let (total, time) = (settled.iter().sum::<f64>(), DURATION - SETTLING);
    let outcome = Outcome {
        goodput: total / time as f64 / BYTES_PER_NS,
        fairness: total * total / (senders as f64 * settled.iter().map(|bytes| bytes * bytes).sum::<f64>()),
        drops: network.medium.drops - early_drops,
        mean_queue_kb: queue_sum / (time / SAMPLE) as f64,
    };
    (outcome, trace)
}

fn check(senders: usize, wire: Wire) -> [Outcome; 2] {
    let [(marked, with), (unmarked, without)] =
        [true, false].map(|marks| incast(senders, wire, marks, false));
    if let Some(folder) = std::env::var_os("ADVERB_PLOTS").filter(|_| wire == Wire::Roce) {
        let path = std::path::Path::new(&folder).join(format!("incast-{senders}.svg"));
        plot::draw(&path, &format!("{senders} senders into one 10 Gbit/s port (simulated)"), &with, &without)
            .unwrap();
    }
    snapshot::check(
        &format!("incast-{senders}-{wire}"),
        &format!("marks: {marked:.3?}\ndrops alone: {unmarked:.3?}\n"),
    );
    assert!(marked.goodput >= 0.9 && marked.fairness >= 0.95 && marked.drops == 0, "{marked:?}");
    [marked, unmarked]
}

#[test]
fn marks_let_roce_fill_the_link_fairly_without_a_drop() {
    for [marked, unmarked] in [8, 64].map(|senders| check(senders, Wire::Roce)) {
        // The same load overflows the port when nothing tells the senders of the queue.
        assert!(unmarked.drops > 0 && unmarked.mean_queue_kb > marked.mean_queue_kb, "{unmarked:?}");
    }
}

#[test]
fn channels_fill_the_link_fairly_with_marks_or_without() {
    for [_, unmarked] in [8, 64].map(|senders| check(senders, Wire::Channel)) {
        assert!(unmarked.goodput >= 0.9 && unmarked.fairness >= 0.99, "{unmarked:?}");
    }
}

#[test]
fn one_receiver_shares_its_buffer_among_sixty_four() {
    let (outcome, _) = incast(64, Wire::Channel, false, true);
    snapshot::check("incast-one-receiver", &format!("{outcome:.3?}\n"));
    assert!(outcome.goodput >= 0.9 && outcome.fairness >= 0.99 && outcome.drops == 0, "{outcome:?}");
}
