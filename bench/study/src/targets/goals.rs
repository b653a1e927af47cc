//! The targets themselves.

use std::fmt;

use adverb_harness::driver::{Operation, Sizes, Test};
use adverb_harness::results::Measurement;
use adverb_page::units;

use self::Bound::{AtLeast, AtMost, Below, Tail};
use crate::runner::Link::{Shm, Udp, Xdp};
use crate::runner::{Contender, Link, MpiStep, MpiTransport, Network, Tool, Trial, Waiting};

const KIB_64: u32 = 64 << 10;
/// The floors have no messages, only packets, and these are the largest at MTU 1500 and 9000.
const STANDARD_PACKET: u32 = 1456;
const JUMBO_PACKET: u32 = 4096;
/// iperf3's own size of a write, at which TCP does its best.
const LARGE_WRITE: u32 = 128 << 10;
const MIXED: Sizes = Sizes { smallest: 64, largest: 8 << 10 };
/// Up to this size, messages a second are compared, and not bits.
const SMALL: u32 = 256;
const OPERATIONS: [Operation; 3] = [Operation::Send, Operation::Write, Operation::Read];
const IPERF3: Contender = Contender::Tool(Tool::Iperf3);
const TCP: Contender = Contender::Tcp(Waiting::Sleeping);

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
            _ if self.is_rate() => result.messages_per_s,
            _ => result.headline(),
        }
    }

    pub fn is_rate(&self) -> bool {
        self.ours.test == Test::Bandwidth && self.ours.size <= SMALL
    }

    /// With its size, where that differs from ours.
    pub fn rival_name(&self) -> String {
        match self.rival.sizes() == self.ours.sizes() {
            true => self.rival.name(),
            false => format!("{} ({})", self.rival.name(), units::size(self.rival.size.into())),
        }
    }

    pub fn work(&self) -> String {
        if self.bound == Bound::Tail { "99th percentile".into() } else { self.ours.work() }
    }
}

/// The headline comes first: mixed sizes and MPI, at MTU 1500.
pub fn all() -> Vec<Goal> {
    let mut goals = Goals(Vec::new());
    goals.streams();
    goals.mpi();
    goals.one_sided_and_large();
    goals.latency();
    goals.segmented();
    goals.impaired();
    goals.jumbo_frames();
    goals.shared_memory();
    goals.perftest();
    goals.c();
    goals.0
}

fn floor(link: Link) -> Contender {
    Contender::Tool(Tool::Floor(link))
}

fn mpi(transport: MpiTransport, step: MpiStep) -> Contender {
    Contender::Tool(Tool::Mpi(transport, step))
}

fn stream(sizes: Sizes) -> Trial {
    Trial::bandwidth(Contender::Tool(Tool::Stream(Udp)), 0).with_sizes(sizes)
}

fn bandwidth(link: Link, op: Operation, size: u32) -> Trial {
    Trial { op, ..Trial::bandwidth(Contender::Adverb(link), size) }
}

struct Goals(Vec<Goal>);

impl Goals {
    /// Against rivals at the same work.
    fn add(&mut self, row: &'static str, ours: Trial, rivals: &[(Contender, Bound)]) {
        self.0.extend(rivals.iter().map(|&(rival, bound)| Goal {
            row,
            ours,
            rival: ours.for_rival(rival),
            bound,
        }));
    }

    /// Against a rival at a size of its own.
    fn add_sized(&mut self, row: &'static str, ours: Trial, rival: Contender, size: u32, bound: Bound) {
        self.0.push(Goal { row, ours, rival: ours.for_rival(rival).with_sizes(size.into()), bound });
    }

