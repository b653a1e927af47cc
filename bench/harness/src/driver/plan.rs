//! The parameters of one measurement, their defaults, and the limits that a server holds a client to.

use std::fmt;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::sizes::{MIX_LENGTH, Mix, Sizes};

pub const MAX_SIZE: u32 = 1 << 30;
pub const MAX_DEPTH: u32 = 32_768;
const MAX_QPS: u32 = 10_000;
/// Send and receive slots of all queue pairs together.
const MAX_SLOTS: u64 = 1 << 22;
const MAX_ITERATIONS: u64 = 1 << 40;
const MAX_SECONDS: f64 = 7.0 * 86_400.0;
/// By default `bw` keeps this much posted: enough for 400 Gbit/s, yet soon drained when a timed run ends.
const BYTES_IN_FLIGHT: u32 = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Test {
    Latency,
    Bandwidth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    Send,
    Write,
    Read,
    FetchAdd,
    CompareSwap,
}

impl Operation {
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }

    /// As `--op` and results spell it.
    pub fn keyword(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    /// Whether the data comes back to the requester.
    pub fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "SEND",
            Self::Write => "WRITE",
            Self::Read => "READ",
            Self::FetchAdd => "fetch-and-add",
            Self::CompareSwap => "compare-and-swap",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Rc,
    Uc,
    Ud,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

/// How long to go on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Extent {
    /// Round trips, or messages on each queue pair.
    Iterations(u64),
    Seconds(f64),
}

impl Extent {
    /// The most iterations, and the time at which to stop, for a run that starts at `now`.
    pub fn bounds(self, now: u64) -> (u64, u64) {
        match self {
            Self::Iterations(count) => (count, u64::MAX),
            Self::Seconds(seconds) => (MAX_ITERATIONS, now + (seconds * 1e9) as u64),
        }
    }
}

/// One measurement at one size. What is `None` has a default that follows from the rest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub test: Test,
    pub op: Operation,
    pub transport: Transport,
    /// The size of every message, or the largest of a mix.
    pub size: u32,
    pub mix: Option<Mix>,
    pub extent: Extent,
    pub warmup_seconds: f64,
    pub qps: u32,
    pub tx_depth: Option<u32>,
    pub rx_depth: Option<u32>,
    pub post_list: Option<u32>,
    pub cq_mod: Option<u32>,
    pub inline: Option<u32>,
    pub mtu: Option<u32>,
    pub read_depth: Option<u8>,
    pub timeout: Option<u8>,
    pub retry_count: Option<u8>,
    pub bidirectional: bool,
    pub fence: bool,
    pub qp_counters: bool,
    pub srq: bool,
    pub events: bool,
    pub cm: bool,
    pub verify: bool,
    /// Decides the payload's bytes.
    pub seed: u64,
    /// Latency: probes a second.
    pub rate: Option<f64>,
    /// Latency: the size of the WRITEs that stream beside the probes.
    pub load: Option<u32>,
}

impl Plan {
    pub fn new(test: Test, op: Operation, size: u32, extent: Extent) -> Self {
        Self {
            test,
            op,
            transport: Transport::Rc,
            size,
            mix: None,
            extent,
            warmup_seconds: 0.1,
            qps: 1,
            tx_depth: None,
            rx_depth: None,
            post_list: None,
            cq_mod: None,
            inline: None,
            mtu: None,
            read_depth: None,
            timeout: None,
            retry_count: None,
            bidirectional: false,
            fence: false,
            qp_counters: false,
            srq: false,
            events: false,
            cm: false,
            verify: false,
            seed: fastrand::u64(..),
            rate: None,
            load: None,
        }
    }

    pub fn with_sizes(self, sizes: Sizes) -> Self {
        Self { size: sizes.largest, mix: sizes.mix(), ..self }
    }

    pub fn sizes(&self) -> Sizes {
        Sizes { smallest: self.mix.as_ref().map_or(self.size, |mix| mix.smallest), largest: self.size }
    }

    /// The size of a queue pair's message number `sequence`.
    #[inline]
    pub fn size_of(&self, sequence: u64) -> u32 {
        self.mix.as_ref().map_or(self.size, |mix| mix.cycle[sequence as usize % MIX_LENGTH])
    }

    /// The stream that runs beside the probes.
    pub fn load_plan(&self) -> Option<Self> {
        let stream = Self::new(Test::Bandwidth, Operation::Write, self.load?, self.extent);
        Some(Self { mtu: self.mtu, cm: self.cm, ..stream })
    }

    pub fn is_reliable(&self) -> bool {
        self.transport == Transport::Rc
    }

    /// A WRITE ping-pong, in which each side spins on a message's last byte.
    pub fn spins_on_memory(&self) -> bool {
        self.test == Test::Latency && self.op == Operation::Write
    }

    /// Whether each message takes a receive. WRITEs do where their target must check or count them.
    pub fn uses_receives(&self) -> bool {
        match self.op {
            Operation::Send => true,
            Operation::Write => self.test == Test::Bandwidth && (self.verify || !self.is_reliable()),
            _ => false,
        }
    }

    pub fn tx_depth(&self) -> u32 {
        let fitting = (BYTES_IN_FLIGHT / self.size.max(1)).min(4096) / self.qps;
        self.tx_depth.unwrap_or_else(|| match self.test {
            Test::Latency => 128.max(self.cq_mod.unwrap_or(0)),
            // With --verify each message in flight has a buffer of its own.
            Test::Bandwidth => {
                let least = if self.verify { 1 } else { 2 };
                fitting.clamp(least, 512).max(self.post_list.unwrap_or(0)).max(self.cq_mod.unwrap_or(0))
            }
        })
    }

