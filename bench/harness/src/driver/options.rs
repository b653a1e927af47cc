//! The options that `lat` and `bw` share.

use std::path::PathBuf;

use super::perftest;
use super::plan::{Extent, Operation, Plan, Test, Transport};
use super::sizes::{Sizes, parse_size};
use crate::control::DEFAULT_PORT;

const TEST: &str = "The test (the server takes these from the client)";

#[derive(clap::Args)]
pub struct Options {
    /// The server's name or address. Without it, this side serves one run and exits
    pub server: Option<String>,
    /// udp:IP, xdp:IFNAME, shm:NAME, verbs:DEVICE or auto, with options as ,key=value [default: $ADVERB_DEVICE, else auto]
    #[arg(short, long, alias = "ib-dev")]
    pub device: Option<String>,
    /// The TCP port on which the two sides meet
    #[arg(short, long, default_value_t = DEFAULT_PORT)]
    pub port: u16,
    /// Run on this core only
    #[arg(long, value_name = "N")]
    pub cpu: Option<u32>,
    /// Print one JSON document instead of the table
    #[arg(long)]
    pub json: bool,
    /// On the client, print a line each second to standard error
    #[arg(long)]
    pub progress: bool,
    /// Write this side's packets to a pcap file (software devices)
    #[arg(long, value_name = "FILE")]
    pub pcap: Option<PathBuf>,

    /// What each message is
    #[arg(long, value_enum, ignore_case = true, default_value = "send", help_heading = TEST)]
    pub op: Operation,
    /// Bytes in a message, such as 4K, or 1500,2500,3500 in turn, or 64-8K mixed [default: 64 for lat, 64K for bw]
    #[arg(short, long, value_delimiter = ',', help_heading = TEST)]
    pub size: Vec<Sizes>,
    /// Every power of two from 2 bytes to 8 MiB
    #[arg(short, long, conflicts_with = "size", help_heading = TEST)]
    pub all: bool,
    /// Round trips, or messages on each queue pair
    #[arg(short = 'n', long, alias = "iters", value_name = "N", conflicts_with = "duration", help_heading = TEST)]
    pub iterations: Option<u64>,
    /// How long to measure each size [default: 1]
    #[arg(short = 'D', long, value_name = "SECONDS", help_heading = TEST)]
    duration: Option<f64>,
    /// How long to run before measuring each size
    #[arg(long, value_name = "SECONDS", default_value_t = 0.1, help_heading = TEST)]
    warmup: f64,
    /// Check every byte, within the measured time
    #[arg(long, help_heading = TEST)]
    pub verify: bool,
    /// The type of queue pair
    #[arg(short, long, value_name = "TYPE", value_enum, ignore_case = true, default_value = "rc", help_heading = TEST)]
    connection: Transport,
    /// Messages outstanding on each queue pair [default: 128 for lat; for bw 8 MiB's worth, from 2 to 512]
    #[arg(short, long, value_name = "N", help_heading = TEST)]
    tx_depth: Option<u32>,
    /// Receives posted for each queue pair [default: 64 for lat, 4 × -t for bw]
    #[arg(short, long, value_name = "N", help_heading = TEST)]
    rx_depth: Option<u32>,
    /// Signal one request in N [default: -t / 2 for lat, -t / 4 for bw]
    #[arg(short = 'Q', long, value_name = "N", help_heading = TEST)]
    cq_mod: Option<u32>,
    /// Send messages up to this size inline [default: 256 or the device's limit for lat, 0 for bw]
    #[arg(short = 'I', long, alias = "inline_size", value_name = "BYTES", value_parser = parse_size, help_heading = TEST)]
    inline: Option<u32>,
    /// A cap on the path MTU: 256, 512, 1024, 2048 or 4096 [default: follow the route]
    #[arg(short, long, value_name = "BYTES", value_parser = parse_size, help_heading = TEST)]
    mtu: Option<u32>,
    /// READs and atomics in flight on each queue pair [default: 16 or the device's limit]
    #[arg(short = 'o', long, alias = "outs", value_name = "N", help_heading = TEST)]
    read_depth: Option<u8>,
    /// Wait 4.096 µs × 2^N for an answer before a retry [default: 16]
    #[arg(short = 'u', long, value_name = "N", help_heading = TEST)]
    qp_timeout: Option<u8>,
    /// Retries after a timeout [default: 7]
    #[arg(long, alias = "retry_count", value_name = "N", help_heading = TEST)]
    retry_count: Option<u8>,
    /// Fence each request, so that it waits for all earlier READs and atomics
    #[arg(long, help_heading = TEST)]
    fence: bool,
    /// Report each queue pair's counters too, and not only the device's
    #[arg(long, help_heading = TEST)]
    qp_counters: bool,
    /// Sleep on completion events instead of spinning
    #[arg(short, long, help_heading = TEST)]
    events: bool,
    /// Receive through a shared receive queue
    #[arg(long, alias = "use-srq", help_heading = TEST)]
    srq: bool,
    /// Connect through the connection manager, as iWARP always does
    #[arg(short = 'R', long, alias = "rdma_cm", help_heading = TEST)]
    cm: bool,

    #[command(flatten)]
    pub perftest: perftest::Flags,
}

impl Options {
    /// The heading under which `lat` and `bw` list further parameters.
    pub const TEST_HEADING: &str = TEST;

    /// The plan, at the default size.
    pub fn plan(&self, test: Test) -> Plan {
        let extent =
            self.iterations.map_or(Extent::Seconds(self.duration.unwrap_or(1.0)), Extent::Iterations);
        let size = match test {
            _ if self.op.is_atomic() => 8,
            Test::Latency => 64,
            Test::Bandwidth => 65_536,
        };
        Plan {
            transport: self.connection,
            warmup_seconds: self.warmup,
            tx_depth: self.tx_depth,
            rx_depth: self.rx_depth,
            cq_mod: self.cq_mod,
            inline: self.inline,
            mtu: self.mtu,
            read_depth: self.read_depth,
            timeout: self.qp_timeout,
            retry_count: self.retry_count,
            fence: self.fence,
            qp_counters: self.qp_counters,
            srq: self.srq,
            events: self.events,
            cm: self.cm,
            verify: self.verify,
            ..Plan::new(test, self.op, size, extent)
        }
    }
}
