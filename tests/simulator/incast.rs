//! Many senders into one switch port that marks with ECN.
//!
//! With `ADVERB_PLOTS=DIR` the tests also draw their runs there.

use adverb::transport::Load;
use adverb::transport::host::Work;
use adverb::{Op, SendFlags, Status};
use fastrand::Rng;

use crate::network::{FRAMING, MICROSECOND, MILLISECOND, Medium, Network, Packet};
use crate::node::{Node, RKEY, parameters};
use crate::plot::{self, Sample};

const GBIT_PER_S: f64 = 10.0;
const BYTES_PER_NS: f64 = GBIT_PER_S / 8.0;
const DELAY: u64 = 10 * MICROSECOND;
const BUFFER: f64 = 2e6;
/// The share of packets that are marked rises from none to `MOST_MARKED` between these depths, and is all beyond.
const MARKING: std::ops::Range<f64> = 100e3..800e3;
const MOST_MARKED: f64 = 0.2;
const MESSAGE: u32 = 64 * 1024;
const SETTLING: u64 = 100 * MILLISECOND;
const DURATION: u64 = 400 * MILLISECOND;
const SAMPLE: u64 = 4 * MILLISECOND;

/// The even nodes share one port toward the odd ones. The way back is free.
struct Switch {
    random: Rng,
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
    fn carry(&mut self, from: usize, mut packet: Packet, now: u64) -> Vec<(u64, Packet)> {
        if from % 2 == 1 {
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

fn incast(senders: usize, marks: bool) -> (Outcome, Vec<Sample>) {
    // What a `udp` device takes its peer to hold.
    let parameters = parameters(4096, Load { packets: 3276, bytes: 1 << 20 });
    let nodes = (0..2 * senders).map(|_| Node::new(parameters, vec![0; MESSAGE as usize], 0, 0)).collect();
    let switch = Switch { random: Rng::with_seed(senders as u64), marks, free_at: 0, drops: 0 };
    let mut network = Network::new(nodes, switch, GBIT_PER_S);
    let work = Work {
        op: Op::WRITE,
        flags: SendFlags::SIGNALED,
        length: MESSAGE,
        remote_key: RKEY,
        ..Work::default()
    };

    let (start, mut trace) = (network.now, Vec::new());
    let (mut settled, mut early_drops, mut queue_sum) = (vec![0.0; senders], 0, 0.0);
    for end in (SAMPLE..=DURATION).step_by(SAMPLE as usize) {
        let mut bytes = vec![0.0; senders];
        while network.now < start + end {
            network.step(|index, node, _| {
                for completion in node.host.completions.drain(..) {
                    assert_eq!(completion.status, Status::SUCCESS);
                    bytes[index / 2] += f64::from(MESSAGE);
                }
                node.host.sends.resize(if index % 2 == 0 { 32 } else { 0 }, (work, 0));
            });
        }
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
    println!("simulated, {senders} senders, marking {marks}: {outcome:.3?}");
    (outcome, trace)
}

fn check(senders: usize) {
    let [(marked, with), (unmarked, without)] = [true, false].map(|marks| incast(senders, marks));
    if let Some(folder) = std::env::var_os("ADVERB_PLOTS") {
        let path = std::path::Path::new(&folder).join(format!("incast-{senders}.svg"));
        plot::draw(&path, &format!("{senders} senders into one 10 Gbit/s port (simulated)"), &with, &without)
            .unwrap();
    }
    assert!(marked.goodput >= 0.9 && marked.fairness >= 0.95 && marked.drops == 0, "{marked:?}");
    // The same load overflows the port when nothing tells the senders of the queue.
    assert!(unmarked.drops > 0 && unmarked.mean_queue_kb > marked.mean_queue_kb, "{unmarked:?}");
}

#[test]
fn eight_senders_fill_the_link_fairly_without_a_drop() {
    check(8);
}

#[test]
fn sixty_four_senders_fill_the_link_fairly_without_a_drop() {
    check(64);
}
