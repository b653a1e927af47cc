//! The document that `lat --json` and `bw --json` print, and that `compare` saves as `results.json`.
//!
//! Fields are only ever added. A reader ignores those it does not know, and what was not measured is left out.

use std::collections::{BTreeMap, BTreeSet};

use adverb_page::units;
use serde::{Deserialize, Serialize};

/// The value of [`Document::schema`].
pub const SCHEMA: u32 = 1;

/// One run of a command.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Document {
    pub schema: u32,
    pub results: Vec<Measurement>,
    #[serde(flatten)]
    pub context: Context,
}

/// How and where a run's results came about.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Context {
    /// adverb's version.
    pub version: String,
    /// `lat`, `bw`, `compare` or `targets`.
    pub command: String,
    /// When it started, in RFC 3339 form and UTC.
    pub started: String,
    /// What to call the run beside others.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub label: String,
    /// What joins the two sides, in words: `loopback`, `a veth pair between two namespaces`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub path: String,
    pub client: Host,
    pub server: Host,
    /// The clock that timed the samples.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clock: Option<Clock>,
    /// The parameters that all results share, by name.
    pub settings: BTreeMap<String, serde_json::Value>,
    /// Ctrl-C ended it early, so the last result may be short and later ones are missing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub interrupted: bool,
    /// What could not run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Skipped>,
    /// What a reader must know to judge the figures, in whole sentences.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// What `adverb xskrtt --json` printed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xskrtt: Option<serde_json::Value>,
    /// What `adverb analyze --json` printed for a short capture.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capture: Option<serde_json::Value>,
}

/// One side's machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    pub hostname: String,
    pub kernel: String,
    /// The processor's model name.
    pub cpu: String,
    pub cores: u32,
    /// The core that the measuring thread was pinned to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pinned_cpu: Option<u32>,
    /// The cores that other programs kept busy, on average, while a study paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub other_load_cores: Option<f64>,
    /// Bytes in an ordinary page.
    pub page_size: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nic: Option<Nic>,
    /// The RDMA devices that it used.
    pub devices: Vec<DeviceUsed>,
}

/// The network interface that carried the traffic.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Nic {
    pub name: String,
    pub driver: String,
    pub mtu: u32,
    /// The line rate, if it is a physical one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gbit_per_s: Option<f64>,
}

/// An RDMA device as it was opened.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceUsed {
    pub name: String,
    /// How it works: the XDP mode, the offloads in use.
    pub description: String,
    /// The pages behind the buffers.
    pub pages: String,
    /// The options in its name that cause faults on purpose: `drop=1,seed=7`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub faults: String,
}

/// A clock, and what reading it adds to each sample.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Clock {
    pub name: String,
    /// The kernel's clock source, such as `tsc`.
    pub source: String,
    pub read_ns: f64,
}

/// Something that could not run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Skipped {
    pub name: String,
    pub reason: String,
}

/// One contender at one size: latency if it has `rtt_ns`, and bandwidth if it has `gbit_per_s`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Measurement {
    /// The contender: `adverb udp`, `TCP spinning`, `iperf3`.
    pub name: String,
    /// `adverb`, `socket` (our own ICMP, TCP and UDP), `tool` (another program) or `floor` (no protocol at all).
    pub family: String,
    /// `send`, `write`, `read`, `fetch-add` or `compare-swap` for RDMA, and the step that was timed for MPI.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub op: String,
    /// `roce`, `channel` or `shm`: what adverb's messages really used.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub wire: String,
    /// The faults that the devices caused on purpose, as in [`DeviceUsed::faults`].
    #[serde(skip_serializing_if = "String::is_empty")]
    pub faults: String,
    /// Payload bytes in a message: the mean, if sizes are mixed.
    pub size: u64,
    /// The smallest and the largest of mixed sizes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size_range: Option<[u64; 2]>,
    /// Queue pairs or TCP connections.
    pub streams: u32,
    /// The network interface's MTU, where there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u32>,
    /// Belongs to a sweep of sizes only, and not to the headline comparison.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sweep: bool,
    /// Messages or round trips measured, over all repeats.
    pub messages: u64,
    /// The time that they took.
    pub seconds: f64,
    /// A whole ping-pong for SEND and WRITE, and post to completion for READ and atomics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rtt_ns: Option<Rtt>,
    /// Pairs of a percentile (0 to 100, ascending) and its round trip in nanoseconds.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub percentiles: Vec<(f64, f64)>,
    /// Payload only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gbit_per_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub messages_per_s: Option<f64>,
    /// Each repeat's `rtt_ns.p50` or `gbit_per_s`, in the order run. The other figures are medians over repeats.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub repeats: Vec<f64>,
    /// UC and UD: messages that were sent and never arrived.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost: Option<u64>,
    /// Payload bytes that `--verify` compared, on both sides together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verified_bytes: Option<u64>,
    /// The bulk load that ran beside the probes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load_gbit_per_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<Side>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<Side>,
}

