//! `adverb targets`, which bench/targets runs.

use std::path::PathBuf;

use adverb_harness::results::Skipped;
use adverb_harness::{host, interrupt};
use adverb_page::units::counted;
use adverb_study::runner::{Pace, Setup, Study};
use adverb_study::targets::{conduct, select};
use anyhow::{Context, Result, ensure};

/// Measure the speed targets, with floors and peers, and print them as a Markdown table
#[derive(clap::Args)]
pub struct Args {
    /// Rows, or one half of their names, with commas between [default: all]
    ///
    /// The rows are headline-mixed, headline-mpi, mpi-shm, mpi-alltoall, sizes, write, large, lat-udp, lat-xdp, lat-shm,
    /// segmented, loss, relay-long, relay-late, jumbo-udp, jumbo-xdp, bw-shm, perftest-lat, perftest-bw, c-latency and
    /// c-bandwidth. So `headline` is two rows, and `shm` three. All but the jumbo ones are at MTU 1500.
    #[arg(long, value_delimiter = ',')]
    rows: Vec<String>,
    /// How often everything is run, in turn
    #[arg(long, value_name = "N", default_value_t = 5)]
    repeats: u32,
    /// How long each contender runs in each repeat
    #[arg(short = 'D', long, value_name = "SECONDS", default_value_t = 0.6)]
    duration: f64,
    /// The client's core and the server's [default: 1,0]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    cpu: Vec<u32>,
    /// Options to try on a kind of device, such as udp,gso=off; the targets are for the defaults
    #[arg(short, long = "device", value_name = "DEVICE")]
    devices: Vec<String>,
    /// Also save every figure to this file, for `adverb report`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// The folder with the programs that bench/targets builds
    #[arg(long, value_name = "DIR")]
    programs: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let (goals, pace) = (select(&args.rows)?, Pace::new(args.repeats, args.duration)?);
    let setup = Setup { devices: args.devices.clone(), programs: Some(args.programs) };
    setup.links()?;
    interrupt::catch()?;
    let document = conduct(Study::local(setup, host::two_cpus(&args.cpu)?)?, &goals, pace, &args.devices)?;
    let failed = &document.context.skipped;
    Skipped::lines(failed).iter().for_each(|line| eprintln!("{line}"));
    if let Some(path) = &args.save {
        std::fs::write(path, serde_json::to_string_pretty(&document)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    ensure!(failed.is_empty(), "{} could not be measured", counted(failed.len() as u64, "figure"));
    Ok(())
}
