//! Each side's part in a trial. Devices are open only meanwhile, since an XDP program changes how others fare.

use adverb::raw::Device;
use adverb_harness::control::Channel;
use adverb_harness::driver::{Extent, Operation, Plan, Samples, Session, Test};
use adverb_harness::results::{DeviceUsed, Measurement};
use anyhow::{Context, Result};

use super::site::Site;
use super::trial::{Contender, Length, Link, Trial};
use super::{sockets, tools};

/// The client's part. It also returns the client's and the server's device, if there are any.
pub fn lead(
    trial: &Trial,
    length: Length,
    site: &Site,
    channel: &mut Channel,
) -> Result<(Measurement, Option<[DeviceUsed; 2]>)> {
    let figures = match (trial.contender, trial.test) {
        (Contender::Adverb(link), _) => {
            let plan = Plan::new(trial.test, trial.op, trial.size, Extent::Seconds(length.seconds));
            let plan = Plan {
                qps: trial.streams,
                warmup_seconds: length.warmup_seconds(),
                events: trial.sleeps,
                ..plan
            };
            let (figures, devices) =
                drive(&device_name(trial, link, site), &plan.with_sizes(trial.sizes()), channel)?;
            return Ok((figures, Some(devices)));
        }
        (Contender::Tool(tool), _) => tools::measure(tool, trial, length, site, channel)?,
        (_, Test::Latency) => sockets::probe(trial, length, site, channel)?,
        (_, Test::Bandwidth) => sockets::pour(trial, length, site, channel)?,
    };
    Ok((figures, None))
}

/// The server's part.
pub fn follow(trial: &Trial, length: Length, site: &Site, channel: &mut Channel) -> Result<()> {
    trial.validate(length)?;
    match (trial.contender, trial.test) {
        (Contender::Adverb(link), _) => {
            let name = device_name(trial, link, site);
            Session::start(&Device::open(&name)?, &name, channel)?
                .serve()?
                .context("the client has no plan")
                .map(drop)
        }
        (Contender::Tool(tool), _) => tools::serve(tool, trial, length, site, channel),
        (_, Test::Latency) => sockets::echo(trial, site, channel),
        (_, Test::Bandwidth) => sockets::drain(trial, length, site, channel),
    }
}

/// The client's part in a short stream whose packets it records. Returns what `adverb analyze` makes of them.
pub fn capture(link: Link, size: u32, site: &Site, channel: &mut Channel) -> Result<serde_json::Value> {
    const MESSAGES: u64 = 200;
    let file = tempfile::NamedTempFile::new().context("cannot create a file for the capture")?;
    let name = format!("{},pcap={}", site.device_name(link), file.path().display());
    let plan = Plan::new(Test::Bandwidth, Operation::Send, size, Extent::Iterations(MESSAGES));
    drive(&name, &Plan { warmup_seconds: 0.0, ..plan }, channel)?;
    Ok(serde_json::to_value(adverb_analyze::analyze_file(file.path())?)?)
}

fn device_name(trial: &Trial, link: Link, site: &Site) -> String {
    site.device_name(link) + if trial.roce { ",wire=roce" } else { "" }
}

fn drive(name: &str, plan: &Plan, channel: &mut Channel) -> Result<(Measurement, [DeviceUsed; 2])> {
    let device = Device::open(name)?;
    let mut session = Session::start(&device, name, channel)?;
    Ok((session.measure(plan, &mut Samples::default())?, session.devices))
}
