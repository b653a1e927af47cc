//! `adverb lat`.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::driver::command::{self, Presenter, cpu_columns};
use crate::driver::options::Options;
use crate::driver::{Extent, MAX_SAMPLES, Plan, Sample, Samples, Sizes, Test, parse_size};
use crate::results::Measurement;
use crate::stats::{RoundTrips, microseconds};
use crate::usage::Usage;

/// Measure round-trip latency between two devices
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  adverb lat -d udp:127.0.0.1 &\n  adverb lat -d udp:127.0.0.1 127.0.0.1 --histogram"
)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Write every sample with its start time to a CSV file
    #[arg(long, value_name = "FILE", requires = "server")]
    samples: Option<PathBuf>,
    /// Draw a histogram of each size's samples
    #[arg(short = 'H', long, alias = "report-histogram")]
    histogram: bool,
    /// Probe this many times a second, and time each probe from when it was due
    #[arg(long, value_name = "PER_SECOND", help_heading = Options::TEST_HEADING)]
    rate: Option<f64>,
    /// Stream WRITEs of this size, such as 64K, on another queue pair meanwhile
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "events", help_heading = Options::TEST_HEADING)]
    load: Option<u32>,
}

pub fn run(args: Args) -> Result<()> {
    let Args { options, samples, histogram, rate, load } = args;
    let plans = command::plans(&options, &Plan { rate, load, ..options.plan(Test::Latency) })?;
    ensure!(
        samples.is_none() || options.iterations.unwrap_or(0) <= MAX_SAMPLES as u64,
        Usage(format!("--samples keeps at most {MAX_SAMPLES} round trips of each size; lower -n"))
    );
    let has_mixes = plans.iter().any(|plan| plan.mix.is_some());
    let samples = samples.map(|path| SampleFile::open(path, has_mixes)).transpose()?;
    command::run(&options, plans, &mut Table { samples, histogram, json: options.json })
}

struct Table {
    samples: Option<SampleFile>,
    histogram: bool,
    json: bool,
}

impl Presenter for Table {
    const COMMAND: &str = "lat";

    fn heading(&self, plan: &Plan) -> String {
        let meaning = if plan.op.fetches() {
            "from post to completion"
        } else {
            "there and back (perftest prints half)"
        };
        let pace = plan
            .rate
            .map(|rate| format!(", {rate} a second, timed from when each was due"))
            .unwrap_or_default();
        let columns = ["min", "p50", "p99", "p99.9", "max", "mean", "stddev"]
            .map(|name| format!(" {name:>8}"))
            .concat();
        format!(
            "{} {} round trips, {meaning}{pace}\n{:>10} {:>10}{columns} {:13} {:>11} {:>11}",
            plan.transport, plan.op, "bytes", "samples", "", "client CPU", "server CPU"
        )
    }

    fn row(&self, plan: &Plan, result: &Measurement) -> String {
        let rtt = result.rtt_ns.unwrap_or_default();
        let columns = [rtt.min, Some(rtt.p50), rtt.p99, rtt.p999, rtt.max, rtt.mean, rtt.stddev];
        let columns = columns.map(|value| format!(" {:>8}", microseconds(value))).concat();
        format!("{:>10} {:>10}{columns} µs round trip {}", plan.sizes(), result.messages, cpu_columns(result))
    }

    fn samples(&self, plan: &Plan) -> Samples {
        let capacity = match plan.extent {
            Extent::Iterations(count) => count as usize,
            Extent::Seconds(_) => MAX_SAMPLES,
        };
        Samples { each: self.samples.as_ref().map(|_| Vec::with_capacity(capacity)), ..Samples::default() }
    }

    fn take_samples(&mut self, plan: &Plan, samples: Samples) -> Result<()> {
        match self.histogram.then(|| histogram(&samples.round_trips)) {
            Some(drawing) if self.json => eprintln!("{drawing}"),
            Some(drawing) => println!("{drawing}"),
            None => {}
        }
        let (Some(file), Some(each)) = (&mut self.samples, samples.each) else { return Ok(()) };
        if each.len() == MAX_SAMPLES && matches!(plan.extent, Extent::Seconds(_)) {
            eprintln!("The run ended early, at the {MAX_SAMPLES} round trips that --samples keeps");
        }
        file.append(plan.sizes(), &each).with_context(|| format!("cannot write {}", file.path.display()))
    }
}

struct SampleFile {
    path: PathBuf,
    file: File,
    /// A fourth column says which mix a sample belongs to.
    has_mixes: bool,
    started: bool,
}

impl SampleFile {
    /// Finds out before the run whether it can be written, and leaves its contents until there are new ones.
    fn open(path: PathBuf, has_mixes: bool) -> Result<Self> {
        let file = File::options().create(true).write(true).truncate(false).open(&path);
        Ok(Self {
            file: file.with_context(|| format!("cannot write {}", path.display()))?,
            path,
            has_mixes,
            started: false,
        })
    }

    fn append(&mut self, sizes: Sizes, samples: &[Sample]) -> std::io::Result<()> {
        let mut out = BufWriter::new(&self.file);
        if !std::mem::replace(&mut self.started, true) {
            if self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            writeln!(out, "size,start_ns,rtt_ns{}", if self.has_mixes { ",sizes" } else { "" })?;
        }
        let mix = if self.has_mixes { format!(",{sizes}") } else { String::new() };
        for Sample { size, start_ns, rtt_ns } in samples {
            writeln!(out, "{size},{start_ns},{rtt_ns}{mix}")?;
        }
        out.flush()
    }
}

fn histogram(round_trips: &RoundTrips) -> String {
    const WIDTH: u64 = 50;
    let bins = round_trips.bins(24);
    let tallest = bins.iter().map(|bin| bin.1).max().unwrap_or(0).max(1);
    let line = |&(edge, count): &(f64, u64)| {
        let bar = "█".repeat((count * WIDTH).div_ceil(tallest) as usize);
        format!("{:>21} {count:>10} {bar}\n", microseconds(edge))
    };
    format!(
        "\n{:>21} {:>10}\n{}",
        "round trip up to, µs",
        "samples",
        bins.iter().map(line).collect::<String>()
    )
}
