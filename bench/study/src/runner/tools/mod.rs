//! Other programs as contenders. Each side starts its half, pinned as it is itself, and the client reads the figures.

mod commands;
mod figures;
mod process;

use std::net::TcpListener;
use std::time::Duration;

use anyhow::Result;

use self::commands::Invocation;

pub use self::commands::needs_count;
use self::figures::Printed;
use self::process::Process;
use super::site::Site;
use super::trial::{Length, Link, Tool, Trial};
use adverb_harness::control::{Channel, Role};
use adverb_harness::driver::Test;
use adverb_harness::results::Measurement;

/// For a tool to start, and then to end.
const START_PATIENCE: Duration = Duration::from_secs(30);

/// Enough messages to tell the rate, and few enough for a slow network.
pub fn pilot_count(trial: &Trial) -> u64 {
    match trial.test {
        Test::Latency => 200,
        Test::Bandwidth => ((16 << 20) / u64::from(trial.size)).clamp(20, 10_000),
    }
}

/// The client's part in a trial.
pub fn measure(
    tool: Tool,
    trial: &Trial,
    length: Length,
    site: &Site,
    channel: &mut Channel,
) -> Result<Measurement> {
    figures::read(tool, trial, length, &run(tool, trial, length, site, channel)?)
}

/// Runs the client's half once the server's is ready, and returns what both printed.
pub fn run(tool: Tool, trial: &Trial, length: Length, site: &Site, channel: &mut Channel) -> Result<Printed> {
    let port = channel.receive()?;
    let invocation = Invocation { trial, length, site, role: Role::Client, port };
    let mut process = Process::start(invocation.command(tool)?, needs_sysfs(tool, site))?;
    let client = process.finish(patience(tool) + Duration::from_secs_f64(20.0 * length.seconds), channel)?;
    Ok(Printed { client, server: channel.exchange(&())? })
}

/// The server's part.
pub fn serve(tool: Tool, trial: &Trial, length: Length, site: &Site, channel: &mut Channel) -> Result<()> {
    let port = TcpListener::bind((site.local, 0))?.local_addr()?.port();
    let mut process = None;
    if !matches!(tool, Tool::Ping | Tool::Floor(Link::Shm) | Tool::Mpi(..)) {
        let invocation = Invocation { trial, length, site, role: Role::Server, port };
        let started = process.insert(Process::start(invocation.command(tool)?, needs_sysfs(tool, site))?);
        started.await_ready(&invocation.readiness(tool)?, START_PATIENCE, channel)?;
    }
    channel.send(&port)?;
    channel.receive_within::<()>(Duration::MAX)?;
    // Only these servers have figures to print.
    let printed = match &mut process {
        Some(process)
            if matches!(tool, Tool::Floor(_) | Tool::Stream(_)) && trial.test == Test::Bandwidth =>
        {
            process.finish(START_PATIENCE, channel)?
        }
        _ => String::new(),
    };
    channel.send(&printed)
}

/// Ranks that share two cores take their time to start, and to take the least number of steps.
fn patience(tool: Tool) -> Duration {
    if let Tool::Mpi(_, step) = tool { START_PATIENCE * step.ranks().div_ceil(8) } else { START_PATIENCE }
}

/// UCX finds network interfaces in /sys.
fn needs_sysfs(tool: Tool, site: &Site) -> bool {
    matches!(tool, Tool::UcxTcp | Tool::Mpi(..)) && site.isolated
}