    pub fn rx_depth(&self) -> u32 {
        self.rx_depth.unwrap_or_else(|| match self.test {
            Test::Latency => 64,
            Test::Bandwidth if self.verify && self.size > BYTES_IN_FLIGHT => self.tx_depth(),
            Test::Bandwidth if self.verify => self.tx_depth().saturating_mul(2).min(MAX_DEPTH),
            Test::Bandwidth => self.tx_depth().saturating_mul(4).clamp(16, 4096),
        })
    }

    /// Requests in one post.
    pub fn post_list(&self) -> u32 {
        match self.test {
            Test::Latency => 1,
            Test::Bandwidth => self.post_list.unwrap_or(self.tx_depth().div_ceil(4)),
        }
    }

    /// One request in so many is signalled.
    pub fn cq_mod(&self) -> u32 {
        match self.test {
            Test::Latency if self.op.fetches() => 1,
            Test::Latency => self.cq_mod.unwrap_or(self.tx_depth().div_ceil(2)),
            Test::Bandwidth => self.cq_mod.unwrap_or(self.tx_depth().div_ceil(4)),
        }
    }

    /// The largest message that goes inline, or 0, on a device that takes up to `max_inline` bytes so.
    pub fn inline_limit(&self, max_inline: u32) -> u32 {
        let default = if self.test == Test::Latency { max_inline.min(256) } else { 0 };
        let limit = self.inline.unwrap_or(default);
        if self.op.fetches() || self.sizes().smallest > limit { 0 } else { limit.min(self.size) }
    }

    /// Refuses what is past a limit or makes no sense, whatever the devices.
    pub fn validate(&self) -> Result<()> {
        within("the size (-s)", self.size, 0, MAX_SIZE)?;
        if let Some(Mix { smallest, cycle }) = &self.mix {
            let fits = |size| (*smallest.max(&1)..=self.size).contains(size);
            ensure!(
                cycle.len() == MIX_LENGTH && cycle.iter().all(fits),
                "the mixed sizes (-s) leave their range"
            );
        }
        within("the number of queue pairs (-q)", self.qps, 1, MAX_QPS)?;
        within("the send depth (-t)", self.tx_depth(), 1, MAX_DEPTH)?;
        within("the receive depth (-r)", self.rx_depth(), 1, MAX_DEPTH)?;
        within("the post list (-l), which the send depth bounds,", self.post_list(), 1, self.tx_depth())?;
        within(
            "the signalling interval (-Q), which the send depth bounds,",
            self.cq_mod(),
            1,
            self.tx_depth(),
        )?;
        within("the read depth (-o)", self.read_depth.unwrap_or(1), 1, u8::MAX)?;
        within("the timeout (-u)", self.timeout.unwrap_or(0), 0, 31)?;
        within("the retry count (--retry-count)", self.retry_count.unwrap_or(0), 0, 7)?;
        let slots = u64::from(self.qps) * u64::from(self.tx_depth() + self.rx_depth());
        within("the number of queue slots, -q × (-t + -r),", slots, 1, MAX_SLOTS)?;
        within("the warm-up in seconds (--warmup)", self.warmup_seconds, 0.0, MAX_SECONDS)?;
        within("the rate (--rate)", self.rate.unwrap_or(1.0), 0.01, 1e9)?;
        within("the load's size (--load)", self.load.unwrap_or(1), 1, 64 << 20)?;
        match self.extent {
            Extent::Iterations(count) => within("the number of iterations (-n)", count, 1, MAX_ITERATIONS)?,
            Extent::Seconds(seconds) => within("the duration in seconds (-D)", seconds, 0.001, MAX_SECONDS)?,
        }
        self.validate_combination()
    }

    fn validate_combination(&self) -> Result<()> {
        let Self { op, transport, .. } = *self;
        ensure!(
            self.mtu.is_none_or(|mtu| mtu >= 256 && mtu.is_power_of_two()),
            "the path MTU (-m) is 256, 512, 1024, 2048 or 4096, and not the interface's MTU"
        );
        ensure!(!op.is_atomic() || self.sizes() == 8.into(), "{op} works on 8 bytes; leave out -s and -a");
        ensure!(self.is_reliable() || !op.fetches(), "{transport} has no {op}; use -c rc");
        ensure!(transport != Transport::Ud || op == Operation::Send, "UD has only SEND; use -c rc or -c uc");
        ensure!(self.is_reliable() || !self.cm, "the connection manager (-R) connects only RC queue pairs");
        ensure!(self.is_reliable() || !self.fence, "{transport} has no fences; use -c rc");
        ensure!(!self.srq || self.uses_receives(), "{op} takes no receives, so --srq would do nothing");
        if self.spins_on_memory() {
            ensure!(
                self.size > 0,
                "a WRITE ping-pong watches a message's last byte, so -s must be at least 1"
            );
            ensure!(!self.events, "a WRITE raises no event at its target; use -e with another --op");
        }
        match self.test {
            Test::Latency => {
                ensure!(self.qps == 1 && !self.bidirectional, "latency is measured on one queue pair")
            }
            Test::Bandwidth => ensure!(
                !(self.verify && op == Operation::Write && transport == Transport::Uc),
                "on UC nothing keeps a WRITE from overwriting one that is being checked; verify UC WRITEs with `lat`"
            ),
        }
        Ok(())
    }
}

pub fn within<T: PartialOrd + fmt::Display>(what: &str, value: T, least: T, most: T) -> Result<()> {
    ensure!(value >= least && value <= most, "{what} is {value}, and must be from {least} to {most}");
    Ok(())
}
