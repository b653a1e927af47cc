//! The targets themselves.

use std::fmt;

use crate::driver::Operation;
use crate::results::Measurement;
use crate::study::{Contender, Link, Tool, Trial, Waiting};

const KIB_64: u32 = 64 << 10;
/// The floors have no messages, only packets, and this is the largest.
const PATH_MTU: u32 = 4096;

/// What our figure must be, as a multiple of the rival's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bound {
    AtMost(f64),
    Below,
    AtLeast(f64),
    /// The 99th percentile is at most twice the median, or its ratio to the median no worse than the rival's.
    Tail,
    /// Only reported.
    None,
}

impl Bound {
    pub fn is_met(self, ours: f64, rival: f64) -> Option<bool> {
        match self {
            Self::AtMost(factor) => Some(ours <= factor * rival),
            Self::Below => Some(ours < rival),
            Self::AtLeast(factor) => Some(ours >= factor * rival),
            Self::Tail => Some(ours <= rival.max(2.0)),
            Self::None => None,
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(factor) => write!(f, "≤ {factor} ×"),
            Self::Below => f.write_str("< 1 ×"),
            Self::AtLeast(factor) => write!(f, "≥ {factor} ×"),
            Self::Tail => f.write_str("≤ 1 ×, or ≤ 2 × the median"),
            Self::None => f.write_str("none"),
        }
    }
}

pub struct Goal {
    /// What `--rows` selects it by.
    pub row: &'static str,
    pub ours: Trial,
    pub rival: Trial,
    pub bound: Bound,
}

impl Goal {
    /// The figure that is compared.
    pub fn figure(&self, result: &Measurement) -> Option<f64> {
        match self.bound {
            Bound::Tail => result.rtt_ns.and_then(|rtt| Some(rtt.p99? / rtt.p50)),
            _ => result.headline(),
        }
    }

    pub fn work(&self) -> String {
        if self.bound == Bound::Tail { "99th percentile".into() } else { self.ours.work() }
    }
}

pub fn all() -> Vec<Goal> {
    use Bound::{AtLeast, AtMost, Below, Tail};
    use Link::{Shm, Udp, Xdp};
    let [ping, iperf3, ucx_tcp, ucx_shm] =
        [Tool::Ping, Tool::Iperf3, Tool::UcxTcp, Tool::UcxShm].map(Contender::Tool);
    let (floor, from_c) = (|link| Contender::Tool(Tool::Floor(link)), |link| Contender::Tool(Tool::C(link)));
    let latency = |link| Trial::latency(Contender::Adverb(link), 64);
    let bandwidth = |link, size| Trial::bandwidth(Contender::Adverb(link), size);

    let mut goals = Vec::new();
    let mut add = |row, ours: Trial, rivals: &[(Contender, Bound)]| {
        goals.extend(rivals.iter().map(|&(contender, bound)| {
            let size = if contender == floor(Udp) { ours.size.min(PATH_MTU) } else { ours.size };
            Goal { row, ours, rival: Trial { contender, size, op: Operation::Send, ..ours }, bound }
        }));
    };
    let tcp = Contender::Tcp(Waiting::Spinning);
    add(
        "lat-xdp",
        latency(Xdp),
        &[(floor(Xdp), AtMost(1.2)), (ucx_tcp, AtMost(0.65)), (ping, Below), (floor(Xdp), Tail)],
    );
    add(
        "lat-udp",
        latency(Udp),
        &[(floor(Udp), AtMost(1.15)), (ucx_tcp, Below), (tcp, Below), (floor(Udp), Tail)],
    );
    add("lat-shm", latency(Shm), &[(floor(Shm), AtMost(2.0)), (ucx_shm, AtMost(1.0)), (floor(Shm), Tail)]);
    for size in [1500, 2500, 3500] {
        add(
            "bw-udp",
            bandwidth(Udp, size),
            &[(floor(Udp), AtLeast(0.5)), (iperf3, AtLeast(10.0)), (ucx_tcp, AtLeast(4.0))],
        );
    }
    for size in [1500, 2500, 3400] {
        add("bw-xdp", bandwidth(Xdp, size), &[(floor(Xdp), AtLeast(0.75))]);
    }
    for op in [Operation::Send, Operation::Write, Operation::Read] {
        let rivals = [(floor(Udp), AtLeast(0.5)), (iperf3, AtLeast(1.0)), (ucx_tcp, AtLeast(1.5))];
        add("large-udp", Trial { op, ..bandwidth(Udp, KIB_64) }, &rivals);
    }
    for (size, bound) in [(1500, AtLeast(1.0)), (KIB_64, Bound::None)] {
        add("mtu1500-udp", Trial { mtu: 1500, ..bandwidth(Udp, size) }, &[(iperf3, bound)]);
    }
    add("rate-udp", bandwidth(Udp, 64), &[(floor(Udp), AtLeast(0.3)), (ucx_tcp, AtLeast(20.0))]);
    for size in [64, 1500, KIB_64] {
        add("bw-shm", bandwidth(Shm, size), &[(ucx_shm, AtLeast(1.0))]);
    }
    for link in [Xdp, Udp, Shm] {
        add("c-latency", Trial::latency(from_c(link), 64), &[(Contender::Adverb(link), AtMost(1.05))]);
    }
    for link in [Xdp, Udp, Shm] {
        add("c-bandwidth", Trial::bandwidth(from_c(link), 1500), &[(Contender::Adverb(link), AtLeast(0.95))]);
    }
    goals
}

#[cfg(test)]
mod tests {
    use super::Bound;

    #[test]
    fn a_bound_is_met_only_on_its_right_side() {
        let verdicts = |bound: Bound, rival| [1.9, 2.1, 3.1].map(|ours| bound.is_met(ours, rival).unwrap());
        assert_eq!(verdicts(Bound::AtMost(2.0), 1.0), [true, false, false]);
        assert_eq!(verdicts(Bound::AtLeast(0.5), 6.0), [false, false, true]);
        assert_eq!(verdicts(Bound::Below, 2.1), [true, false, false]);
        assert_eq!(verdicts(Bound::Tail, 1.2), [true, false, false]);
        assert_eq!(verdicts(Bound::Tail, 3.0), [true, true, false]);
    }
}
