//! The line that `--progress` prints each second.

use crate::stats::{RoundTrips, figure, microseconds};

const SECOND_NS: u64 = 1_000_000_000;

pub struct Ticker {
    start: u64,
    /// When the last line was printed, and when the next is due.
    last: u64,
    due: u64,
    /// Messages and bytes at the last line.
    totals: [u64; 2],
    /// Those since the last line.
    round_trips: RoundTrips,
}

impl Ticker {
    pub fn new(now: u64, totals: [u64; 2]) -> Self {
        Self { start: now, last: now, due: now + SECOND_NS, totals, round_trips: RoundTrips::default() }
    }

    /// Takes the messages and the bytes that have completed so far.
    #[inline]
    pub fn count(&mut self, now: u64, totals: [u64; 2]) {
        if now >= self.due {
            let [messages, bytes] =
                [0, 1].map(|at| (totals[at] - self.totals[at]) as f64 / (now - self.last) as f64);
            self.totals = totals;
            self.print(
                now,
                &format!("{:>8} Gbit/s {:>10.0} messages/s sent", figure(bytes * 8.0), messages * 1e9),
            );
        }
    }

    #[inline]
    pub fn record(&mut self, now: u64, round_trip_ns: u64) {
        self.round_trips.record(round_trip_ns);
        if now >= self.due {
            let round_trips = std::mem::take(&mut self.round_trips);
            let rtt = round_trips.distribution().map(|distribution| distribution.rtt).unwrap_or_default();
            let [p50, p99, max] = [Some(rtt.p50), rtt.p99, rtt.max].map(microseconds);
            self.print(
                now,
                &format!("{:>8} round trips, µs: p50 {p50}, p99 {p99}, max {max}", round_trips.count()),
            );
        }
    }

    fn print(&mut self, now: u64, figures: &str) {
        let elapsed = now - self.start;
        eprintln!("{:>8.1} s {figures}", elapsed as f64 / 1e9);
        (self.last, self.due) = (now, now + SECOND_NS - elapsed % SECOND_NS);
    }
}