/// Round trips in nanoseconds. A percentile is left out if the samples are too few, or another tool does not print it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rtt {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p25: Option<f64>,
    pub p50: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p75: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p99: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p999: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stddev: Option<f64>,
}

/// What a measurement cost one side. CPU time is the process's, in user and kernel mode together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Side {
    /// 100 is one whole core.
    pub cpu_percent: f64,
    pub cpu_ns_per_message: f64,
    /// For 10^9 bytes of payload.
    pub cpu_s_per_gigabyte: f64,
    /// How far the device's counters moved. Those that did not are left out.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub counters: BTreeMap<String, u64>,
    /// With `--qp-counters`, the same for each queue pair.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub qp_counters: Vec<BTreeMap<String, u64>>,
}

impl Document {
    /// A note that names the faults, if any result was measured with some.
    pub fn note_on_faults(&self) -> Option<String> {
        let all = self.results.iter().map(|result| result.faults.as_str());
        let faults = Vec::from_iter(BTreeSet::from_iter(all.filter(|faults| !faults.is_empty())));
        (!faults.is_empty()).then(|| {
            format!(
                "adverb was measured with faults on purpose ({}). They touch only its own packets, and are not the network's.",
                faults.join("; ")
            )
        })
    }
}

impl Measurement {
    /// The figures of a stream of messages of `size` bytes.
    pub fn at_rate(messages_per_s: f64, size: u64, seconds: f64) -> Self {
        Self {
            messages: (messages_per_s * seconds).round() as u64,
            seconds,
            gbit_per_s: Some(messages_per_s * size as f64 * 8e-9),
            messages_per_s: Some(messages_per_s),
            ..Self::default()
        }
    }

    /// `1500 B`, or `64 B to 8 KiB mixed`.
    pub fn sizes_in_words(&self) -> String {
        sizes_in_words(self.size, self.size_range)
    }

    /// The figure that `repeats` holds: the median round trip, or the bandwidth.
    pub fn headline(&self) -> Option<f64> {
        self.rtt_ns.map(|rtt| rtt.p50).or(self.gbit_per_s)
    }

    /// Half the range of the repeats as a share of their median, if there are several.
    pub fn spread(&self) -> Option<f64> {
        let [least, most] = [f64::min, f64::max].map(|pick| self.repeats.iter().copied().reduce(pick));
        Some((most? - least?) / 2.0 / self.headline()?).filter(|_| self.repeats.len() > 1)
    }
}

pub fn sizes_in_words(size: u64, range: Option<[u64; 2]>) -> String {
    match range.map(|range| range.map(units::size)) {
        Some([smallest, largest]) => format!("{smallest} to {largest} mixed"),
        None => units::size(size),
    }
}

impl Skipped {
    /// One line for each reason, with the names of all that it kept from running.
    pub fn lines(all: &[Self]) -> Vec<String> {
        let is_first = |&(at, one): &(usize, &Self)| all[..at].iter().all(|other| other.reason != one.reason);
        let line = |(_, one): (usize, &Self)| {
            let names: Vec<_> =
                all.iter().filter(|other| other.reason == one.reason).map(|other| &*other.name).collect();
            format!("{}: {}", names.join(", "), one.reason)
        };
        all.iter().enumerate().filter(is_first).map(line).collect()
    }
}

/// Whether so many samples carry a percentile: it says something only if at least one lies beyond it.
pub fn carries(samples: u64, percentile: f64) -> bool {
    // Just under 100, since 100 - 99.9 is not exact.
    (100.0 - percentile).min(percentile) * samples as f64 >= 99.999 || samples > 0 && percentile == 0.0
}

impl Rtt {
    /// Without the percentiles that so many samples cannot carry.
    pub fn carried_by(self, samples: u64) -> Self {
        let kept = |value: Option<f64>, percentile| value.filter(|_| carries(samples, percentile));
        let (p25, p75) = (kept(self.p25, 25.0), kept(self.p75, 75.0));
        Self { p25, p75, p99: kept(self.p99, 99.0), p999: kept(self.p999, 99.9), ..self }
    }
}

impl Side {
    /// The sum of each counter.
    pub fn total_counters<'a>(sides: impl IntoIterator<Item = &'a Self>) -> BTreeMap<String, u64> {
        let mut totals = BTreeMap::<String, u64>::new();
        for (name, value) in sides.into_iter().flat_map(|side| &side.counters) {
            let total = totals.entry(name.clone()).or_default();
            *total = total.saturating_add(*value);
        }
        totals
    }
}