    fn streams(&mut self) {
        for sizes in [MIXED, 1500.into()] {
            self.add_sized("headline-mixed", stream(sizes), floor(Udp), STANDARD_PACKET, AtLeast(0.35));
            self.add("headline-mixed", stream(sizes), &[(TCP, Bound::None)]);
        }
        let small = stream(Sizes { smallest: 32, largest: SMALL });
        self.add_sized("headline-mixed", small, floor(Udp), 64, AtLeast(0.4));
        // Just past one packet of each wire, past one batch, and wide mixes.
        let singles = [1024, 1025, 2049, 4097, 9000, KIB_64 + 1].map(Sizes::from);
        let mixes = [2 << 10, KIB_64].map(|largest| Sizes { smallest: 1 << 10, largest });
        for sizes in singles.into_iter().chain(mixes) {
            self.add_sized("sizes", stream(sizes), floor(Udp), STANDARD_PACKET, AtLeast(0.3));
        }
    }

    fn mpi(&mut self) {
        use MpiStep::{Allreduce, Exchange, PingPong, Put};
        // Against the faster of the two TCP transports is against both.
        let works = [
            (PingPong, 64, AtMost(1.0), AtMost(1.0)),
            (PingPong, 3500, AtMost(1.0), AtMost(1.0)),
            (Allreduce, 8, AtMost(1.0), AtMost(1.0)),
            (Put, 3500, AtMost(1.0), AtMost(1.0)),
            (Exchange, 4096, AtMost(0.5), AtMost(0.5)),
            (PingPong, 1 << 20, Bound::None, AtMost(1.2)),
            (Allreduce, 256 << 10, Bound::None, AtMost(1.2)),
        ];
        for (step, size, against_tcp, against_ucx) in works {
            let [ours, tcp, ucx] = [MpiTransport::Adverb, MpiTransport::Tcp, MpiTransport::UcxTcp]
                .map(|transport| mpi(transport, step));
            self.add("headline-mpi", Trial::latency(ours, size), &[(tcp, against_tcp), (ucx, against_ucx)]);
        }
        for (step, size, ..) in works {
            let [ours, ucx] =
                [MpiTransport::LocalAdverb, MpiTransport::UcxShm].map(|transport| mpi(transport, step));
            self.add("mpi-shm", Trial::latency(ours, size), &[(ucx, AtMost(1.5))]);
        }
        for size in [8, 4 << 10, 256 << 10] {
            let [ours, tcp] = [MpiTransport::LocalAdverb, MpiTransport::LocalTcp]
                .map(|transport| mpi(transport, MpiStep::AllToAll));
            self.add("mpi-alltoall", Trial::latency(ours, size), &[(tcp, AtMost(1.0))]);
        }
    }

    fn one_sided_and_large(&mut self) {
        let write = bandwidth(Udp, Operation::Write, 4 << 10);
        self.add_sized("write", write, floor(Udp), STANDARD_PACKET, AtLeast(0.35));
        for op in OPERATIONS {
            self.add_sized("large", bandwidth(Udp, op, KIB_64), IPERF3, LARGE_WRITE, AtLeast(1.0));
        }
    }

    fn latency(&mut self) {
        let [ping, ucx_tcp, ucx_shm] = [Tool::Ping, Tool::UcxTcp, Tool::UcxShm].map(Contender::Tool);
        let [udp, xdp, shm] = [Udp, Xdp, Shm].map(|link| Trial::latency(Contender::Adverb(link), 64));
        let tcp = Contender::Tcp(Waiting::Spinning);
        self.add(
            "lat-udp",
            udp,
            &[(tcp, AtMost(1.0)), (floor(Udp), AtMost(1.0)), (ucx_tcp, Below), (floor(Udp), Tail)],
        );
        self.add(
            "lat-xdp",
            xdp,
            &[(floor(Xdp), AtMost(1.15)), (ucx_tcp, AtMost(0.65)), (ping, Below), (floor(Xdp), Tail)],
        );
        self.add("lat-shm", shm, &[(floor(Shm), AtMost(2.0)), (ucx_shm, AtMost(1.0)), (floor(Shm), Tail)]);
    }

