//! `adverb compare`.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use adverb_harness::control::{self, DEFAULT_PORT};
use adverb_harness::results::Document;
use adverb_harness::usage::Usage;
use adverb_harness::{host, interrupt};
use adverb_study::compare::{Part, Programme, conduct, tables};
use adverb_study::report;
use adverb_study::runner::{Link, Pace, Setup, Study, Trial, server};
use anyhow::{Context as _, Result, ensure};
use clap::value_parser;

const STUDY: &str = "The study (a server takes these from the client)";

/// Measure RDMA beside ping, TCP, UDP and other tools, and write a report
///
/// Alone it runs both sides on this machine in about a minute: on loopback, or as root on a veth pair between two
/// namespaces of its own, which adds xdp. For two hosts, start it with --serve on one and name that on the other.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  adverb compare\n  adverb compare --serve\n  adverb compare node1 -D 1 --repeats 5"
)]
pub struct Args {
    /// The host on which `adverb compare --serve` waits
    host: Option<String>,
    /// Serve one study for another host, and exit
    #[arg(long, conflicts_with_all = ["host", "out", "json", "label", "duration", "repeats", "streams", "skip"])]
    serve: bool,
    /// Serve on this address only
    #[arg(long, value_name = "IP", requires = "serve")]
    listen: Option<IpAddr>,
    /// The TCP port on which two hosts meet
    #[arg(short, long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// A device to measure, such as udp, xdp,mode=generic or verbs:mlx5_0; may be repeated [default: every kind]
    #[arg(short, long = "device", value_name = "DEVICE")]
    devices: Vec<String>,
    /// This side's core, and on one host the server's after a comma [default: 1 for a client, 0 for a server]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    cpu: Vec<u32>,
    /// The folder for results.json and report.html
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    /// Print results.json instead of the tables
    #[arg(long)]
    json: bool,
    /// What to call this run in reports
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,

    /// How long each contender runs, at each size and in each repeat
    #[arg(short = 'D', long, value_name = "SECONDS", default_value_t = 0.08, help_heading = STUDY)]
    duration: f64,
    /// How often everything is run, in turn
    #[arg(long, value_name = "N", default_value_t = 3, help_heading = STUDY)]
    repeats: u32,
    /// How many queue pairs face as many TCP connections
    #[arg(short = 'q', long, value_name = "N", default_value_t = 4, help_heading = STUDY)]
    #[arg(value_parser = value_parser!(u32).range(2..=i64::from(Trial::MAX_STREAMS)))]
    streams: u32,
    /// Parts to leave out, with commas between
    #[arg(long, value_name = "PARTS", value_delimiter = ',', ignore_case = true, help_heading = STUDY)]
    skip: Vec<Part>,
}

pub fn run(args: Args) -> Result<()> {
    let setup = Setup { devices: args.devices.clone(), programs: None };
    let (links, pace) = (setup.links()?, Pace::new(args.repeats, args.duration)?);
    let sides = if args.serve || args.host.is_some() { 1 } else { 2 };
    ensure!(
        args.cpu.len() <= sides,
        Usage("--cpu takes one core for each side that runs on this host".into())
    );
    ensure!(
        !(args.skip.contains(&Part::Latency) && args.skip.contains(&Part::Bandwidth)),
        Usage("without latency and bandwidth nothing is left to measure".into())
    );
    let cpus = host::two_cpus(&args.cpu)?;
    interrupt::catch()?;
    if args.serve {
        let listener = match args.listen {
            Some(ip) => control::listen(SocketAddr::new(ip, args.port))?,
            None => control::listen_everywhere(args.port)?,
        };
        return server::listen(&listener, setup, args.cpu.first().copied().unwrap_or(cpus[1]));
    }

    fs::create_dir_all(&args.out).and_then(|()| tempfile::tempfile_in(&args.out)).with_context(|| {
        format!("cannot write to the folder {}; choose another with --out", args.out.display())
    })?;
    let study = match &args.host {
        Some(host) => Study::remote(setup.clone(), cpus[0], &control::resolve(host, args.port)?)?,
        None => Study::local(setup.clone(), cpus)?,
    };
    let programme = Programme { setup: &setup, links: &links, streams: args.streams, skip: &args.skip };
    let mut document = conduct(study, &programme, pace)?;
    document.context.label = args.label.clone().unwrap_or_default();
    publish(&document, &args)?;

    let has_figures =
        |link: &Link| document.results.iter().any(|result| result.name == format!("adverb {link}"));
    match links.iter().find(|link| !has_figures(link)) {
        Some(link) if !args.devices.is_empty() => anyhow::bail!("the {link} device could not be measured"),
        _ => ensure!(links.iter().any(has_figures), "no device could be measured"),
    }
    Ok(())
}

fn publish(document: &Document, args: &Args) -> Result<()> {
    let json = serde_json::to_string_pretty(document)? + "\n";
    let write = |name: &str, contents: &str| {
        let path = args.out.join(name);
        fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display())).map(|()| path)
    };
    // The files come first, since a reader of the output may leave early, and the output even if they fail.
    let written = write("results.json", &json)
        .and_then(|results| Ok([results, write("report.html", &report::html(document)?)?]));
    print!("{}", if args.json { json } else { tables::of(document) });
    let [results, page] = written?;
    eprintln!("\nWrote {} and {}", results.display(), page.display());
    Ok(())
}
