//! One stream over a path that loses, reorders or narrows.

use adverb::transport::host::Work;
use adverb::{Counters, Op, SendFlags, Status, Wire};
use fastrand::Rng;

use crate::link::{FRAMING, Packet};
use crate::network::{BYTES_PER_NS, MICROSECOND, MILLISECOND, Medium, Network, node_at};
use crate::node::{KEY, Setup};
use crate::snapshot;

pub const MESSAGE: u32 = 64 * 1024;
const ROUND_TRIP: u64 = 200 * MICROSECOND;

pub fn write(id: u64, length: u32) -> Work {
    Work { id, op: Op::WRITE, flags: SendFlags::SIGNALED, length, remote_key: KEY, ..Work::default() }
}

pub struct Cable {
    random: Rng,
    pub round_trip: u64,
    /// The first node's packets queue, without limit, for a link of this share of a NIC's rate.
    share: f64,
    free_at: u64,
    pub loss: f64,
    /// The share of packets that are late, and by at most how much.
    late: (f64, u64),
    /// Longer datagrams vanish.
    pub longest: usize,
    pub dropped_port: u16,
}

impl Default for Cable {
    fn default() -> Self {
        let random = Rng::with_seed(1);
        Self {
            random,
            round_trip: ROUND_TRIP,
            share: 1.0,
            free_at: 0,
            loss: 0.0,
            late: (0.0, 0),
            longest: usize::MAX,
            dropped_port: 0,
        }
    }
}

impl Medium for Cable {
    fn carry(&mut self, packet: Packet, mut now: u64) -> Vec<(u64, Packet)> {
        if packet.bytes.len() > self.longest || packet.to.port() == self.dropped_port {
            return vec![];
        }
        if node_at(packet.from) == 0 {
            let time = (packet.bytes.len() + FRAMING) as f64 / BYTES_PER_NS / self.share;
            now = self.free_at.max(now) + time as u64;
            self.free_at = now;
        }
        let late = if self.random.f64() < self.late.0 { self.random.u64(..self.late.1) } else { 0 };
        if self.random.f64() < self.loss { vec![] } else { vec![(now + self.round_trip / 2 + late, packet)] }
    }
}

struct Outcome {
    /// Completed payload, in Gbit/s.
    goodput: f64,
    /// The longest that a small message on another queue pair took to complete.
    slowest: u64,
    counters: Counters,
}

/// Streams WRITEs for twice `time`, and measures the second half.
fn stream(cable: Cable, setup: Setup, time: u64) -> Outcome {
    let mut network = Network::new(cable, 1);
    let nodes = [(); 2].map(|()| network.add(setup, vec![0; MESSAGE as usize]));
    let ([bulk, _], [small, _]) = (network.connect(nodes), network.connect(nodes));
    (0..128).for_each(|_| network.nodes[0].post(bulk, write(0, MESSAGE), 0));
    network.nodes[0].post(small, write(network.now, 64), 0);
    let (measured_from, mut bytes, mut slowest) = (network.now + time, 0, 0);
    network.run(2 * time, |_, node, now| {
        for completion in node.completions() {
            assert_eq!(completion.status, Status::SUCCESS);
            if completion.id == 0 {
                bytes += if now > measured_from { u64::from(MESSAGE) } else { 0 };
                node.post(bulk, write(0, MESSAGE), 0);
            } else {
                slowest = slowest.max(if completion.id > measured_from { now - completion.id } else { 0 });
                node.post(small, write(now, 64), 0);
            }
        }
    });
    Outcome { goodput: 8.0 * bytes as f64 / time as f64, slowest, counters: network.counters() }
}

