//! A channel beside a model of TCP CUBIC (RFC 9438), in one queue that drops at its tail.

use std::collections::VecDeque;
use std::fmt::Write;

use adverb::Wire;

use crate::link::{FRAMING, Packet};
use crate::network::{MILLISECOND, Medium, Network, SECOND, node_at};
use crate::node::Setup;
use crate::paths::{MESSAGE, write};
use crate::snapshot;

const SEGMENT: f64 = 1500.0;

struct Bottleneck {
    bytes_per_ns: f64,
    buffer: f64,
    /// One way.
    delay: u64,
    free_at: u64,
    tcp: Cubic,
    /// Bytes that have passed: the channel's and TCP's.
    passed: [f64; 2],
}

struct Cubic {
    /// For each segment in flight: when its ACK or its loss will be known, when it left, and whether it was lost.
    flight: VecDeque<(u64, u64, bool)>,
    window: f64,
    /// The time of the last cut and the window before it, after slow start.
    cut: Option<(u64, f64)>,
}

impl Cubic {
    fn on_news(&mut self, now: u64, sent_at: u64, is_lost: bool) {
        match self.cut {
            cut if is_lost && cut.is_none_or(|(cut_at, _)| sent_at > cut_at) => {
                // Fast convergence, as in Linux.
                let has_fallen = cut.is_some_and(|(_, before)| self.window < before);
                let before = if has_fallen { 0.85 * self.window } else { self.window };
                (self.cut, self.window) = (Some((now, before)), (0.7 * self.window).max(2.0));
            }
            _ if is_lost => {}
            None => self.window += 1.0,
            Some((cut_at, before)) => {
                let time = (now - cut_at) as f64 / SECOND as f64 - (0.75 * before).cbrt();
                let like_reno = if self.window < before { 0.53 } else { 1.0 };
                self.window += (0.4 * time.powi(3) + before - self.window).max(like_reno) / self.window;
            }
        }
    }
}

impl Bottleneck {
    /// When a packet has passed, unless there is no room for it.
    fn enqueue(&mut self, flow: usize, bytes: f64, now: u64) -> Option<u64> {
        (self.free_at.saturating_sub(now) as f64 * self.bytes_per_ns + bytes <= self.buffer).then(|| {
            self.passed[flow] += bytes;
            self.free_at = self.free_at.max(now) + (bytes / self.bytes_per_ns) as u64;
            self.free_at
        })
    }

    fn run_tcp(&mut self, until: u64) {
        while let Some(&(now, sent_at, is_lost)) = self.tcp.flight.front().filter(|news| news.0 <= until) {
            self.tcp.flight.pop_front();
            self.tcp.on_news(now, sent_at, is_lost);
            while (self.tcp.flight.len() as f64) < self.tcp.window {
                let is_lost = self.enqueue(1, SEGMENT, now).is_none();
                self.tcp.flight.push_back((self.free_at + 2 * self.delay, now, is_lost));
            }
        }
    }
}

impl Medium for Bottleneck {
    fn carry(&mut self, packet: Packet, now: u64) -> Vec<(u64, Packet)> {
        self.run_tcp(now);
        let bytes = (packet.bytes.len() + FRAMING) as f64;
        let passed_at = if node_at(packet.from) == 0 { self.enqueue(0, bytes, now) } else { Some(now) };
        passed_at.map(|at| (at + self.delay, packet)).into_iter().collect()
    }
}

/// The channel's share of what passes from 5 s to 20 s. One of the two starts a second after the other.
fn share(megabits: f64, buffer: f64, round_trip: u64, tcp_is_first: bool) -> f64 {
    let start = if tcp_is_first { 0 } else { SECOND };
    let tcp = Cubic { flight: [(start, start, false)].into(), window: 9.0, cut: None };
    let (bytes_per_ns, delay) = (megabits / 8e3, round_trip / 2);
    let mut network =
        Network::new(Bottleneck { bytes_per_ns, buffer, delay, free_at: 0, tcp, passed: [0.0; 2] }, 1);
    (0..2).for_each(|_| _ = network.add(Setup::new(Wire::Channel), vec![0; MESSAGE as usize]));
    network.run(SECOND - start, |_, _, _| ());
    network.connect([0, 1]);
    (0..64).for_each(|_| network.nodes[0].post(0, write(0, MESSAGE), 0));
    for seconds in [5, 15] {
        network.medium.passed = [0.0; 2];
        network.run(seconds * SECOND, |_, node, _| {
            node.completions().into_iter().for_each(|_| node.post(0, write(0, MESSAGE), 0));
        });
    }
    let [ours, tcp] = network.medium.passed;
    ours / (ours + tcp)
}

#[test]
fn neither_a_channel_nor_tcp_starves_the_other() {
    let (mut table, mut shares) = (String::new(), Vec::new());
    for (megabits, kilobytes, round_trip) in [(50, 32, 1), (50, 128, 1), (50, 512, 1), (50, 128, 20)] {
        let [second, first] = [true, false].map(|tcp_is_first| {
            share(megabits.into(), f64::from(kilobytes) * 1e3, round_trip * MILLISECOND, tcp_is_first)
        });
        let path = format!("{megabits} Mbit/s, {kilobytes} KB of queue, {round_trip} ms");
        writeln!(table, "{path}: the channel gets {first:.2} if it starts first, and {second:.2} if not")
            .unwrap();
        shares.extend([first, second]);
    }
    snapshot::check("sharing", &table);
    assert!(shares.iter().all(|share| (0.2..0.8).contains(share)), "{table}");
}
