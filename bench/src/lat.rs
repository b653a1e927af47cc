//! `adverb lat`.

use std::path::PathBuf;

use adverb_harness::driver::command::{self, Presenter, cpu_columns};
use adverb_harness::driver::options::Options;
use adverb_harness::driver::{Extent, MAX_SAMPLES, Plan, SampleFile, Samples, Test, parse_size};
use adverb_harness::results::Measurement;
use adverb_harness::stats::microseconds;
use adverb_harness::usage::Usage;
use anyhow::{Result, ensure};

/// Measure round-trip latency between two devices
#[derive(clap::Parser)]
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
        match self.histogram.then(|| samples.round_trips.draw()) {
            Some(drawing) if self.json => eprintln!("{drawing}"),
            Some(drawing) => println!("{drawing}"),
            None => {}
        }
        let (Some(file), Some(each)) = (&mut self.samples, samples.each) else { return Ok(()) };
        if each.len() == MAX_SAMPLES && matches!(plan.extent, Extent::Seconds(_)) {
            eprintln!("The run ended early, at the {MAX_SAMPLES} round trips that --samples keeps");
        }
        file.append(plan.sizes(), &each)
    }
}