#[test]
fn loss_and_reordering_that_are_no_congestion_cost_little() {
    let paths = [
        ("clean", 0.0, (0.0, 0), 0.98),
        ("1% lost", 0.01, (0.0, 0), 0.90),
        ("5% lost", 0.05, (0.0, 0), 0.75),
        ("1% late by up to 200 us", 0.0, (0.01, ROUND_TRIP), 0.95),
        ("25% late by up to 50 us", 0.0, (0.25, ROUND_TRIP / 4), 0.95),
    ];
    // What is left of 10 Gbit/s after every header.
    let link = 8.0 * BYTES_PER_NS * 1436.0 / (1472 + FRAMING) as f64;
    let mut figures = String::from("64 KiB WRITEs at 10 Gbit/s, MTU 1500, 200 us round trip\n");
    let kept = paths.map(|(name, loss, late, least)| {
        let [channel, roce] = [Wire::Channel, Wire::Roce]
            .map(|wire| stream(Cable { loss, late, ..Cable::default() }, Setup::new(wire), 25 * MILLISECOND));
        figures += &format!(
            "{name}: channel {:.2} Gbit/s, {} resent; roce {:.2} Gbit/s, {} resent\n",
            channel.goodput, channel.counters.retransmissions, roce.goodput, roce.counters.retransmissions
        );
        channel.goodput >= least * link
    });
    snapshot::check("paths", &figures);
    assert_eq!(kept, [true; 5]);
}

#[test]
fn a_small_message_beside_a_stream_takes_under_two_round_trips() {
    let mut figures = String::from("64 B WRITEs beside 64 KiB ones, MTU 1500, 200 us round trip\n");
    let slowest = [1.0, 0.5].map(|share| {
        let outcome =
            stream(Cable { share, ..Cable::default() }, Setup::new(Wire::Channel), 25 * MILLISECOND);
        let (slowest, goodput) = (outcome.slowest / MICROSECOND, outcome.goodput);
        figures += &format!(
            "bottleneck of {} Gbit/s: at worst {slowest} us, beside {goodput:.2} Gbit/s\n",
            10.0 * share
        );
        assert!(goodput > 9.0 * share, "{figures}");
        outcome.slowest
    });
    snapshot::check("latency", &figures);
    assert!(slowest.iter().all(|time| (ROUND_TRIP..2 * ROUND_TRIP).contains(time)));
}

#[test]
fn the_window_grows_past_the_receivers_buffer_on_a_long_path() {
    let cable = Cable { round_trip: 80 * MILLISECOND, share: 0.04, ..Cable::default() };
    let outcome = stream(cable, Setup::new(Wire::Channel), 1500 * MILLISECOND);
    snapshot::check(
        "long-path",
        &format!("400 Mbit/s, MTU 1500, 80 ms round trip: {:.3} Gbit/s\n", outcome.goodput),
    );
    assert!(outcome.goodput > 0.36);
}

#[test]
fn a_path_that_drops_long_datagrams_in_silence_is_used_at_its_width() {
    for (datagram, longest) in [(8972, 8972), (8972, 1472), (1472, 1422), (1472, 1300), (1472, 600)] {
        let setup = Setup { datagram, ..Setup::new(Wire::Channel) };
        let outcome = stream(Cable { longest, ..Cable::default() }, setup, 45 * MILLISECOND);
        let link = 8.0 * BYTES_PER_NS * (longest - 36) as f64 / (longest + FRAMING) as f64;
        assert!(outcome.goodput > 0.97 * link, "{} Gbit/s through {longest} bytes", outcome.goodput);
    }
}

#[test]
fn waiting_for_a_turn_is_no_reason_to_give_up() {
    const PAIRS: usize = 400;
    for wire in [Wire::Roce, Wire::Channel] {
        let (mut network, mut setup) =
            (Network::new(Cable { share: 0.02, ..Cable::default() }, 1), Setup::new(wire));
        setup.config.timeout = 14;
        let nodes = [(); 2].map(|()| network.add(setup, vec![0; MESSAGE as usize]));
        for _ in 0..PAIRS {
            let [_, pair] = network.connect(nodes);
            network.nodes[1].post(pair, Work { op: Op::READ, ..write(0, MESSAGE) }, 0);
        }
        let mut statuses = Vec::new();
        // A tenth more than the link needs.
        network.run(1250 * MILLISECOND, |_, node, _| {
            statuses.extend(node.completions().iter().map(|it| it.status))
        });
        assert_eq!(statuses, [Status::SUCCESS; PAIRS], "{wire}");
    }
}
