//! One contender at one piece of work.

use std::fmt;

use adverb_harness::driver::{Operation, Sizes, Test, within};
use adverb_harness::results::{Measurement, sizes_in_words};
use adverb_harness::usage::Usage;
use adverb_page::join;
use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// A kind of adverb device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Link {
    Udp,
    Xdp,
    Shm,
    Verbs,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// How a socket's owner waits for a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Waiting {
    Sleeping,
    Spinning,
}

/// Another program. A server starts only these, and takes only numbers from its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tool {
    Ping,
    Iperf3,
    UcxTcp,
    UcxShm,
    Perftest,
    /// perftest, with its own defaults, on the drop-in.
    DropIn(Link),
    /// bench/programs/floor.c.
    Floor(Link),
    /// bench/programs/stream.c.
    Stream(Link),
    /// bench/programs/mpi-work.c.
    Mpi(MpiTransport, MpiStep),
    /// The drivers in c-examples.
    C(Link),
    Xskrtt,
}

/// What Open MPI runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MpiTransport {
    /// UCX, on the drop-in.
    Adverb,
    /// Its own TCP transport.
    Tcp,
    UcxTcp,
    /// UCX, on the drop-in's default device, with all ranks on one host.
    LocalAdverb,
    LocalTcp,
    UcxShm,
}

impl MpiTransport {
    pub fn is_on_one_host(self) -> bool {
        matches!(self, Self::LocalAdverb | Self::LocalTcp | Self::UcxShm)
    }

    pub fn is_adverb(self) -> bool {
        matches!(self, Self::Adverb | Self::LocalAdverb)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MpiStep {
    PingPong,
    Exchange,
    Allreduce,
    Put,
    AllToAll,
}

impl MpiStep {
    pub fn ranks(self) -> u32 {
        if self == Self::AllToAll { 32 } else { 2 }
    }
}

impl fmt::Display for MpiStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PingPong => "ping-pong",
            Self::Exchange => "exchange",
            Self::Allreduce => "allreduce",
            Self::Put => "put",
            Self::AllToAll => "all-to-all",
        })
    }
}

/// What lies between two namespaces of our own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Network {
    /// A veth pair, which carries a whole batch as one packet.
    #[default]
    Veth,
    /// The same, with each batch cut into packets first.
    Segmented,
    /// Segmented, and losing this percentage each way.
    Lossy(u8),
    /// 400 Mbit/s with a round trip of 80 ms.
    Long,
    /// 400 Mbit/s with a round trip of 1 ms, and 1% of the packets 0.1 ms late.
    Reordering,
}

impl Network {
    fn in_words(self) -> String {
        match self {
            Self::Veth => String::new(),
            Self::Segmented => "segmented".into(),
            Self::Lossy(percent) => format!("{percent}% loss"),
            Self::Long => "400 Mbit/s, 80 ms".into(),
            Self::Reordering => "400 Mbit/s, 1 ms, 1% late".into(),
        }
    }

