//! Who is measured at what.

use crate::driver::Test;
use crate::study::{Contender, Link, Tool, Trial, Waiting};

pub const SMALL: u32 = 64;
/// iperf3's own size of a write, at which TCP does its best.
pub const LARGE: u32 = 128 << 10;
/// The sizes of the headline bandwidths.
pub const SIZES: [u32; 4] = [1500, 2500, 3500, LARGE];
const LATENCY_SWEEP: [u32; 4] = [512, 4 << 10, 16 << 10, 64 << 10];
const BANDWIDTH_SWEEP: [u32; 3] = [512, 16 << 10, 1 << 20];
const STANDARD_MTU: u32 = 1500;

/// What `--skip` can leave out.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    Latency,
    Bandwidth,
    /// The sizes beyond the headline ones
    Sweeps,
    /// Several queue pairs and TCP connections
    Streams,
    /// The second run, at MTU 1500
    Mtu,
    /// ping, iperf3, UCX and perftest
    Tools,
    /// UCX alone
    Ucx,
    Xskrtt,
    Capture,
}

pub struct Programme<'a> {
    pub links: &'a [Link],
    pub streams: u32,
    pub skip: &'a [Part],
    /// The MTU is ours to change.
    pub has_veth: bool,
}

impl Programme<'_> {
    pub fn has(&self, part: Part) -> bool {
        !self.skip.contains(&part)
    }

    /// Rivals at the same work stand next to each other, and so run within moments of each other.
    pub fn trials(&self) -> Vec<Trial> {
        use Contender::{Icmp, Tcp, Udp};
        use Waiting::{Sleeping, Spinning};
        let [ping, iperf3, ucx_tcp, ucx_shm, perftest] =
            [Tool::Ping, Tool::Iperf3, Tool::UcxTcp, Tool::UcxShm, Tool::Perftest].map(Contender::Tool);
        let (latency, bandwidth, tcp) = (Trial::latency(Icmp, 0), Trial::bandwidth(Icmp, 0), Tcp(Sleeping));

        let mut trials = Vec::new();
        let mut add = |wanted: bool, work: Trial, sizes: &[u32], rivals: &[Contender]| {
            for &size in sizes.iter().filter(|_| wanted) {
                let contenders =
                    self.links.iter().map(|&link| Contender::Adverb(link)).chain(rivals.iter().copied());
                trials.extend(contenders.map(|contender| Trial { contender, size, ..work }));
            }
        };
        let sockets = [Icmp, Tcp(Sleeping), Tcp(Spinning), Udp(Sleeping), Udp(Spinning)];
        add(true, latency, &[SMALL], &[&sockets[..], &[ping, ucx_tcp, ucx_shm, perftest]].concat());
        add(self.has(Part::Sweeps), Trial { sweep: true, ..latency }, &LATENCY_SWEEP, &[Tcp(Spinning)]);
        add(true, bandwidth, &SIZES, &[tcp, iperf3, ucx_tcp, ucx_shm, perftest]);
        add(true, Trial { sweep: true, ..bandwidth }, &[SMALL], &[tcp]);
        add(self.has(Part::Sweeps), Trial { sweep: true, ..bandwidth }, &BANDWIDTH_SWEEP, &[tcp]);
        let several = Trial { streams: self.streams, ..bandwidth };
        add(self.has(Part::Streams), several, &[SIZES[0], LARGE], &[tcp, iperf3]);
        add(
            self.has_veth && self.has(Part::Mtu),
            Trial { mtu: STANDARD_MTU, ..bandwidth },
            &SIZES,
            &[tcp, iperf3],
        );
        trials.retain(|trial| self.wants(trial));
        trials
    }

    fn wants(&self, trial: &Trial) -> bool {
        let contender = match trial.contender {
            Contender::Tool(Tool::Perftest) => self.has(Part::Tools) && self.links.contains(&Link::Verbs),
            Contender::Tool(Tool::UcxShm) if !self.links.contains(&Link::Shm) => false,
            Contender::Tool(Tool::UcxTcp | Tool::UcxShm) => self.has(Part::Tools) && self.has(Part::Ucx),
            Contender::Tool(_) => self.has(Part::Tools),
            other => other.uses_network() || trial.mtu != STANDARD_MTU,
        };
        contender && self.has(if trial.test == Test::Latency { Part::Latency } else { Part::Bandwidth })
    }
}