    /// veth flatters batches, so the bandwidths are also shown without its help.
    fn segmented(&mut self) {
        let segmented = |trial| Trial { network: Network::Segmented, ..trial };
        for ours in
            [stream(MIXED), stream(1500.into()), bandwidth(Udp, Operation::Write, 4 << 10)].map(segmented)
        {
            self.add_sized("segmented", ours, floor(Udp), STANDARD_PACKET, Bound::None);
            self.add("segmented", ours, &[(TCP, Bound::None)]);
        }
        for op in OPERATIONS {
            self.add_sized(
                "segmented",
                segmented(bandwidth(Udp, op, KIB_64)),
                IPERF3,
                LARGE_WRITE,
                Bound::None,
            );
        }
    }

    fn impaired(&mut self) {
        let write = |network| Trial { network, ..bandwidth(Udp, Operation::Write, KIB_64) };
        // The rule stays in place at 0%, so that it costs the same in both figures.
        for (percent, bound) in [(1, AtLeast(0.8)), (5, AtLeast(0.5))] {
            self.0.push(Goal {
                row: "loss",
                ours: write(Network::Lossy(percent)),
                rival: write(Network::Lossy(0)),
                bound,
            });
        }
        // Both sides sleep, as TCP's do, which leaves the relay a core.
        for (row, network) in [("relay-long", Network::Long), ("relay-late", Network::Reordering)] {
            self.add(row, Trial { sleeps: true, ..write(network) }, &[(TCP, AtLeast(0.9))]);
        }
    }

    fn jumbo_frames(&mut self) {
        let ucx_tcp = Contender::Tool(Tool::UcxTcp);
        let jumbo = |link, op, size| Trial { mtu: Trial::JUMBO_MTU, ..bandwidth(link, op, size) };
        for size in [1500, 2500, 3500] {
            let rivals = [(floor(Udp), AtLeast(0.5)), (IPERF3, AtLeast(10.0)), (ucx_tcp, AtLeast(4.0))];
            self.add("jumbo-udp", jumbo(Udp, Operation::Send, size), &rivals);
        }
        for ours in OPERATIONS.map(|op| jumbo(Udp, op, KIB_64)) {
            self.add_sized("jumbo-udp", ours, floor(Udp), JUMBO_PACKET, AtLeast(0.5));
            self.add("jumbo-udp", ours, &[(IPERF3, AtLeast(1.0)), (ucx_tcp, AtLeast(1.5))]);
        }
        self.add(
            "jumbo-udp",
            jumbo(Udp, Operation::Send, 64),
            &[(floor(Udp), AtLeast(0.3)), (ucx_tcp, AtLeast(20.0))],
        );
        for size in [1500, 2500, 3400] {
            self.add("jumbo-xdp", jumbo(Xdp, Operation::Send, size), &[(floor(Xdp), AtLeast(0.75))]);
        }
    }

    fn shared_memory(&mut self) {
        for size in [64, 256, 1500, 4 << 10, 16 << 10, KIB_64, 256 << 10, 1 << 20] {
            self.add(
                "bw-shm",
                bandwidth(Shm, Operation::Send, size),
                &[(Contender::Tool(Tool::UcxShm), AtLeast(1.0))],
            );
        }
    }

    /// The target of a WRITE or READ makes no calls, so its progress thread has to answer.
    fn perftest(&mut self) {
        let on = |link| Contender::Tool(Tool::DropIn(link));
        for (link, bound) in [(Udp, AtMost(2.5)), (Shm, AtMost(0.5))] {
            for op in [Operation::Write, Operation::Read] {
                self.add("perftest-lat", Trial { op, ..Trial::latency(on(link), 64) }, &[(on(Udp), bound)]);
            }
        }
        self.add("perftest-bw", Trial::bandwidth(on(Udp), 64), &[(Contender::Adverb(Udp), AtLeast(0.8))]);
    }

    fn c(&mut self) {
        for link in [Xdp, Udp, Shm] {
            let (from_c, from_rust) = (Contender::Tool(Tool::C(link)), Contender::Adverb(link));
            self.add("c-latency", Trial::latency(from_c, 64), &[(from_rust, AtMost(1.05))]);
            self.add("c-bandwidth", Trial::bandwidth(from_c, 1500), &[(from_rust, AtLeast(0.95))]);
        }
    }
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