    /// The shortest run in which a congestion window settles.
    pub fn least_seconds(self) -> f64 {
        match self {
            Self::Long => 10.0,
            Self::Reordering => 2.0,
            _ => 0.0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contender {
    Adverb(Link),
    Icmp,
    Tcp(Waiting),
    Udp(Waiting),
    Tool(Tool),
}

impl Contender {
    /// The kind of device that it needs on both sides.
    pub fn link(self) -> Option<Link> {
        match self {
            Self::Adverb(link) | Self::Tool(Tool::C(link) | Tool::Stream(link) | Tool::DropIn(link)) => {
                Some(link)
            }
            Self::Tool(Tool::Perftest) => Some(Link::Verbs),
            Self::Tool(Tool::Xskrtt) => Some(Link::Xdp),
            _ => None,
        }
    }

    pub fn uses_network(self) -> bool {
        match self {
            Self::Tool(Tool::UcxShm | Tool::Floor(Link::Shm)) => false,
            Self::Tool(Tool::Mpi(transport, _)) => !transport.is_on_one_host(),
            _ => self.link() != Some(Link::Shm),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    pub contender: Contender,
    pub test: Test,
    pub op: Operation,
    /// The size of every message, or the largest of a mix.
    pub size: u32,
    /// The smallest of a mix.
    pub smallest: Option<u32>,
    /// adverb sleeps on completion events.
    #[serde(default)]
    pub sleeps: bool,
    /// adverb keeps to standard RoCEv2.
    #[serde(default)]
    pub roce: bool,
    /// Queue pairs or TCP connections.
    pub streams: u32,
    /// The MTU to give a veth pair of our own.
    pub mtu: u32,
    #[serde(default)]
    pub network: Network,
    /// Belongs to a sweep of sizes only.
    pub sweep: bool,
}

/// How often each trial runs, and for how long.
#[derive(Clone, Copy)]
pub struct Pace {
    pub repeats: u32,
    pub seconds: f64,
}

impl Pace {
    pub fn new(repeats: u32, seconds: f64) -> Result<Self> {
        within("the number of repeats (--repeats)", repeats, 1, 1000)
            .and(within("the duration in seconds (-D)", seconds, 0.001, Length::MAX_SECONDS))
            .map_err(|error| Usage(error.to_string()))?;
        Ok(Self { repeats, seconds })
    }
}

/// How long one run of a trial goes on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Length {
    pub seconds: f64,
    /// The messages that should take so long, for tools that know only counts.
    pub count: u64,
}

impl Length {
    const WARMUP_SHARE: f64 = 0.2;
    const MAX_SECONDS: f64 = 600.0;
    pub const MAX_COUNT: u64 = 1_000_000_000;

    pub fn warmup_seconds(self) -> f64 {
        self.seconds * Self::WARMUP_SHARE
    }

    pub fn warmup_count(self) -> u64 {
        (self.count as f64 * Self::WARMUP_SHARE).ceil() as u64
    }
}

impl Trial {
    pub const STANDARD_MTU: u32 = 1500;
    pub const JUMBO_MTU: u32 = 9000;
    pub const MAX_STREAMS: u32 = 128;

    pub fn latency(contender: Contender, size: u32) -> Self {
        let (test, op) = (Test::Latency, Operation::Send);
        let (mtu, network) = (Self::STANDARD_MTU, Network::Veth);
        Self {
            contender,
            test,
            op,
            size,
            smallest: None,
            sleeps: false,
            roce: false,
            streams: 1,
            mtu,
            network,
            sweep: false,
        }
    }

    pub fn bandwidth(contender: Contender, size: u32) -> Self {
        Self { test: Test::Bandwidth, ..Self::latency(contender, size) }
    }

    pub fn with_sizes(self, sizes: Sizes) -> Self {
        Self { size: sizes.largest, smallest: sizes.range().map(|_| sizes.smallest), ..self }
    }

    pub fn sizes(&self) -> Sizes {
        Sizes { smallest: self.smallest.unwrap_or(self.size), largest: self.size }
    }

    /// The same work for another contender, without what only adverb can vary.
    pub fn for_rival(self, contender: Contender) -> Self {
        Self { contender, op: Operation::Send, sleeps: false, roce: false, ..self }
    }

    /// `adverb udp WRITE`, `TCP spinning`, `iperf3, segmented`.
    pub fn name(&self) -> String {
        let waiting = |waiting: Waiting| format!("{waiting:?}").to_lowercase();
        let contender = match self.contender {
            Contender::Adverb(link) => {
                let op = if self.op == Operation::Send { String::new() } else { format!(" {}", self.op) };
                let sleeps = if self.sleeps { " sleeping" } else { "" };
                format!("adverb {link}{op}{sleeps}{}", if self.roce { " wire=roce" } else { "" })
            }
            Contender::Icmp => "ICMP echo".into(),
            Contender::Tcp(_) if self.test == Test::Bandwidth => "TCP".into(),
            Contender::Tcp(how) => format!("TCP {}", waiting(how)),
            Contender::Udp(how) => format!("UDP {}", waiting(how)),
            Contender::Tool(Tool::UcxTcp) => "UCX over TCP".into(),
            Contender::Tool(Tool::UcxShm) => "UCX over shm".into(),
            Contender::Tool(Tool::Floor(link)) => format!("floor {link}"),
            Contender::Tool(Tool::Stream(link)) => format!("stream.c on {link}"),
            Contender::Tool(Tool::Mpi(transport, _)) => match transport {
                MpiTransport::Adverb => "Open MPI on adverb",
                MpiTransport::Tcp => "Open MPI on TCP",
                MpiTransport::UcxTcp => "Open MPI on UCX's TCP",
                MpiTransport::LocalAdverb => "Open MPI on adverb, one host",
                MpiTransport::LocalTcp => "Open MPI on TCP, one host",
                MpiTransport::UcxShm => "Open MPI on UCX's shm",
            }
            .into(),
            Contender::Tool(Tool::DropIn(link)) => format!("{} on {link}", self.perftest()),
            Contender::Tool(Tool::C(link)) => format!("adverb {link} from C"),
            Contender::Tool(tool) => format!("{tool:?}").to_lowercase(),
        };
        join([contender, self.network.in_words()])
    }

    /// The program of perftest's that does this work.
    pub fn perftest(&self) -> String {
        format!("ib_{}_{}", self.op.keyword(), if self.test == Test::Latency { "lat" } else { "bw" })
    }

    /// `64 B round trip`, `1500 B at MTU 9000`.
    pub fn work(&self) -> String {
        let size = sizes_in_words(self.size.into(), self.sizes().range());
        let work = match (self.contender, self.test) {
            (Contender::Tool(Tool::Mpi(_, step)), _) => match step.ranks() {
                2 => format!("{size} {step}"),
                ranks => format!("{size} {step} of {ranks} ranks"),
            },
            (_, Test::Latency) => format!("{size} round trip"),
            _ if self.streams > 1 => format!("{size} on {} streams", self.streams),
            _ => size,
        };
        match self.mtu {
            Self::JUMBO_MTU if self.contender.uses_network() => format!("{work} at MTU {}", self.mtu),
            _ => work,
        }
    }

    /// Adds to `figures` what they are of.
    pub fn label(&self, figures: Measurement) -> Measurement {
        let (family, op) = match self.contender {
            Contender::Adverb(_) | Contender::Tool(Tool::C(_) | Tool::Stream(_) | Tool::DropIn(_)) => {
                ("adverb", self.op.keyword())
            }
            Contender::Tool(Tool::Mpi(transport, step)) if transport.is_adverb() => {
                ("adverb", step.to_string())
            }
            Contender::Tool(Tool::Mpi(_, step)) => ("tool", step.to_string()),
            Contender::Tool(Tool::Floor(_)) => ("floor", String::new()),
            Contender::Tool(_) => ("tool", String::new()),
            _ => ("socket", String::new()),
        };
        let (size, size_range) = (self.sizes().mean(), self.sizes().range());
        let (streams, sweep) = (self.streams, self.sweep);
        Measurement {
            name: self.name(),
            family: family.into(),
            op,
            size,
            size_range,
            streams,
            sweep,
            ..figures
        }
    }

    /// The limits that a server holds its client to.
    pub fn validate(&self, length: Length) -> Result<()> {
        within("the size", self.size, 8, 16 << 20)?;
        within("the smallest size", self.sizes().smallest, 8, self.size)?;
        within("the number of streams", self.streams, 1, Self::MAX_STREAMS)?;
        within("the duration in seconds", length.seconds, 0.001, Length::MAX_SECONDS)?;
        within("the number of messages", length.count, 1, Length::MAX_COUNT)
    }
}
