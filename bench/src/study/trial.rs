//! One contender at one piece of work.

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::driver::{Operation, Test, within};
use crate::page::units;
use crate::results::Measurement;
use crate::usage::Usage;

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
    /// bench/floor.c.
    Floor(Link),
    /// The drivers in c-examples.
    C(Link),
    Xskrtt,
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
            Self::Adverb(link) | Self::Tool(Tool::C(link)) => Some(link),
            Self::Tool(Tool::Perftest) => Some(Link::Verbs),
            Self::Tool(Tool::Xskrtt) => Some(Link::Xdp),
            _ => None,
        }
    }

    pub fn uses_network(self) -> bool {
        self.link() != Some(Link::Shm) && !matches!(self, Self::Tool(Tool::UcxShm | Tool::Floor(Link::Shm)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    pub contender: Contender,
    pub test: Test,
    pub op: Operation,
    pub size: u32,
    /// Queue pairs or TCP connections.
    pub streams: u32,
    /// The MTU to give a veth pair of our own.
    pub mtu: u32,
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
    pub const JUMBO_MTU: u32 = 9000;
    pub const MAX_STREAMS: u32 = 128;

    pub fn latency(contender: Contender, size: u32) -> Self {
        let (test, op) = (Test::Latency, Operation::Send);
        Self { contender, test, op, size, streams: 1, mtu: Self::JUMBO_MTU, sweep: false }
    }

    pub fn bandwidth(contender: Contender, size: u32) -> Self {
        Self { test: Test::Bandwidth, ..Self::latency(contender, size) }
    }

    pub fn name(&self) -> String {
        let waiting = |waiting: Waiting| format!("{waiting:?}").to_lowercase();
        match self.contender {
            Contender::Adverb(link) if self.op == Operation::Send => format!("adverb {link}"),
            Contender::Adverb(link) => format!("adverb {link} {}", self.op),
            Contender::Icmp => "ICMP echo".into(),
            Contender::Tcp(_) if self.test == Test::Bandwidth => "TCP".into(),
            Contender::Tcp(how) => format!("TCP {}", waiting(how)),
            Contender::Udp(how) => format!("UDP {}", waiting(how)),
            Contender::Tool(Tool::UcxTcp) => "UCX over TCP".into(),
            Contender::Tool(Tool::UcxShm) => "UCX over shm".into(),
            Contender::Tool(Tool::Floor(link)) => format!("floor {link}"),
            Contender::Tool(Tool::C(link)) => format!("adverb {link} from C"),
            Contender::Tool(tool) => format!("{tool:?}").to_lowercase(),
        }
    }

    /// `64 B round trip`, `1500 B at MTU 1500`.
    pub fn work(&self) -> String {
        let size = units::size(self.size.into());
        match self.test {
            Test::Latency => format!("{size} round trip"),
            _ if self.streams > 1 => format!("{size} on {} streams", self.streams),
            _ if self.mtu != Self::JUMBO_MTU => format!("{size} at MTU {}", self.mtu),
            _ => size,
        }
    }

    /// Adds to `figures` what they are of.
    pub fn label(&self, figures: Measurement) -> Measurement {
        let family = match self.contender {
            Contender::Adverb(_) | Contender::Tool(Tool::C(_)) => "adverb",
            Contender::Tool(Tool::Floor(_)) => "floor",
            Contender::Tool(_) => "tool",
            _ => "socket",
        };
        let (size, streams, sweep) = (self.size.into(), self.streams, self.sweep);
        Measurement { name: self.name(), family: family.into(), size, streams, sweep, ..figures }
    }

    /// The limits that a server holds its client to.
    pub fn validate(&self, length: Length) -> Result<()> {
        within("the size", self.size, 16, 16 << 20)?;
        within("the number of streams", self.streams, 1, Self::MAX_STREAMS)?;
        within("the duration in seconds", length.seconds, 0.001, Length::MAX_SECONDS)?;
        within("the number of messages", length.count, 1, Length::MAX_COUNT)
    }
}
