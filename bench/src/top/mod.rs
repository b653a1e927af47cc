//! `adverb top`: what this user's running jobs are doing, and what a stuck one is waiting for.

mod sample;
mod view;

use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use self::sample::Sample;

/// Rates need two samples. The first two are this close, so that something shows at once.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Watch this user's processes that have a software device, and see what a stuck queue pair is waiting for
#[derive(clap::Args)]
pub struct Args {
    /// Print once, with every queue pair, and exit
    #[arg(long)]
    once: bool,
    /// Print JSON, one document on each line
    #[arg(long)]
    json: bool,
    /// Seconds between updates
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    interval: Duration,
    /// Show only this process; may be repeated
    #[arg(short, long)]
    pid: Vec<u32>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it takes a number from 0.1 to 3600")
}

pub fn run(args: Args) -> Result<()> {
    let mut due = Instant::now() + FIRST_INTERVAL;
    let mut earlier = Sample::take(&args.pid)?;
    loop {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        due = Instant::now() + args.interval;
        let mut sample = Sample::take(&args.pid)?;
        sample.compare_with(&earlier);
        let text = if args.json {
            serde_json::to_string(&sample)? + "\n"
        } else if args.once {
            view::text(&sample, usize::MAX)
        } else if io::stdout().is_terminal() {
            let size = rustix::termios::tcgetwinsize(io::stdout())
                .ok()
                .filter(|size| size.ws_row > 0 && size.ws_col > 0);
            let (rows, columns) = size.map_or((24, 80), |size| (size.ws_row.into(), size.ws_col.into()));
            format!("{CLEAR_SCREEN}{}", view::screen(&sample, rows, columns))
        } else {
            view::text(&sample, usize::MAX) + "\n"
        };
        io::stdout().write_all(text.as_bytes())?;
        if args.once {
            return Ok(());
        }
        earlier = sample;
    }
}
