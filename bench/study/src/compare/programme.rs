//! Who is measured at what.

use adverb_harness::driver::{Operation, Sizes, Test, device_name};

use crate::runner::{Contender, Link, Setup, Tool, Trial, Waiting};

pub const SMALL: u32 = 64;
/// iperf3's own size of a write, at which TCP does its best.
pub const LARGE: u32 = 128 << 10;
/// Sizes as programs send them.
pub const MIXED: Sizes = Sizes { smallest: 64, largest: 8 << 10 };
/// The single sizes of the headline bandwidths.
pub const SIZES: [u32; 4] = [1500, 2500, 3500, LARGE];
const LATENCY_SWEEP: [u32; 4] = [512, 4 << 10, 16 << 10, 64 << 10];
const BANDWIDTH_SWEEP: [u32; 3] = [512, 16 << 10, 1 << 20];

/// What `--skip` can leave out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    Latency,
    Bandwidth,
    /// The sizes beyond the headline ones
    Sweeps,
    /// Several queue pairs and TCP connections
    Streams,
    /// WRITE, READ, and an adverb that sleeps or keeps to RoCEv2
    Variants,
    /// The second run, at MTU 9000
    Mtu,
    /// ping, iperf3, UCX and perftest
    Tools,
    /// UCX alone
    Ucx,
    Xskrtt,
    Capture,
}

pub struct Programme<'a> {
    pub setup: &'a Setup,
    pub links: &'a [Link],
    pub streams: u32,
    pub skip: &'a [Part],
}

impl Programme<'_> {
    pub fn has(&self, part: Part) -> bool {
        !self.skip.contains(&part)
    }

    /// Rivals at the same work stand next to each other, and so run within moments of each other.
    ///
    /// On a veth pair of our own the MTU is ours to change.
    pub fn trials(&self, has_veth: bool) -> Vec<Trial> {
        use Contender::{Icmp, Tcp, Udp};
        use Waiting::{Sleeping, Spinning};
        let [ping, iperf3, ucx_tcp, ucx_shm, perftest] =
            [Tool::Ping, Tool::Iperf3, Tool::UcxTcp, Tool::UcxShm, Tool::Perftest].map(Contender::Tool);
        let (latency, bandwidth, tcp) = (Trial::latency(Icmp, 0), Trial::bandwidth(Icmp, 0), Tcp(Sleeping));

        let mut trials = Vec::new();
        let mut add = |wanted: bool, work: Trial, sizes: &[Sizes], rivals: &[Contender]| {
            for work in sizes.iter().filter(|_| wanted).map(|&sizes| work.with_sizes(sizes)) {
                trials.extend(self.links.iter().flat_map(|&link| self.ours(link, work)));
                trials.extend(rivals.iter().map(|&contender| work.for_rival(contender)));
            }
        };
        let (small, headline) = ([SMALL.into()], SIZES.map(Sizes::from));
        let sockets = [Icmp, Tcp(Sleeping), Tcp(Spinning), Udp(Sleeping), Udp(Spinning)];
        add(true, latency, &small, &[&sockets[..], &[ping, ucx_tcp, ucx_shm, perftest]].concat());
        let sweeps = self.has(Part::Sweeps);
        add(sweeps, Trial { sweep: true, ..latency }, &LATENCY_SWEEP.map(Sizes::from), &[Tcp(Spinning)]);
        add(true, bandwidth, &[MIXED], &[tcp]);
        add(true, bandwidth, &headline, &[tcp, iperf3, ucx_tcp, ucx_shm, perftest]);
        add(true, Trial { sweep: true, ..bandwidth }, &small, &[tcp]);
        add(sweeps, Trial { sweep: true, ..bandwidth }, &BANDWIDTH_SWEEP.map(Sizes::from), &[tcp]);
        let several = Trial { streams: self.streams, ..bandwidth };
        add(self.has(Part::Streams), several, &[SIZES[0].into(), LARGE.into()], &[tcp, iperf3]);
        let (jumbo, has_jumbo) =
            (Trial { mtu: Trial::JUMBO_MTU, ..bandwidth }, has_veth && self.has(Part::Mtu));
        add(has_jumbo, jumbo, &[MIXED], &[tcp]);
        add(has_jumbo, jumbo, &headline, &[tcp, iperf3]);
        trials.retain(|trial| self.wants(trial));
        trials
    }

    /// One kind of device at `work`: as it is by default, and for the headline in other ways too.
    fn ours(&self, link: Link, work: Trial) -> Vec<Trial> {
        let plain = Trial { contender: Contender::Adverb(link), ..work };
        let is_headline = self.has(Part::Variants) && !work.sweep && work.streams == 1;
        let may_choose_wire = device_name::option(self.setup.options(link), "wire").is_none();
        let has_wires = is_headline && matches!(link, Link::Udp | Link::Xdp) && may_choose_wire;
        // On every software device they would double the study's time, and tell little more.
        let has_operations = is_headline
            && (link == self.links[0] || link == Link::Verbs)
            && work.mtu == Trial::STANDARD_MTU
            && !SIZES[1..3].contains(&work.size);
        let variants = [
            (true, plain),
            (has_wires, Trial { roce: true, ..plain }),
            (has_operations, Trial { op: Operation::Write, ..plain }),
            (has_operations, Trial { op: Operation::Read, ..plain }),
            (has_operations, Trial { sleeps: true, ..plain }),
        ];
        variants.into_iter().filter(|(wanted, _)| *wanted).map(|(_, trial)| trial).collect()
    }

    fn wants(&self, trial: &Trial) -> bool {
        let contender = match trial.contender {
            Contender::Tool(Tool::Perftest) => self.has(Part::Tools) && self.links.contains(&Link::Verbs),
            Contender::Tool(Tool::UcxShm) if !self.links.contains(&Link::Shm) => false,
            Contender::Tool(Tool::UcxTcp | Tool::UcxShm) => self.has(Part::Tools) && self.has(Part::Ucx),
            Contender::Tool(_) => self.has(Part::Tools),
            other => other.uses_network() || trial.mtu == Trial::STANDARD_MTU,
        };
        contender && self.has(if trial.test == Test::Latency { Part::Latency } else { Part::Bandwidth })
    }
}
